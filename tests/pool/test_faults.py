"""Parts of a pool die or misbehave. Each fault is named or survived, and the next run works."""

import gc
import os
import random
import secrets
import signal
import socket
import struct
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
from boards import FlakyLink, free_port
from helpers import DIGITS, listening_addresses, open_session, processes_marked, service, wait_until

import deploykit
from deploykit import DeviceError
from deploykit.device.addresses import parse_address
from deploykit.device.pool.protocol import Code, ask, tracker_link
from deploykit.device.pool.tracker import running_tracker
from deploykit.support.processes import Command, started


class Pool:
    """A tracker and one device with the key 'k', served by a gateway or by the agent itself."""

    def __init__(self, stack, kind, marker, tracker_apart):
        self._stack, self._marker, self.port = stack, marker, free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.device = f"tracker://{self.address}/k"
        if tracker_apart:
            self.start_tracker()
        else:
            stack.enter_context(deploykit.tracker(port=self.port))
        flags = ["--tracker", self.address, "--key", "k"]
        if kind == "serve":
            self.server = stack.enter_context(service("serve", "--profile", "host", *flags))
        else:
            command = Command("starting the agent", [deploykit.build(profile="host").agent, *flags])
            self.server = stack.enter_context(started(command)).process
        self.wait_for(free=1)

    def start_tracker(self):
        self.tracker = self._stack.enter_context(service("tracker", "--port", self.port))

    def wait_for(self, free=0, busy=0, queued=0):
        def counts():
            found = deploykit.devices(tracker=self.address).devices
            return [(d.free, d.busy, d.queued) for d in found]

        wait_until(lambda: counts() == [(free, busy, queued)])

    def agent_pids(self):
        """The supervisor's, then the session's."""
        pids = [
            p for p, line in processes_marked(self._marker).items() if "deploykit-agent" in line
        ]
        parent = {
            p: int(Path(f"/proc/{p}/stat").read_text().rpartition(")")[2].split()[1]) for p in pids
        }
        return sorted(pids, key=lambda pid: parent[pid] in pids)


@pytest.fixture
def tracker_apart():
    """Whether the tracker is a process of its own, which takes seconds to start."""
    return False


with_tracker_apart = pytest.mark.parametrize("tracker_apart", [True], ids=["apart"])


@pytest.fixture(params=["serve", "agent"])
def pool(request, monkeypatch, tracker_apart):
    monkeypatch.setenv("MARK", marker := secrets.token_hex(8))
    with ExitStack() as stack:
        yield Pool(stack, request.param, marker, tracker_apart)
    wait_until(lambda: not processes_marked(marker))


@contextmanager
def function_on(device, library, name, timeout=60):
    with open_session("host", device, timeout) as session:
        yield session.client.method(session.load_library(library), name)


def works(device, bundle):
    return deploykit.verify(bundle, device=device, timeout=60).passed


def test_devices_shows_free_busy_and_queued(cli, pool, tiny_bundle):
    with ThreadPoolExecutor() as threads:
        with open_session("host", pool.device):
            waiting = threads.submit(open_and_close, pool.device)
            pool.wait_for(busy=1, queued=1)
            assert cli("devices", "--tracker", pool.address).out.split()[-4:] == [
                "k",
                "0",
                "1",
                "1",
            ]
            with pytest.raises(DeviceError, match="became free within 1 s"):
                open_and_close(pool.device, timeout=1)
            pool.wait_for(busy=1, queued=1)
        waiting.result()
    pool.wait_for(free=1)


def open_and_close(device, timeout=60):
    with open_session("host", device, timeout):
        pass


def test_a_crash_is_reported_with_its_signal_and_last_words(pool, mischief, tiny_bundle):
    with pytest.raises(DeviceError) as crash, function_on(pool.device, mischief, "trap") as trap:
        trap()
    assert "SIGILL\nIt printed: last words" in crash.value.message
    assert "instructions that this CPU does not have" in crash.value.hint
    assert works(pool.device, tiny_bundle)


