"""--slide on devices, against the user's own file on each window."""

import json
import subprocess

import numpy as np
import pytest
from helpers import model_of, normal, saved
from sliding import windows_of
from tflite_files import ACTIVATIONS, SAME, VALID, Subgraph, by_litert
from tflite_recipes import filters, given, kind

import deploykit
from deploykit.compiler.sliding import rewriting
from deploykit.reference.onnx_runtimes import Reference
from deploykit.workflows.matrix.config import read_matrix

FLOAT = """
    a = Conv<pads=[0, 1, 0, 1]>(x, f, b0)
    b = Relu(a)
    c = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(b)
    d = Conv<dilations=[3, 1]>(c, g)
    late = Slice(c, six, end, two)
    e = Add(d, late)
    y = Conv<pads=[1, 0, 1, 0]>(e, g)
"""
WEIGHTS = {"f": normal(4, 2, 3, 3), "g": normal(4, 4, 3, 1), "b0": normal(4)}
SLIDE = {"x": (2, 4)}


def float_model(path, **weights):
    stored = WEIGHTS | weights | {"six": [6], "end": [99], "two": [2]}
    model = model_of(FLOAT, {"x": normal(1, 2, 30, 4)}, symbolic=[("x", 0, "batch")], **stored)
    return saved(model, path)


def assert_streams(loaded, path, steps=12):
    reference = Reference(path, ["y"], threads=1)
    for new, window in windows_of(normal(1, 2, 4 * steps, 4), 30, 2, 4):
        wanted = reference.run({"x": window})["y"]
        np.testing.assert_allclose(loaded.run({"x": new})["y"], wanted, 1e-4, 1e-4)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    path = float_model(tmp_path_factory.mktemp("slide") / "model.onnx")
    return path, deploykit.build(path, profile="host", output=path.with_name("b"), slide=SLIDE)


def test_build_says_what_is_kept_and_the_bundle_verifies(built):
    result = built[1]
    assert result.inputs[0].shape == (1, 2, 4, 4)
    assert "kept from node 'Conv:y' (Conv), which pads along it." in " ".join(result.notes)
    verified = deploykit.verify(result.bundle)
    assert verified.passed and verified.stream.samples == 15


def test_a_long_stream_stays_right_and_a_reset_empties_the_window(built):
    path, result = built
    with deploykit.load(result.bundle) as loaded:
        assert_streams(loaded, path, 500)
        loaded.reset()
        assert_streams(loaded, path)


def test_new_weights_are_right_from_the_first_step(built, tmp_path):
    new = {"f": normal(4, 2, 3, 3, seed=1), "b0": 3 + normal(4, seed=1)}
    np.savez(tmp_path / "new.npz", **new)
    with deploykit.load(built[1].bundle, params=tmp_path / "new.npz", aot=True) as loaded:
        assert_streams(loaded, float_model(tmp_path / "new.onnx", **new))


STREAMING_PROGRAM = """
#include <stdio.h>
#include "net.h"
static float x[NET_INPUT0_COUNT], y[NET_OUTPUT0_COUNT];
static char workspace[NET_WORKSPACE_BYTES];
static net_state state;
int main(void) {
  net_reset(&state);
  while (fread(x, sizeof(x), 1, stdin))
    if (net_run(x, y, &state, workspace) || !fwrite(y, sizeof(y), 1, stdout)) return 1;
  return 0;
}
"""


def test_the_exported_library_keeps_the_window(built, tmp_path):
    path, result = built
    export = deploykit.export(result.bundle, output=tmp_path / "out", aot=True, name="net")
    (tmp_path / "main.c").write_text(STREAMING_PROGRAM)
    words = [export.folder / "bin/cc", "-I", export.folder / "include", "main.c", export.library]
    subprocess.run([*words, "-o", "main"], check=True, cwd=tmp_path)
    steps = list(windows_of(normal(1, 2, 80, 4), 30, 2, 4))
    rows = b"".join(new.tobytes() for new, _ in steps)
    printed = subprocess.run([tmp_path / "main"], input=rows, capture_output=True, check=True)
    reference = Reference(path, ["y"])
    wanted = np.ravel([reference.run({"x": window})["y"] for _, window in steps])
    np.testing.assert_allclose(np.frombuffer(printed.stdout, np.float32), wanted, 1e-4, 1e-4)


def test_a_model_that_an_empty_window_makes_nan_is_judged_by_its_stream(tmp_path):
    model = model_of("a = Log(x) y = Conv(a, f)", {"x": normal(1, 2, 12)}, f=normal(2, 2, 3))
    result = deploykit.verify(saved(model, tmp_path / "m.onnx"), profile="host", slide={"x": "2:2"})
    assert result.passed and result.stream.samples == 13


