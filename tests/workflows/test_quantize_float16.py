"""quantize --float16: what it writes, and what it leaves in float32."""

import numpy as np
import onnx
import pytest
from helpers import DIGITS, ROOT, model_of, normal, saved

import deploykit
from deploykit.reference.onnx_runtimes import Reference
from deploykit.workflows import quantize as verb
from deploykit.workflows.evaluation.costs import Costs

CHAIN = """
    [first] a = MatMul(x, w1) r = Relu(a) [second] b = Gemm(r, w2, bias)
    [third] c = MatMul(b, w3) y = Softmax(c)
"""
X = normal(40, 1, 24)


@pytest.fixture(autouse=True)
def _no_costs(monkeypatch):
    """They take two compilations, and the tests of int8 have them."""
    monkeypatch.setattr(verb, "costs_of", lambda *_: Costs())


def halved(folder, samples=X, changes=(), **options):
    weights = {name: normal(24, 24, seed=i) / 5 for i, name in enumerate(("w1", "w2", "w3"))}
    model = model_of(CHAIN, {"x": X[0]}, **weights | {"bias": normal(24)} | dict(changes))
    np.savez(folder / "data.npz", x=samples)
    path, output = saved(model, folder / "m.onnx"), folder / "half.onnx"
    result = deploykit.quantize(
        path, dataset=folder / "data.npz", output=output, float16=True, **options
    )
    return model, result


def in_float16(result):
    """The names of the products whose weights are."""
    model = onnx.load(result.output)
    onnx.checker.check_model(model, full_check=True)
    halves = {t.name for t in model.graph.initializer if t.data_type == onnx.TensorProto.FLOAT16}
    return {node.name for node in model.graph.node if halves.intersection(node.input[1:2])}


def test_the_command_halves_a_classifier_and_keeps_its_accuracy(cli, tmp_path):
    data = ROOT / "examples/digits.npz"
    flags = ["--dataset", data, "--labels", "labels", "--max-drop", "0.3", "--html", "r.html"]
    run = cli("quantize", DIGITS, "--float16", *flags, "-o", tmp_path / "half.onnx")
    assert run.status == 0
    assert "float16" in run.out
    assert "int8" not in run.out
    before, after = onnx.load(DIGITS).graph, onnx.load(tmp_path / "half.onnx").graph
    assert [value.type for value in after.input] == [value.type for value in before.input]
    assert after.output[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT
    assert after.ByteSize() < 0.6 * before.ByteSize()


def test_the_report_counts_the_rounding_of_the_sums(tmp_path):
    model, result = halved(tmp_path)
    assert in_float16(result) == {"first", "second", "third"}
    assert (result.int8_layers, result.float16_layers, result.widened) == (0, 3, ())
    exact, rounded = (
        np.array([Reference(each, ["y"]).run({"x": x})["y"] for x in X])
        for each in (model, result.output)
    )
    without_sums = 10 * np.log10(np.square(exact).sum() / np.square(rounded - exact).sum())
    assert 40 < result.snr_db["y"] < without_sums - 6


def test_a_layer_whose_sums_cancel_is_widened(tmp_path):
    """Its operands lie close around 1,000, where float16 has steps of a half."""
    centred = normal(24, 24) / 5
    changes = {"bias": np.full(24, 1000, np.float32), "w3": centred - centred.mean(0)}
    _, result = halved(tmp_path, changes=changes, min_snr=40)
    assert result.passed
    assert in_float16(result) == {"first"}
    assert {(each.name, each.precision) for each in result.widened} == {
        ("second", "float"),
        ("third", "float"),
    }


def test_a_layer_that_one_sample_could_overflow_stays_in_float32(tmp_path):
    samples = X.copy()
    samples[7, 0, 0] = 1e5
    changes = {"w1": normal(24, 24) * np.where(np.arange(24), 0.2, 1e-5).astype("f4")[:, None]}
    _, result = halved(tmp_path, samples, changes)
    assert in_float16(result) == {"second", "third"}
    assert np.isfinite(Reference(result.output, ["y"]).run({"x": samples[7]})["y"]).all()


def test_a_goal_beyond_float16_writes_nothing(tmp_path):
    _, result = halved(tmp_path, min_snr=100)
    assert not result.passed
    assert not (tmp_path / "half.onnx").exists()


def test_a_model_too_large_for_float16_is_refused(tmp_path):
    with pytest.raises(deploykit.InputError, match="no float32 layer") as refusal:
        halved(tmp_path, X * 1e6)
    assert "4,094" in refusal.value.hint
