"""No output takes the place of an input, by whatever name it is reached."""

import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import DIGITS

import deploykit
from deploykit.workflows.paths import check_paths


@pytest.fixture
def files(tmp_path, host_bundle, monkeypatch):
    """Fills the working folder, and fails the test if any byte of it has changed at the end."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(host_bundle, "bundle")
    shutil.copy(DIGITS, "m.onnx")
    options = {"save_as_external_data": True, "location": "weights.data", "size_threshold": 0}
    onnx.save(onnx.load(DIGITS), "split.onnx", **options)
    np.savez("d.npz", image=np.zeros((1, 1, 1, 8, 8), np.float32))
    for folder in ("samples", "elsewhere"):
        Path(folder).mkdir()
    shutil.copy("d.npz", "elsewhere/0.npz")
    Path("samples/0.npz").symlink_to("../elsewhere/0.npz")
    Path("soft.npz").symlink_to("d.npz")
    Path("via").symlink_to("samples")
    os.link("d.npz", "hard.npz")
    Path("base.yaml").write_text("extends: host")
    Path("board.yaml").write_text("extends: base.yaml")
    Path("deploykit.yaml").write_text("devices: {b: {address: local, profile: board.yaml}}")
    Path("deploykit-ci.yaml").write_text("{models: [split.onnx], profiles: [board.yaml]}")
    Path("dumps.yaml").write_text(
        "{models: [{path: a, dump: d}, {path: b, dump: d}], profiles: [host]}"
    )
    Path("before.json").write_text("{}")

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    before = contents()
    yield
    assert contents() == before


def test_commands(cli, files):
    for words, phrase in {
        "run bundle --dataset d.npz --outputs d.npz": "--outputs would replace the dataset",
        "run bundle --dataset d.npz --outputs soft.npz": "would replace the dataset",
        "run bundle --dataset soft.npz --outputs absent/../d.npz": "would replace the dataset",
        "run bundle --inputs d.npz --outputs hard.npz": "would replace the inputs",
        "run bundle --inputs d.npz --params elsewhere/0.npz --outputs via/0.npz": "the weights",
        "run bundle --dataset samples --outputs elsewhere/0.npz": "would replace the dataset",
        "run bundle --dataset samples --outputs via/new.npz": "lies inside the dataset",
        "run bundle --dataset d.npz --outputs bundle/test/new.npz": "lies inside the bundle",
        "inspect m.onnx --html m.onnx": "--html would replace",
        "inspect split.onnx --html weights.data": "the model's external data",
        "inspect m.onnx --const image=d.npz --html d.npz": "a file of --const",
        "verify bundle --html bundle/manifest.json": "lies inside",
        "verify m.onnx -p board.yaml --html base.yaml": "would replace the profile",
        "verify m.onnx --device b --html board.yaml": "would replace the profile",
        "verify m.onnx --device b --html deploykit.yaml": "would replace the project file",
        "verify m.onnx -p host --dump .": "--dump would replace",
        "verify m.onnx -p host --dump out --html out": "name the same file",
        "verify m.onnx -p host --dump out --html out/kernels.jsonl": "which is written whole",
        "bench bundle m.onnx --trace m.onnx": "--trace would replace a source",
        "bench bundle --baseline before.json --trace before.json": "would replace the baseline",
        "bench bundle --trace r --html ./r": "name the same file",
        "evaluate bundle --dataset d.npz --against m.onnx --html m.onnx": "of --against",
        "quantize m.onnx --dataset d.npz -o q.onnx --html q.onnx": "name the same file",
        "ci --junit deploykit-ci.yaml": "would replace the CI file",
        "ci --html weights.data": "the model's external data",
        "ci --html base.yaml": "would replace the profile",
        "ci --baseline before.json --junit before.json": "would replace the baseline",
        "ci dumps.yaml": "the dump of a and the dump of b name the same file",
    }.items():
        outcome = cli(*words.split())
        assert (outcome.status, phrase in outcome.err) == (2, True), (words, outcome.err)


def test_python(files):
    for verb, arguments, keywords in (
        (deploykit.run, ["bundle", "d.npz"], {"outputs": "hard.npz"}),
        (deploykit.build, ["m.onnx"], {"profile": "host", "output": "."}),
        (deploykit.build, ["bundle"], {"params": "m.onnx", "output": "bundle"}),
        (deploykit.export, ["bundle"], {"output": Path("bundle/sdk")}),
        (deploykit.verify, ["bundle"], {"dump": "bundle/dump"}),
        (deploykit.quantize, ["m.onnx"], {"dataset": "samples", "output": "samples/q.onnx"}),
        (deploykit.params_convert, ["m.onnx", "m.onnx"], {}),
        (deploykit.tune, ["m.onnx"], {"profile": "host", "records": "m.onnx"}),
        (deploykit.probe, [], {"device": "qemu", "profile": "board.yaml", "output": "base.yaml"}),
    ):
        with pytest.raises(deploykit.InputError, match=r"would replace|lies inside"):
            verb(*arguments, **keywords)


def test_what_harms_nothing_is_allowed(files):
    check_paths({"source": "m.onnx", "dump": "out", "html": "out/report.html"})
    check_paths({"model": "m.onnx", "profile": "host", "output": "bundle"})
    check_paths({"device": "b", "output": "board.yaml"})
    check_paths({"bundle": "bundle", "dataset": {"x": np.zeros(1)}, "outputs": "d.npz"})