def test_an_unaligned_access_is_put_down_to_an_old_bundle(pool, mischief):
    with pytest.raises(DeviceError) as crash, function_on(pool.device, mischief, "misalign") as run:
        run()
    assert "build it again" in crash.value.hint


def test_the_session_killed_mid_call(pool, mischief, tiny_bundle):
    with function_on(pool.device, mischief, "hang") as hang:
        threading.Timer(0.3, os.kill, (pool.agent_pids()[1], signal.SIGKILL)).start()
        with pytest.raises(DeviceError, match=r"SIGKILL\n.*out of memory"):
            hang()
    assert works(pool.device, tiny_bundle)


def test_the_agent_killed_mid_call(pool, mischief, tiny_bundle):
    with function_on(pool.device, mischief, "hang") as hang:
        supervisor, session = pool.agent_pids()
        threading.Timer(0.3, os.kill, (supervisor, signal.SIGKILL)).start()
        with pytest.raises(DeviceError, match=r"closed the connection|broke"):
            hang()
    wait_until(lambda: session not in pool.agent_pids())
    if supervisor == pool.server.pid:
        wait_until(lambda: not deploykit.devices(tracker=pool.address).devices)
    else:
        assert works(pool.device, tiny_bundle)


@with_tracker_apart
def test_the_tracker_killed_during_a_session(pool, tiny_bundle):
    with open_session("host", pool.device) as session:
        pool.tracker.kill()
        pool.tracker.wait()
        assert session.use_threads(1) == 1
        with pytest.raises(DeviceError, match="cannot connect to the tracker"):
            open_and_close(pool.device)
        pool.start_tracker()
        pool.wait_for(busy=1)
    assert works(pool.device, tiny_bundle)


def test_the_client_killed_mid_call(pool, mischief, tiny_bundle):
    client = (
        "from pathlib import Path\n"
        "from deploykit.device.selection import DeviceRequest, reached\n"
        "from deploykit.profile.lookup import load_profile\n"
        f"request = DeviceRequest('{pool.device}')\n"
        "with reached(load_profile('host'), request) as device, device.open() as s:\n"
        f"    hang = s.client.method(s.load_library(Path('{mischief}')), 'hang')\n"
        "    print(flush=True); hang()"
    )
    command = Command(
        "a client", [sys.executable, "-c", client], {"PYTHONPATH": ":".join(sys.path)}
    )
    with started(command, stdout=subprocess.PIPE) as child:
        assert child.process.stdout.readline(), child.output()
        pool.wait_for(busy=1)
    assert works(pool.device, tiny_bundle)


def test_a_kernel_that_never_returns(pool, mischief, tiny_bundle):
    with (
        pytest.raises(DeviceError, match="did not answer within 2 s"),
        function_on(pool.device, mischief, "hang", timeout=2) as hang,
    ):
        hang()
    assert works(pool.device, tiny_bundle)


def test_a_client_that_takes_a_lease_and_never_comes(pool, tiny_bundle):
    with tracker_link(parse_address(pool.address)) as link:
        assert ask(link, Code.REQUEST, "k", "", 1)[0] == Code.SUCCESS
    assert works(pool.device, tiny_bundle)


@with_tracker_apart
def test_stray_bytes_and_empty_connections_on_each_port(pool, tiny_bundle):
    with tracker_link(parse_address(pool.address)) as link:
        device_port = ask(link, Code.SUMMARY)[1]["server_info"][0]["addr"][1]
    starts = [b"", struct.pack("<i", 0xFF271), struct.pack("<i", 0x2F271), b"GET / HTTP/1.1\r\n"]
    noises = [b"", b"\1", random.Random(0).randbytes(3000), b"\2\0\0\0\xff\xfe", b"\2\0\0\0[]"]
    with ExitStack() as silent:
        for port in (pool.port, device_port):
            for start, noise in ((start, noise) for start in starts for noise in noises):
                with socket.create_connection(("127.0.0.1", port)) as stray, suppress(OSError):
                    stray.sendall(start)
                    stray.sendall(noise)
            silent.enter_context(socket.create_connection(("127.0.0.1", port)))
        assert works(pool.device, tiny_bundle)
    assert "Traceback" not in pool.tracker.printed()


