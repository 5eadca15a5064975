"""The whole journey on a real kernel, and then all that can go wrong with a board."""

import json
import os
import re
import time
from contextlib import contextmanager

import numpy as np
import pytest
from helpers import DIGITS, model_of, normal, saved

import deploykit
from deploykit import DeviceError
from deploykit.device.files import RemoteFiles
from deploykit.device.memory import available_bytes
from deploykit.profile.lookup import load_profile
from deploykit.runtime.linking import link_executable
from deploykit.toolchain.selection import select_toolchain
from real_kernels.debian import run
from real_kernels.machines import DISK_MB, MACHINES, booted

# The default needs no kernel to be built.
CHOSEN = os.environ.get("DEPLOYKIT_TEST_BOARDS", "aarch64").split()
SHAPES = {"image": (1, 1, 8, 8)}
IMAGE = {"image": normal(1, 1, 8, 8)}

pytestmark = pytest.mark.timeout(3600)


@pytest.fixture(scope="module", params=list(MACHINES) if CHOSEN == ["all"] else CHOSEN)
def board(request, tmp_path_factory):
    with booted(request.param, tmp_path_factory.mktemp("board")) as running:
        running.options = {"device": running.address, "ssh": running.ssh}
        yield running


@pytest.fixture(scope="module")
def bundle(board):
    return build(board, DIGITS, "digits", shapes=SHAPES)


@pytest.fixture(autouse=True)
def the_real_work_survives(board):
    yield
    board.shell("kill -0 $(cat /work.pid) && rm -rf /tmp/* /data/*")


def build(board, model, name, **options):
    path = model if model is DIGITS else saved(model, board.folder / f"{name}.onnx")
    output = board.folder / name
    return deploykit.build(path, profile=board.machine.profile, output=output, **options).bundle


