"""Nobody else gets at the servers that a command starts. Each test starts its own, on loopback."""

import os
import socket
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest

import deploykit
from deploykit.device import relay
from deploykit.device.addresses import parse_address
from deploykit.device.children import talking_to
from deploykit.device.files import RemoteFiles
from deploykit.device.link import LinkError, connected
from deploykit.device.pool.admission import is_from_this_user
from deploykit.device.pool.protocol import Code, ask, summary, tracker_link
from deploykit.device.rpc.handshake import greet
from deploykit.device.selection import DeviceRequest, reached
from deploykit.device.session import Session
from deploykit.device.transports import qemu
from deploykit.device.transports.base import Usage
from deploykit.package.bundle.folder import open_bundle
from deploykit.profile.lookup import load_profile
from deploykit.runtime.agent import build_agent
from deploykit.runtime.static_runner import build_bare_runner
from deploykit.support.isolation import isolated
from deploykit.support.processes import Command
from deploykit.toolchain.selection import select_toolchain
from deploykit.workflows.shared.programs import program_of

OTHER_USER = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can be a second user")


def as_other_user(action):
    def run():
        os.setuid(OTHER_USER)
        return action()

    return isolated(run)


def open_emulator_after(meddle, monkeypatch, tracker=None):
    """`meddle` has its turn once the agent is on offer, before the command asks for it."""
    real = qemu.leased

    @contextmanager
    def leased(address, key, *rest, private):
        with ExitStack() as stack:
            meddle(stack, address, key, private.address)
            yield stack.enter_context(real(address, key, *rest, private=private))

    monkeypatch.setattr(qemu, "leased", leased)
    profile = load_profile("armeb")
    destination = DeviceRequest("qemu").destination_for(profile)
    with qemu.make_device(destination, profile, Usage(60, tracker)).open() as session:
        sent = np.arange(4, dtype=np.int32)
        assert session.client.get(session.client.put(sent)).tolist() == [0, 1, 2, 3]


def offer(link, key, listener):
    return ask(link, Code.PUT, key, [listener.getsockname()[1], f"{key}:fake"], "127.0.0.1")


def test_the_embedded_tracker_tells_and_takes_nothing(monkeypatch):
    def meddle(stack, tracker, key, agent):
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        attempts = [
            lambda link: ask(link, Code.SUMMARY),
            lambda link: ask(link, Code.REQUEST, key, "", 1),
            lambda link: offer(link, key, listener),
            lambda link: ask(link, Code.PING, ""),
            lambda link: ask(link, Code.PING, "0" * 32),
        ]
        for attempt in attempts:
            with tracker_link(tracker) as link, pytest.raises(LinkError, match=r"closed|broke"):
                attempt(link)
        with connected(agent, "the agent", 10) as link, pytest.raises(LinkError, match="refused"):
            greet(link, key)

    open_emulator_after(meddle, monkeypatch)


def test_on_a_shared_tracker_a_lease_opens_nothing_and_a_fake_gets_no_call(monkeypatch):
    with deploykit.tracker(port=0) as shared, socket.create_server(("127.0.0.1", 0)) as fake:

        def meddle(stack, tracker, key, agent):
            with tracker_link(tracker) as link:
                _, (host, port, match_key) = ask(link, Code.REQUEST, key, "", 1)
            assert (host, port) == agent
            with connected(agent, "it", 10) as link, pytest.raises(LinkError, match="refused"):
                greet(link, match_key)
            assert offer(stack.enter_context(tracker_link(tracker)), key, fake) == Code.SUCCESS

        open_emulator_after(meddle, monkeypatch, shared.address)
        fake.setblocking(False)
        with pytest.raises(BlockingIOError):
            fake.accept()


@needs_root
@pytest.mark.parametrize("listen", [None, "127.0.0.1"])
def test_tracker_and_serve_admit_other_users_only_if_asked(listen, caplog):
    def is_admitted(talk):
        try:
            talk()
        except LinkError:
            return False
        return True

    with (
        deploykit.tracker(port=0, listen=listen) as tracker,
        deploykit.serve(profile="host", port=0, listen=listen) as served,
    ):

        def greet_served():
            with connected(parse_address(served.address), "serve", 10) as link:
                greet(link)

        for talk in (lambda: summary(parse_address(tracker.address)), greet_served):
            assert is_admitted(talk)
            assert as_other_user(lambda talk=talk: is_admitted(talk)) == bool(listen)
    assert caplog.text.count("pass --listen 127.0.0.1") == (0 if listen else 2)


@needs_root
def test_a_socket_that_was_closed_does_not_pass_for_root_s():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        as_other_user(lambda: socket.create_connection(listener.getsockname()).close())
        with listener.accept()[0] as connection:
            assert not is_from_this_user(connection)


@needs_root
def test_cached_weights_of_another_user_are_not_trusted(host_bundle, tmp_path):
    agent = build_agent(select_toolchain(load_profile("host")))
    command = Command("starting the agent", [agent, "--stdio", "--cache", tmp_path])

    def load():
        with talking_to(command, "the agent", 30) as link:
            Session(greet(link), "the agent").load(program_of(open_bundle(host_bundle)))
        (file,) = tmp_path.glob("*.weights")
        return file

    os.chown(load(), OTHER_USER, -1)
    assert load().stat().st_uid == 0


@needs_root
def test_a_project_file_that_another_user_left_in_a_shared_folder(tmp_path, monkeypatch):
    (tmp_path / "deploykit.yaml").write_text(f"devices: {{board: 'exec:touch {tmp_path}/ran'}}")
    os.chown(tmp_path / "deploykit.yaml", OTHER_USER, -1)
    tmp_path.chmod(0o1777)
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    with pytest.raises(deploykit.InputError, match="belongs to another user"):
        deploykit.probe(device="board")
    assert not (tmp_path / "ran").exists()


def test_a_relayed_runner_is_readable_only_by_its_user(monkeypatch, tmp_path):
    monkeypatch.setattr(relay, "_FOLDERS", (str(tmp_path),))
    profile = load_profile("host")
    runner = build_bare_runner(select_toolchain(profile))
    with reached(profile, DeviceRequest("local")) as device, device.open() as agent:
        path = relay._placed(RemoteFiles(agent), runner, [], "the board")
    assert Path(path).stat().st_mode & 0o777 == 0o700
