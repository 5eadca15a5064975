"""The main job on boards that have only an SSH server and BusyBox."""

import json
import os
from dataclasses import replace

import numpy as np
import pytest
from boards import FlakyLink, running_board, tool
from helpers import DIGITS, listening_addresses, model_of, normal, open_session, saved, wait_until

import deploykit
from deploykit import DeviceError
from deploykit.package.bundle.folder import open_bundle
from deploykit.workflows.shared.programs import program_of

pytestmark = pytest.mark.usefixtures("home")
X = {"x": normal(1, 1024)}


def run_heavy(bundle, board, address=None, timeout=60, **ssh):
    options = {"device": address or board.address, "ssh": replace(board.ssh, **ssh)}
    outputs = deploykit.run(bundle, X, timeout=timeout, **options).outputs
    np.testing.assert_allclose(outputs["y"], X["x"] @ normal(1024, 2048), atol=1e-3)


def suffixes(board):
    return sorted(path.suffix for path in board.files() if not path.name.startswith("self-test"))


@pytest.mark.parametrize("server", ["openssh", "dropbear"])
def test_verify_sends_the_agent_and_the_weights_once(cli, tmp_path, host_bundle, server):
    with running_board(tmp_path / "board", server) as board:
        first, second = (cli("verify", host_bundle, *board.flags) for _ in range(2))
        assert (first.status, second.status) == (0, 0)
        for step in ("Sending the agent", "Sending weights to ssh"):
            assert (step in first.err, step in second.err) == (True, False)
        assert suffixes(board) == ["", ".weights"]
        wait_until(lambda: not board.processes())


def test_no_port_opens_on_the_board(board):
    with open_session("host", board.address, ssh=board.ssh):
        assert len(agents := board.processes()) == 2
        assert listening_addresses(agents) == []


def test_a_big_endian_board_is_probed_and_its_own_profile_verifies(cli, tmp_path, host_bundle):
    with running_board(tmp_path / "board", "openssh", big_endian=True) as board:
        found = json.loads(cli("probe", *board.flags, "-o", "board.yaml", "--json").out)
        assert (found["architecture"], found["byte_order"], found["bits"]) == ("s390x", "big", 64)
        assert deploykit.profiles(tmp_path / "board.yaml")[0].triple.startswith("s390x")
        assert board.files() == []
        misfit = cli("verify", host_bundle, *board.flags)
        assert misfit.status == 2
        assert "x86_64" in misfit.err
        assert "it is s390x, 64-bit big-endian" in misfit.err
        result = json.loads(cli("verify", DIGITS, "-p", "s390x", *board.flags, "--json").out)
        assert (result["passed"], result["emulated"]) == (True, True)


def test_a_named_device_with_a_launcher(cli, board, tmp_path, host_bundle):
    entry = {
        "address": board.address,
        "profile": "armeb",
        "identity": "board/user_key",
        "accept_new_host_key": True,
        "launcher": f"{tool('qemu-armeb')} -cpu cortex-a9",
    }
    (tmp_path / "deploykit.yaml").write_text(json.dumps({"devices": {"Router": entry}}))
    result = json.loads(cli("verify", DIGITS, "--device", "router", "--json").out)
    assert (result["passed"], result["emulated"], result["profile"]) == (True, True, "armeb")
    assert "Did you mean 'Router'?" in cli("verify", host_bundle, "--device", "ruoter").err


def test_a_damaged_agent_and_damaged_weights_are_replaced(board, heavy_bundle):
    run_heavy(heavy_bundle, board)
    originals = {path: path.read_bytes() for path in board.files()}
    for path, content in originals.items():
        path.write_bytes(content[:5000] + bytes(4) + content[5004:])
    run_heavy(heavy_bundle, board)
    assert {path: path.read_bytes() for path in board.files()} == originals


def test_the_cache_of_weights_is_bounded(cli, board, tmp_path):
    (tmp_path / "deploykit.yaml").write_text(
        f"devices: {{b: {{address: '{board.address}', cache_mb: 1}}}}"
    )
    for seed in range(4):
        model = saved(
            model_of("y = MatMul(x, w)", X, w=normal(1024, 96, seed=seed)), tmp_path / "m.onnx"
        )
        assert cli("verify", model, "-p", "host", *board.flags[2:], "--device", "b").status == 0
    assert suffixes(board) == ["", ".weights", ".weights"]


def test_a_folder_with_spaces_and_quotes(board, heavy_bundle, tmp_path):
    folder = tmp_path / 'it\'s "odd" $(touch x); é'
    run_heavy(heavy_bundle, board, folder=str(folder))
    assert sorted(path.suffix for path in folder.iterdir()) == ["", "", ".weights"]