def test_verify_finds_a_pass_that_keeps_the_wrong_rows(built, monkeypatch):
    """Each run on its own is then right, and the slid graph agrees with itself in float64."""
    add_variable = rewriting.add_variable

    def stuck(model, name, initial, final):
        if name.startswith("c "):
            model.graph.node[-1].input[0] = f"{name}/read"
        add_variable(model, name, initial, final)

    monkeypatch.setattr(rewriting, "add_variable", stuck)
    inputs = {"x": normal(1, 2, 2, 4)}
    result = deploykit.verify(built[0], profile="host", slide={"x": "2:2"}, inputs=inputs)
    assert not result.passed and result.stream.failed


def test_evaluate_gives_the_other_model_whole_windows(built):
    path, result = built
    found = deploykit.evaluate(result.bundle, dataset={"x": normal(12, 2, 4, 4)}, against=path)
    assert found.errors[0].snr_db > 100


def int8_tflite(path):
    g = Subgraph()
    x = given(g, ("int8", 0.03, 11), (1, 40, 3, 2), name="x")

    def conv(value, shape, padding=VALID, stride=1, dilation=1):
        options = {"padding": padding, "strideH": stride, "strideW": 1, "dilationHFactor": dilation}
        options["fusedActivationFunction"] = ACTIVATIONS.RELU if stride > 1 else ACTIVATIONS.NONE
        operands = value, *filters(g, "int8", shape, 0, value)
        return g.add("CONV_2D", operands, kind(g, "int8", 3), "Conv2D", hidden=True, **options)

    a = conv(x, (8, 4, 2, 2), stride=2)
    b = conv(a, (8, 3, 1, 8), dilation=2)
    same = kind(g, "int8")
    early = g.add(
        "SLICE", [a, [0, 1, 0, 0], [1, 15, 2, 8]], ("int8", a.scale, zero_of(g, a)), hidden=True
    )
    c = g.add("ADD", [b, early], same, "Add", hidden=True)
    pool = {"filterHeight": 2, "filterWidth": 1, "strideH": 2, "strideW": 1, "padding": VALID}
    d = g.add("AVERAGE_POOL_2D", [c], same, "Pool2D", hidden=True, **pool)
    g.add("ADD", [conv(d, (8, 3, 1, 8), SAME), d], kind(g, "int8"), "Add")
    return g.save(path)


def zero_of(g, tensor):
    return g.record.tensors[tensor.index].quantization.zeroPoint[0]


def test_int8_tflite_is_litert_s_to_the_bit(tmp_path):
    path = int8_tflite(tmp_path / "model.tflite")
    result = deploykit.build(path, profile="armeb", output=tmp_path / "b", slide={"x": "1:4"})
    assert result.reference == "LiteRT"
    assert "node 'CONV_2D:5' (CONV_2D), which pads along it" in " ".join(result.notes)
    assert sum(kernel.schedule == "quantized" for kernel in result.kernels) == 3
    rows = np.random.default_rng(0).integers(-128, 128, (1, 120, 3, 2), np.int8)
    steps = list(windows_of(rows, 40, 1, 4, fill=11))
    wanted = by_litert(path, *({"x": window} for _, window in steps))
    with deploykit.load(result.bundle) as loaded:
        for (new, _), outputs in zip(steps, wanted, strict=True):
            np.testing.assert_equal(loaded.run({"x": new}), outputs)
    assert deploykit.verify(result.bundle).passed


def test_a_qdq_model_stays_in_integers_and_gives_the_same_bits(built, tmp_path):
    quantized, dataset = tmp_path / "q.onnx", {"x": normal(8, 2, 30, 4)}
    deploykit.quantize(built[0], dataset=dataset, output=quantized, min_snr=1)
    whole = deploykit.load(quantized, profile="host", shapes={"x": (1, 2, 30, 4)})
    result = deploykit.build(quantized, profile="host", output=tmp_path / "b", slide=SLIDE)
    assert sum(kernel.schedule == "quantized" for kernel in result.kernels) == 3
    manifest = json.loads((result.bundle / "manifest.json").read_text())
    assert manifest["is_integer_only"]
    with whole as original, deploykit.load(result.bundle) as slid:
        steps = windows_of(normal(1, 2, 80, 4), 30, 2, 4)
        for number, (new, window) in enumerate(steps, 1):
            actual = slid.run({"x": new})
            if number >= manifest["fill_steps"]:
                np.testing.assert_equal(actual, original.run({"x": window}))


def test_a_ci_file_takes_a_window_without_quotes(built, cli, tmp_path):
    text = f"models:\n  - path: {built[0]}\n    slide: {{x: 2:4}}\nprofiles: [host]\n"
    (tmp_path / "ci.yaml").write_text(text)
    (task,) = read_matrix(tmp_path / "ci.yaml").tasks
    outcome = cli("verify", *task.arguments, "--json")
    assert outcome.status == 0 and json.loads(outcome.out)["stream"]["samples"] == 15
