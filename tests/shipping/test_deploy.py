"""Whatever happens to a deploy, `current` is a whole release that works."""

import itertools
import json
import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from boards import running_board
from helpers import DIGITS, model_of, normal, processes_marked, saved

import deploykit
from deploykit.data.params import read_params, write_params
from deploykit.device.rpc import RpcClient
from deploykit.package.bundle import folder
from deploykit.package.bundle.folder import open_bundle


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """The same code, with other weights."""
    place = tmp_path_factory.mktemp("versions")
    models = (
        model_of("y = MatMul(x, w)", {"x": normal(1, 256)}, w=normal(256, 256, seed=i))
        for i in range(4)
    )
    return [
        deploykit.build(saved(m, place / "m.onnx"), profile="host", output=place / str(i)).bundle
        for i, m in enumerate(models)
    ]


def working(root, versions):
    """Which version is current. It must pass its test, and so must every other release."""
    for release in (root / "current", *(root / "releases").glob("[0-9]*")):
        subprocess.run([release / "run", "test"], check=True, capture_output=True)
    weights = (root / "current/model.params").read_bytes()
    return [(bundle / "model.params").read_bytes() for bundle in versions].index(weights)


def test_releases_over_ssh_and_back(cli, versions, board, tmp_path):
    root = tmp_path / "opt/my app's; $(x)"

    def deploy(*words):
        outcome = cli("deploy", *words, "--to", root, "--keep=2", *board.flags, "--json")
        return json.loads(outcome.out)

    assert "run" in deploy(versions[0])["sent"]
    assert deploy(versions[0])["sent"] == []
    assert deploy(versions[1])["sent"] == ["manifest.json", "model.params", "test/outputs.params"]
    deploy(versions[2])
    assert deploy("--rollback", "--profile=host")["passed"]
    assert working(root, versions) == 1
    assert len(deploy(versions[3])["releases"]) == 3
    for expected in (1, 0):
        deploy(versions[3], "--rollback")
        assert working(root, versions) == expected
    assert "no earlier release" in deploy(versions[3], "--rollback")["error"]


def test_on_a_big_endian_board(tmp_path, home):
    bundle = deploykit.build(DIGITS, profile="s390x", output=tmp_path / "b").bundle
    with running_board(tmp_path / "board", big_endian=True) as board:
        assert deploykit.deploy(bundle, to="~/app", device=board.address, ssh=board.ssh).passed


def test_the_runner_takes_and_gives_files_on_big_endian(digits_bundle, tmp_path):
    assert deploykit.deploy(digits_bundle, to=tmp_path / "app", device="qemu").passed
    write_params(tmp_path / "in.params", inputs := {"image": normal(3, 1, 8, 8)})
    subprocess.run(
        ["qemu-armeb", "app/current/run", "in.params", "out.params"], cwd=tmp_path, check=True
    )
    expected = deploykit.run(digits_bundle, inputs).outputs["probabilities"]
    np.testing.assert_array_equal(read_params(tmp_path / "out.params")["probabilities"], expected)


def test_killed_at_every_step(versions, tmp_path, monkeypatch):
    start, root, real = tmp_path / "start", tmp_path / "app", RpcClient._send
    monkeypatch.setenv("MARK", marker := str(tmp_path))
    for bundle in versions[:2]:
        deploykit.deploy(bundle, to=start, device="local")
    seen = set()
    for step in itertools.count():
        shutil.rmtree(root, ignore_errors=True)
        shutil.copytree(start, root, symlinks=True)
        numbers = itertools.count()

        def send(self, code, body, *rest, numbers=numbers, step=step):
            if os.fsencode(root) in body and next(numbers) == step:
                for pid in processes_marked(marker):
                    os.kill(pid, signal.SIGKILL)
            real(self, code, body, *rest)

        with monkeypatch.context() as patch:
            patch.setattr(RpcClient, "_send", send)
            try:
                deploykit.deploy(versions[2], to=root, device="local", keep=1)
                break
            except deploykit.DeviceError:
                seen.add(working(root, versions))
        assert len(deploykit.deploy(versions[2], to=root, device="local", keep=1).releases) == 2
        assert (working(root, versions), len(list((root / "releases").iterdir()))) == (2, 2)
    assert (seen, step > 40) == ({1, 2}, True)


def test_a_full_disk(versions, heavy_bundle, tmp_path, home):
    (small := tmp_path / "small").mkdir()
    with running_board(tmp_path / "board", mounts=[(small, "size=5m")]) as board:
        options = {"to": small, "device": board.address, "ssh": board.ssh}
        deploykit.deploy(versions[0], **options)
        with pytest.raises(deploykit.DeviceError, match="No space left"):
            deploykit.deploy(heavy_bundle, change_interface=True, **options)
        assert deploykit.deploy(versions[0], **options).sent == ()
        assert len(list(board.seen_from_inside(small / "releases").iterdir())) == 1


def test_a_release_that_fails_its_test_is_not_made_current(versions, cli, tmp_path):
    wrong = shutil.copytree(versions[1], tmp_path / "wrong")
    manifest, outputs = (
        open_bundle(wrong).manifest,
        read_params(versions[1] / "test/outputs.params"),
    )
    write_params(wrong / "test/outputs.params", {"y": outputs["y"] * np.float32(1.001)})
    folder.seal(wrong, manifest)
    assert cli("deploy", versions[0], "--to=app", "--device=local").status == 0
    outcome = cli("deploy", wrong, "--to=app", "--device=local")
    assert (outcome.status, "y: element" in outcome.out) == (1, True)
    assert working(tmp_path / "app", versions) == 0


def test_a_damaged_file_on_the_device_is_sent_again_and_never_rolled_back_to(versions, tmp_path):
    options = {"to": tmp_path, "device": "local"}
    deploykit.deploy(versions[0], **options)
    (tmp_path / "current/model.params").write_bytes(b"rot")
    deploykit.deploy(versions[1], **options)
    assert not deploykit.deploy(versions[1], rollback=True, **options).passed
    assert deploykit.deploy(versions[0], keep=1, **options).sent == ("model.params",)
    assert working(tmp_path, versions) == 0


def test_racing_deploys_take_turns(versions, tmp_path):
    deploykit.deploy(versions[0], to=tmp_path, device="local")
    with ThreadPoolExecutor() as threads:
        results = list(
            threads.map(lambda b: deploykit.deploy(b, to=tmp_path, device="local"), versions[1:])
        )
    results.sort(key=lambda result: result.current)
    assert all(later.before == earlier.current for earlier, later in itertools.pairwise(results))
    assert working(tmp_path, versions) > 0


def test_a_folder_that_is_not_ours_is_left_alone(versions, tmp_path):
    (tmp_path / "current").mkdir()
    with pytest.raises(deploykit.InputError, match="not a link that deploykit made"):
        deploykit.deploy(versions[0], to=tmp_path, device="local")