def table_of(board, megabytes):
    """A model that is nearly all weights, and quick to run."""
    table = normal(int(megabytes * 1e6) // 1024, 256)
    return build(board, model_of("y = Gather(w, i)", {"i": np.array([3])}, w=table), "table")


def current(board):
    """The name of the current release, which must pass its own test."""
    return board.shell("/data/app/current/run test >&2 && readlink /data/app/current").strip()


@contextmanager
def noticed_in_time(pattern):
    """A deadline that is promised to users, and not a measure of speed."""
    start = time.monotonic()
    with pytest.raises(DeviceError, match=pattern):
        yield
    assert time.monotonic() - start < 30


def test_probe_verify_bench_and_tune(board, cli, tmp_path):
    found = json.loads(cli("probe", *board.flags, "-o", "board.yaml", "--json").out)
    assert (found["emulated"], found["notes"]) == (False, [])
    place = ["--profile=board.yaml", *board.flags]
    verified = cli("verify", DIGITS, *place)
    assert verified.status == 0, verified
    timed = json.loads(cli("bench", DIGITS, *place, "--json").out)
    assert timed["latency_ms"]["min"] > 0 < timed["peak_memory_bytes"]
    tuned = cli("tune", DIGITS, *place, "--shape=image=1x1x8x8", "--budget=25s", "--records=r.json")
    assert tuned.status == 0, tuned
    sites = json.loads((tmp_path / "r.json").read_text())["sites"].values()
    assert any(trial["measurements"] for site in sites for trial in site["trials"])


@pytest.mark.parametrize("aot", [False, True], ids=["sdk", "aot"])
def test_the_example_of_an_export_runs(board, bundle, aot, tmp_path):
    exported = deploykit.export(bundle, output=tmp_path / "export", aot=aot)
    export, profile = exported.folder, load_profile(board.machine.profile)
    code, program = tmp_path / "example.o", tmp_path / "example"
    run(export / "bin/cc", "-Iinclude", "-c", "example/example.c", "-o", code, cwd=export)
    # With only the parts of libc that it needs, since zig takes a minute to build it whole.
    link_executable(select_toolchain(profile), [code, exported.library], program, is_c=True)
    board.shell("mkdir -p /tmp/bundle/test")
    for path in [program, *filter(os.path.isfile, export.glob("bundle/**/*"))]:
        name = "example" if path.name == "example" else path.relative_to(export)
        board.shell(f"cat >/tmp/{name} && chmod 700 /tmp/{name}", path.read_bytes())
    on_board = board.shell("cd /tmp && ./example")
    assert on_board == run(f"qemu-{profile.architecture.qemu}", program, cwd=export)
    assert re.search(r"0\.\d+", on_board)


def switch(board, bundle, **options):
    """These tests put any model, in either layout, in the place of any other."""
    options |= board.options
    return deploykit.deploy(bundle, to="/data/app", change_interface=True, **options)


def test_deploy_and_rollback(board, bundle):
    first = switch(board, bundle)
    second = switch(board, bundle, aot=True)
    assert current(board) == f"releases/{second.current}" != f"releases/{first.current}"
    assert switch(board, bundle, rollback=True).passed
    assert current(board) == f"releases/{first.current}"


@pytest.mark.parametrize("fault", ["system_reset", "stop"])
def test_a_board_that_resets_or_freezes_in_mid_run(board, bundle, fault):
    with deploykit.load(bundle, **board.options) as model:
        expected = model.run(IMAGE)
        board.monitor(fault)
        with noticed_in_time("is gone.*\n.*reset, lost power"):
            model.run(IMAGE)
    board.cut_power()
    board.power_on()
    with deploykit.load(bundle, **board.options) as model:
        np.testing.assert_equal(model.run(IMAGE), expected)


def test_a_power_cut_in_mid_deploy(board, bundle, monkeypatch):
    first = switch(board, bundle).current
    table, sync = table_of(board, 1), RemoteFiles.sync

    def cut_after_the_weights(files, path):
        sync(files, path)
        if path.name == "model.params":
            board.cut_power()

    with monkeypatch.context() as patch:
        patch.setattr(RemoteFiles, "sync", cut_after_the_weights)
        with pytest.raises(DeviceError, match=f"is gone.*\n.*is as it was: {first}"):
            switch(board, table)
    board.power_on()
    assert current(board) == f"releases/{first}"
    board.shell("[ -f /data/app/releases/.draft/model.params ]")
    assert switch(board, table).passed
    board.shell("[ ! -e /data/app/releases/.draft ]")


def test_a_full_disk(board, bundle):
    first = switch(board, bundle, aot=True).current
    board.shell(f"dd if=/dev/zero of=/data/filler bs=1048576 count={DISK_MB}; sync")
    with pytest.raises(DeviceError, match=f"No space left(?s:.*)is as it was: {first}"):
        switch(board, bundle)
    assert current(board) == f"releases/{first}"
    board.shell("[ ! -e /data/app/releases/.draft ]")


def test_weights_that_would_not_fit_in_memory_are_not_sent(board):
    table = table_of(board, board.machine.memory_mb)
    numbers = rf"{board.machine.memory_mb}\.\d MB of memory is needed .* has \d+\.\d MB available"
    with pytest.raises(DeviceError, match=numbers):
        deploykit.verify(table, **board.options)
    with pytest.raises(DeviceError, match=numbers):
        deploykit.deploy(table, to="/tmp/app", **board.options)
    assert "Out of memory" not in board.console


@pytest.mark.parametrize("aot", [False, True], ids=["agent", "aot"])
def test_a_run_that_exhausts_the_memory(board, aot):
    # Each tensor fits, so that the kernel grants it, and the two together do not.
    available = available_bytes(board.shell("cat /proc/meminfo"))
    rows = int(0.51 * available) // 4096
    body = "a = Mul(x, r) b = CumSum(a, zero) c = CumSum(b, one) d = Mul(b, c) y = ReduceMax(d)"
    inputs, weights = {"x": normal(1, 1024)}, {"r": normal(rows, 1), "zero": 0, "one": 1}
    hungry = build(board, model_of(body, inputs, **weights), "hungry")
    earlier = len(board.console)
    with pytest.raises(DeviceError, match="ran out of memory"):
        deploykit.verify(hungry, aot=aot, **board.options)
    result = switch(board, hungry, aot=aot)
    assert (result.passed, "ran out of memory" in result.summary) == (False, True)
    # Each had volunteered, and so went first whatever the size of the board's own programs.
    victims = re.findall(r"Killed process.*oom_score_adj:(\d+)", board.console[earlier:])
    assert victims == ["1000", "1000"]


def test_a_board_with_no_proc(board, cli):
    board.shell("umount /proc")
    try:
        found = json.loads(cli("probe", *board.flags, "-o", "board.yaml", "--json").out)
        assert "has no /proc" in found["notes"][0]
        verified = cli(
            "verify", DIGITS, "-p", "board.yaml", "--shape=image=1x1x8x8", "--aot", *board.flags
        )
        assert verified.status == 0, verified
    finally:
        board.shell("mount -t proc none /proc")
