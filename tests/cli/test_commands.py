"""Each command as a user runs it."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from helpers import COMMAND, DIGITS, model_of, normal, saved

from deploykit.device.pool.tracker import running_tracker
from deploykit.reference.onnx_runtimes import Reference
from deploykit.toolchain.elf import read_identity

IMAGES = normal(3, 1, 8, 8)


@pytest.fixture(scope="module")
def expected():
    return Reference(DIGITS, ["probabilities"]).run({"image": IMAGES})["probabilities"]


def test_build_alone_makes_a_static_big_endian_agent(cli):
    result = json.loads(cli("build", "--profile", "armeb", "--json").out)
    assert result["bundle"] is None
    agent = Path(result["agent"])
    assert str(read_identity(agent)) == "32-bit big-endian arm BE8 soft-float ABI"
    assert b"ld-musl" not in agent.read_bytes()
    assert agent.stat().st_size <= 2_000_000


def test_verify_prints_one_json_document_with_three_comparisons():
    command = [*COMMAND, "verify", DIGITS, "--profile", "armeb", "--json"]
    result = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert (result["passed"], result["emulated"], result["device"]) == (True, True, "qemu")
    assert result["reference"] == "ONNX Runtime"
    assert [check["case"] for check in result["checks"][:2]] == ["seed 0", "seed 1"]
    assert {(c["actual"], c["expected"]) for c in result["checks"][0]["comparisons"]} == {
        ("device", "reference"),
        ("device", "host"),
        ("host", "reference"),
    }


def test_the_tolerance_that_verify_prints_does_pass(cli):
    strict = cli("verify", DIGITS, "-p", "armeb", "--rtol", "0", "--atol", "0")
    assert (strict.status, "FAILED" in strict.out) == (1, True)
    needed = max(float(line.split()[0]) for line in strict.out.split("--atol ")[1:])
    assert cli("verify", DIGITS, "-p", "armeb", "--rtol", "0", "--atol", needed).status == 0


def test_verify_registers_with_a_tracker_that_the_user_names(cli, digits_bundle):
    with running_tracker() as (host, port):
        assert cli("verify", digits_bundle, "--tracker", f"{host}:{port}").status == 0
    gone = cli("verify", digits_bundle, "--tracker", f"{host}:{port}")
    assert (gone.status, "cannot connect to the tracker" in gone.err) == (3, True)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("in.npy", lambda path: np.save(path, IMAGES)),
        ("in.npy", lambda path: np.save(path, IMAGES.astype(">f4"))),
        ("in.npz", lambda path: np.savez(path, image=np.asfortranarray(IMAGES))),
        ("in.npz", lambda path: np.savez_compressed(path, IMAGES)),
        ("IN.SAFETENSORS", lambda path: safetensors.numpy.save_file({"image": IMAGES}, path)),
    ],
    ids=["npy", "big-endian", "column-major", "unnamed", "safetensors"],
)
def test_run_reads_every_form_of_input(cli, tmp_path, digits_bundle, expected, name, save):
    save(tmp_path / name)
    assert cli("run", digits_bundle, "--inputs", name, "--outputs", "out.npz").status == 0
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["probabilities"], expected, atol=1e-5)


def test_odd_paths_and_onnx_names(cli, tmp_path):
    folder = tmp_path / "mes modèles; $(x) 'é'"
    folder.mkdir()
    model = model_of("y = Sub(a, b) y2 = Neg(a)", {"a": IMAGES, "b": IMAGES})
    names = {"a": "input.1", "b": "0", "y": "file", "y2": "a/b:0"}
    for value in (*model.graph.input, *model.graph.output):
        value.name = names[value.name]
    for node in model.graph.node:
        node.input[:], node.output[:] = ([names[n] for n in ns] for ns in (node.input, node.output))
    np.savez(folder / "in.npz", **{"0": IMAGES, "input.1": 3 * IMAGES})
    assert (
        cli("build", "-p", "ARMEB", saved(model, folder / "N.ONNX"), "-o", folder / "b").status == 0
    )
    cli("run", folder / "b", "--inputs", folder / "in.npz", "--outputs", folder / "out.npz")
    outputs = np.load(folder / "out.npz")
    np.testing.assert_array_equal(outputs["file"], 3 * IMAGES - IMAGES)
    np.testing.assert_array_equal(outputs["a/b:0"], -3 * IMAGES)


def test_a_bundle_runs_and_verifies_without_its_host_part(cli, tmp_path, digits_bundle):
    shutil.copytree(digits_bundle, tmp_path / "copy", ignore=shutil.ignore_patterns("host"))
    outcome = cli("verify", "copy")
    assert (outcome.status, "no host twin ran" in outcome.out) == (0, True)


@pytest.mark.parametrize(("target", "emulated"), [("armeb", True), ("host", False)])
def test_bench_labels_emulated_times(cli, target, emulated):
    assert cli("build", "-p", target, DIGITS, "-o", "b", "--shape", "image=4x1x8x8").status == 0
    result = json.loads(cli("bench", "b", "--json", "--threads", "1").out)
    latency = result["latency_ms"]
    assert (result["emulated"], result["threads"]) == (emulated, 1)
    assert result["inputs"][0]["shape"] == [4, 1, 8, 8]
    assert 0 < latency["min"] <= latency["median"] <= latency["max"]
    assert ("(emulated)" in cli("bench", "b").out) == emulated


def test_a_shown_profile_is_itself_a_profile(cli, tmp_path):
    assert {"armeb", "host"} <= {line.split()[0] for line in cli("profiles").out.splitlines()}
    shown = cli("profiles", "armeb").out
    (tmp_path / "mine.yaml").write_text(shown)
    assert "triple: armeb-unknown-linux-musleabi" in shown
    assert cli("profiles", "mine.yaml").out == shown


def test_doctor_talks_to_the_agent(cli):
    outcome = cli("doctor", "--profile", "armeb", "--device", "qemu")
    assert (outcome.status, "answers on qemu" in outcome.out) == (0, True)


@pytest.mark.parametrize("arguments", [["--help"], ["build", "--profile", "armeb"]])
def test_quick_commands_import_nothing_slow(digits_bundle, arguments):
    command = [sys.executable, "-X", "importtime", "-m", "deploykit", *arguments]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.split()[-1] for line in log.splitlines()}
    assert "typer" in imported
    assert not imported & {"tvm", "onnx", "numpy", "onnxruntime", "paramiko"}
    assert arguments != ["--help"] or "pydantic" not in imported
