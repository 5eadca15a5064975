"""What an earlier release stored opens whole, and still does its job."""

import json
import shutil
import subprocess

import numpy as np
import pytest

import deploykit
from deploykit.reference.onnx_runtimes import Reference


def test_a_bundle_verifies_against_its_twin(old):
    result = deploykit.verify("bundle")
    assert result.passed
    pairs = {(c.actual, c.expected) for check in result.checks for c in check.comparisons}
    assert {("device", "reference"), ("device", "host")} <= pairs


def test_a_bundle_is_compiled_again_for_its_own_weights(old):
    assert deploykit.export("bundle", output="out", aot=True).workspace_bytes


def test_a_bundle_takes_new_weights(old):
    built = deploykit.build("bundle", params="model.onnx", output="new")
    packed = (built.bundle / "model.params").read_bytes()
    assert packed == (old / "bundle/model.params").read_bytes()
    assert deploykit.verify(built.bundle).passed


def test_tuning_records_find_their_layer(old):
    built = deploykit.build("model.onnx", profile="armeb", records="records.json", output="new")
    assert [kernel.nodes for kernel in built.kernels if kernel.tuned] == [("conv", "relu")]
    # The tile that they chose decides how the weights are packed.
    sizes = [(folder / "model.params").stat().st_size for folder in (built.bundle, old / "bundle")]
    assert sizes[0] == sizes[1]


def test_a_bench_result_is_a_baseline_and_a_project_file_names_the_device(old):
    result = deploykit.bench("bundle", device="board", baseline="bench.json")
    before = json.loads((old / "bench.json").read_text())["instructions"]
    assert (result.baseline.before, result.baseline.slower) == (before, False)


def test_a_ci_file_and_its_result(old):
    (cell,) = deploykit.ci("ci.yaml", baseline="ci.json").cells
    before = json.loads((old / "ci.json").read_text())["cells"][0]["instructions"]
    assert cell.baseline_instructions == before
    assert cell.instructions


def test_a_profile(old):
    assert deploykit.profiles("a76.yaml")[0].cpu == "cortex-a76"


def test_a_deployed_release_is_read_and_shares_its_files(old):
    name = "000001-9d535aba"
    release = shutil.copytree(old / "bundle", old / "board/releases" / name)
    shutil.copy(old / "release.json", release)
    (old / "board/current").symlink_to(f"releases/{name}")
    result = deploykit.deploy("bundle", device="qemu", to=old / "board")
    assert (result.passed, result.before) == (True, name)
    assert "model.so" not in result.sent


@pytest.mark.parametrize("kind", ["sdk", "aot"])
def test_a_c_program_for_the_headers_compiles_and_runs(old, kind):
    export = deploykit.export("bundle", output="export", aot=kind == "aot")
    sources = ["-Iexport/include", f"programs/{kind}.c", export.library]
    subprocess.run(["export/bin/cc", *sources, "-o", "program"], check=True)
    printed = subprocess.check_output(["qemu-armeb", "program"], text=True)
    x = (np.arange(144, dtype=np.float32) % 17 / 16).reshape(1, 4, 6, 6)
    expected = Reference(old / "model.onnx", ["y"]).run({"x": x})["y"][0]
    np.testing.assert_allclose(np.array(printed.split()[1:], float), expected, rtol=1e-4)