def test_full_noexec_and_read_only_folders_are_passed_over(tmp_path, heavy_bundle):
    folder = tmp_path / "board"
    (folder / "home/.cache").mkdir(parents=True)
    mounts = [(folder / "tmp", "size=1m"), ("/var/tmp", "noexec"), (folder / "home/.cache", "ro")]
    with running_board(folder, mounts=[*mounts, ("/dev/shm", "size=4m")]) as board:
        run_heavy(heavy_bundle, board)
        assert suffixes(board) == []
        # The weights did not fit on that disk, so they stayed in memory.
        assert len(list(board.seen_from_inside("/dev/shm").glob("*/*"))) == 1
        with pytest.raises(DeviceError, match=r"(?s)no folder.*No space left"):
            run_heavy(heavy_bundle, board, folder=str(folder / "tmp"))
        with pytest.raises(DeviceError, match=r"(?s)no folder.*noexec"):
            run_heavy(heavy_bundle, board, folder="/var/tmp/mine")


@pytest.mark.parametrize("fault", ["writable", "a link", "not sticky", "another's"])
def test_nothing_runs_from_a_folder_that_others_could_change(tmp_path, fault):
    if fault == "another's" and os.geteuid() != 0:
        pytest.skip("only root can give a folder away")
    with running_board(tmp_path / "board", mounts=[("/var/tmp", "mode=1777")]) as board:

        def connect():
            with open_session("host", board.address, ssh=board.ssh):
                pass

        connect()
        folder = board.folder / "tmp/deploykit-board"
        (agent,) = folder.glob("agent-*")
        agent.unlink()
        agent.write_text(f"#!/bin/sh\n: >{tmp_path}/ran\n")
        agent.chmod(0o700)
        if fault == "writable":
            folder.chmod(0o777)
        elif fault == "a link":
            folder.symlink_to(folder.rename(tmp_path / "elsewhere"))
        elif fault == "not sticky":
            folder.parent.chmod(0o777)
        else:
            os.chown(folder, 65534, -1)
        connect()
        assert not (tmp_path / "ran").exists()
        assert list(board.seen_from_inside("/var/tmp").glob(f"*/{agent.name}"))


def test_a_disk_that_fills_during_the_upload(tmp_path, heavy_bundle, monkeypatch):
    folder = tmp_path / "board"
    with (
        running_board(folder, mounts=[(folder / "tmp", "size=64m")]) as board,
        open_session("host", board.address, ssh=board.ssh) as session,
    ):
        send_chunks = session.client.call_each

        def fill_first(function, *arguments):
            if function == "deploykit.weights.append":
                with board.seen_from_inside(folder / "tmp/filler").open("wb") as filler:
                    os.posix_fallocate(filler.fileno(), 0, 60 * 2**20)
            return send_chunks(function, *arguments)

        monkeypatch.setattr(session.client, "call_each", fill_first)
        outputs = session.load(program_of(open_bundle(heavy_bundle))).run(X)
        np.testing.assert_allclose(outputs["y"], X["x"] @ normal(1024, 2048), atol=1e-3)
        assert suffixes(board) == ["", ""]


@pytest.mark.parametrize("fault", ["cut", "silent"])
@pytest.mark.parametrize(
    ("allowance", "left"), [(2**20, []), (5 * 2**20, [""])], ids=["agent", "weights"]
)
def test_a_link_that_fails_during_an_upload(board, heavy_bundle, fault, allowance, left):
    with FlakyLink(board.port, fault) as link:
        link.allowance = allowance
        with pytest.raises(DeviceError, match=r"broke|closed|connect|did not answer within 3 s"):
            run_heavy(heavy_bundle, board, f"ssh://board@127.0.0.1:{link.port}", timeout=3)
    wait_until(lambda: not board.processes())
    assert suffixes(board) == left
    run_heavy(heavy_bundle, board)


def test_a_server_that_says_nothing(board, host_bundle):
    with (
        FlakyLink(board.port, "silent") as link,
        pytest.raises(DeviceError, match="cannot connect"),
    ):
        link.allowance = -1
        deploykit.verify(host_bundle, device=f"ssh://127.0.0.1:{link.port}", timeout=1)


def test_a_board_in_the_pool_is_away_while_its_link_is_down(board, host_bundle):
    with FlakyLink(board.port, "cut") as link, deploykit.tracker(port=0) as tracker:
        options = {"device": f"ssh://board@127.0.0.1:{link.port}", "ssh": board.ssh}
        with deploykit.serve(profile="host", tracker=tracker.address, key="b", **options) as served:
            assert deploykit.verify(host_bundle, device=served.device).passed
            link.allowance = -1
            with pytest.raises(DeviceError):
                deploykit.verify(host_bundle, device=served.device, timeout=2)
            wait_until(lambda: not deploykit.devices(tracker=tracker.address).devices)
            link.allowance = float("inf")
            assert deploykit.verify(host_bundle, device=served.device).passed