@with_tracker_apart
def test_nothing_listens_beyond_loopback(pool):
    assert listening_addresses([pool.tracker.pid, pool.server.pid]) == ["0100007F"] * 2


def test_wrong_keys_and_a_bundle_that_does_not_fit(cli, tiny_bundle, digits_bundle):
    with deploykit.tracker(port=0) as tracker, ExitStack() as stack:
        enter = stack.enter_context
        pooled = enter(deploykit.serve(profile="armeb", tracker=tracker.address, key="router"))
        direct = enter(deploykit.serve(profile="host", port=0, key="right"))
        assert works(pooled.device, digits_bundle)
        assert deploykit.bench(digits_bundle, device=pooled.device).emulated
        assert deploykit.probe(device=pooled.device).architecture == "armeb"
        for bundle, device, status, phrase in [
            (digits_bundle, pooled.device.replace("router", "ruoter"), 3, "Did you mean 'router'?"),
            (tiny_bundle, direct.device.replace("right", "wrong"), 3, "refused the key 'wrong'"),
            (tiny_bundle, pooled.device, 2, "its agent is armeb, 32-bit big-endian"),
            (tiny_bundle, f"rpc://{tracker.address}", 3, tracker.address),
        ]:
            outcome = cli("verify", bundle, "--device", device, "--timeout", "3")
            assert (outcome.status, phrase in outcome.err) == (status, True), outcome.err
        assert works(direct.device, tiny_bundle)


def test_a_client_whose_link_goes_silent_does_not_hold_the_device(tiny_bundle):
    with (
        deploykit.serve(profile="host", port=0) as served,
        FlakyLink(served.port, "silent") as link,
    ):
        with (
            pytest.raises(DeviceError, match="did not answer within 1 s"),
            open_session("host", f"rpc://127.0.0.1:{link.port}", timeout=1) as session,
        ):
            link.allowance = -1
            session.use_threads(1)
        assert works(served.device, tiny_bundle)


@pytest.mark.parametrize("command", [["tracker"], ["serve", "--profile", "host"]])
def test_an_occupied_port(cli, command):
    with socket.create_server(("127.0.0.1", 0)) as occupier:
        outcome = cli(*command, "--port", occupier.getsockname()[1])
    assert (outcome.status, "Address already in use" in outcome.err) == (3, True)


def test_listen_warns_and_a_signal_ends_a_service_cleanly():
    """In a network namespace of its own, so that nothing is really exposed."""
    command = ["unshare", "--map-root-user", "--net", sys.executable, "-m", "deploykit", "tracker"]
    with started(Command("a tracker", [*command, "--listen", "--port", "0"])) as child:
        wait_until(lambda: "Listening on 0.0.0.0:" in child.output() or child.process.poll())
        child.process.terminate()
        assert child.process.wait() == 0
        assert "warning: listening on 0.0.0.0" in child.output()


def test_a_profile_that_asks_for_more_than_the_cpu_has(cli, tmp_path):
    (tmp_path / "old.yaml").write_text("extends: x86-64-v3\nemulator: {cpu: Nehalem}")
    outcome = cli("verify", DIGITS, "-p", "old.yaml", "--device", "qemu")
    assert (outcome.status, "SIGILL" in outcome.err) == (3, True)


def test_a_tracker_forgets_the_offers_that_were_taken():
    """A board makes one for each job, over a connection that may last for months."""
    prefix = f"k:{secrets.token_hex(8)}"
    with running_tracker() as tracker, tracker_link(tracker) as device:
        for job in range(20):
            ask(device, Code.PUT, "k", [9000, f"{prefix}{job}"], None)
            with tracker_link(tracker) as client:
                assert ask(client, Code.REQUEST, "k", "", 1)[1][2] == f"{prefix}{job}"
        offers = (each for each in gc.get_objects() if type(each) is tuple and len(each) == 4)
        kept = [o for o in offers if isinstance(o[3], str) and o[3].startswith(prefix)]
    assert len(kept) <= 1
