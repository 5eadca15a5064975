"""A pass has compared something, and an alarm is a true one: for models and for bundles."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import model_of, normal, saved

import deploykit
from deploykit.compiler.building.values import scalar
from deploykit.compiler.operators import registry
from deploykit.data.params import read_params, write_params
from deploykit.frontend.analysis import coarsest_floats
from deploykit.frontend.preparation import split_model
from deploykit.package.bundle import folder
from deploykit.package.bundle.manifest import _checksum

X = {"x": normal(4, 16)}
W = normal(16, 10)
NAN_BRANCH = """c = Greater(rate, k) y = If(c) <
    then_branch=g () => (float[] a) { a = Mul(x, nan) },
    else_branch=g () => (float[] b) { b = Neg(x) }>"""
ILL_CONDITIONED = {
    "tail": model_of("a = Sub(x, k) y = Sigmoid(a)", X, k=np.float32(15)),
    "average": model_of(
        "a = Mul(x, k) b = Add(a, m) y = GlobalAveragePool(b)",
        {"x": normal(1, 1, 800, 1200)},
        k=np.float32(1e-3),
        m=np.float32(0.7),
    ),
    "logarithm": model_of(
        "a = MatMul(x, w) b = Abs(a) y = Log(b)", {"x": normal(128, 400)}, w=normal(400, 64)
    ),
}


def built(tmp_path, model, **options):
    path = saved(model, tmp_path / "model.onnx")
    return deploykit.build(path, profile="host", output=tmp_path / "bundle", **options).bundle


def with_weights(bundle, change):
    """A copy with other packed weights, and hashes to match."""
    copy = bundle.with_name("changed")
    shutil.copytree(bundle, copy, dirs_exist_ok=True)
    weights = read_params(bundle / folder.PARAMS)
    write_params(copy / folder.PARAMS, {name: change(w.copy()) for name, w in weights.items()})
    folder.seal(copy, folder.open_bundle(bundle).manifest)
    return copy


def spoil_operator(monkeypatch, op_type, factor):
    real = registry.convert

    def convert(context, node):
        results = real(context, node)
        if node.proto.op_type != op_type:
            return results
        return [context.apply("Mul", results[0], scalar(factor, "float32"))]

    monkeypatch.setattr(registry, "convert", convert)


@pytest.mark.parametrize(("activation", "shift"), [("Relu", -70), ("Tanh", 45)])
def test_a_bundle_whose_output_sleeps_fails_with_other_weights(tmp_path, activation, shift):
    body = f"a = MatMul(x, w) b = Add(a, k) y = {activation}(b)"
    bundle = built(tmp_path, model_of(body, X, w=W, k=np.float32(shift)))
    assert deploykit.verify(bundle).passed
    assert not deploykit.verify(with_weights(bundle, np.zeros_like)).passed
    negated = with_weights(bundle, np.negative)
    shutil.rmtree(negated / "host")
    assert not deploykit.verify(negated).passed


def test_a_fault_that_an_argmax_hides_is_found_inside(tmp_path, monkeypatch):
    model = model_of("a = MatMul(x, w) y = ArgMax<axis=1>(a)", X, w=W)
    bundle = built(tmp_path, model)
    assert deploykit.verify(bundle).inner_values
    result = deploykit.verify(with_weights(bundle, lambda w: w * 2))
    assert (result.passed, "inside the model, first in 'a'" in result.summary) == (False, True)
    spoil_operator(monkeypatch, "MatMul", 1.01)
    result = deploykit.verify(tmp_path / "model.onnx", profile="armeb", inputs=X)
    assert (result.fault, result.diagnosis.kernel.nodes[0]) == ("compiler", "MatMul:a")


def test_gaps_are_printed_and_outlast_the_build(tmp_path, cli):
    model = model_of("a = MatMul(x, w) b = Sub(a, k) y = Relu(b)", X, w=W, k=np.float32(70))
    bundle = built(tmp_path, model, inputs=X)
    outcome = cli("verify", bundle, "--html=r.html")
    assert outcome.status == 0
    assert "Not exercised:\n  output 'y' was always 0" in outcome.out
    assert "was always 0" in Path("r.html").read_text()
    assert not deploykit.verify(with_weights(bundle, np.zeros_like)).passed
    shutil.rmtree(bundle / "host")
    assert (
        "output 'y' was always 0" in json.loads(cli("verify", bundle, "--json").out)["unexercised"]
    )


def test_a_bundle_of_the_first_release_verifies_and_its_gaps_are_named(tmp_path):
    inputs = X | {"rate": np.array(1)}
    bundle = built(tmp_path, model_of(NAN_BRANCH, inputs, k=9000, nan=np.float32(2)), inputs=inputs)
    fields = json.loads((bundle / folder.MANIFEST).read_text())
    for name in (folder.CASES, folder.CASE_TENSORS):
        (bundle / name).unlink()
        del fields["files"][name]
    del fields["checksum"], fields["unexercised"], fields["by_float64"]
    (bundle / folder.MANIFEST).write_text(json.dumps(fields | {"checksum": _checksum(fields)}))
    result = deploykit.verify(bundle)
    assert result.passed
    assert "both branches of node 'If:y'" in result.unexercised[0]


def test_nan_in_a_rare_branch_is_reported(tmp_path):
    model = model_of(NAN_BRANCH, X | {"rate": np.array(1)}, k=9000, nan=np.float32("nan"))
    result = deploykit.verify(built(tmp_path, model))
    assert (result.fault, result.diagnosis.cause) == ("nothing compared", "NaN")
    assert "rate = 9001" in result.summary
    assert "--inputs" in result.summary


def test_a_model_that_takes_no_generated_inputs_asks_for_real_ones(tmp_path):
    model = model_of("y = Gather<axis=1>(x, far)", X, symbolic=[("x", 1, "n")], far=5000)
    with pytest.raises(deploykit.InputError, match="Give real ones with --inputs"):
        deploykit.verify(saved(model, tmp_path / "model.onnx"), profile="host")


def test_a_right_empty_result_passes_and_says_so(tmp_path):
    path = saved(model_of("a = IsNaN(x) y = NonZero(a)", X), tmp_path / "model.onnx")
    result = deploykit.verify(path, profile="host")
    assert (result.passed, result.unexercised) == (True, ("output 'y' was always empty",))
    assert "is empty" in result.notes[0]


@pytest.mark.parametrize("kind", ILL_CONDITIONED)
def test_float64_judges_where_onnx_runtime_differs(tmp_path, kind):
    bundle = built(tmp_path, ILL_CONDITIONED[kind])
    for source in (tmp_path / "model.onnx", bundle):
        result = deploykit.verify(source, profile="host")
        assert result.passed
        assert "float64" in result.summary
    assert deploykit.deploy(bundle, to=str(tmp_path / "app"), device="local").passed
    assert deploykit.verify(tmp_path / "app/current").passed


@pytest.mark.parametrize(
    ("kind", "op_type"),
    [("tail", "Sigmoid"), ("average", "GlobalAveragePool"), ("logarithm", "Abs")],
)
def test_float64_does_not_excuse_a_small_fault(tmp_path, monkeypatch, kind, op_type):
    """It is smaller than ONNX Runtime's own error."""
    spoil_operator(monkeypatch, op_type, 1.0004)
    assert deploykit.verify(built(tmp_path, ILL_CONDITIONED[kind])).fault == "compiler"


@pytest.mark.parametrize(
    ("body", "precision"),
    [
        ("v = Cast<to=1>(w) y = MatMul(x, v)", "float32"),
        ("t = Transpose(w) u = Cast<to=1>(t) y = Gemm<transB=1>(x, u)", "float32"),
        ("a = Cast<to=1>(h) y = Add(x, a)", "float32"),
        ("a = MatMul(h, w) b = Cast<to=1>(a) y = Exp(b)", "float16"),
        ("a = Exp(x) b = Cast<to=10>(a) y = Cast<to=1>(b)", "float16"),
        (
            "y = If(yes) <then_branch=g () => (float[] a) { s = Exp(h) a = Cast<to=1>(s) },"
            "else_branch=g () => (float[] b) { b = Neg(x) }>",
            "float16",
        ),
    ],
)
def test_only_arithmetic_in_a_narrow_type_loosens_the_tolerance(body, precision):
    inputs = X | {"h": X["x"].astype(np.float16)}
    graph, _ = split_model(model_of(body, inputs, w=W.astype(np.float16), yes=True), {})
    assert coarsest_floats(graph) == {"y": precision}


def test_a_float16_weight_that_is_slightly_off_fails(tmp_path):
    bundle = built(tmp_path, model_of("v = Cast<to=1>(w) y = MatMul(x, v)", X, w=W.astype("e")))
    assert not deploykit.verify(with_weights(bundle, lambda w: w * w.dtype.type(1.002))).passed


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_a_resize_of_bytes_is_judged_without_the_reference_s_truncated_errors(tmp_path, dtype):
    x = np.full((1, 1, 6, 6), np.iinfo(dtype).max, dtype)
    x[..., 4:] = np.random.default_rng(0).integers(-128, 127, (6, 2)).astype(dtype)
    model = model_of('y = Resize<mode="linear">(x, "", s)', {"x": x}, s=np.float32([1, 1, 1.75, 3]))
    path = saved(model, tmp_path / "m.onnx")
    assert deploykit.verify(path, profile="host", inputs={"x": x}).passed
    assert deploykit.verify(path, profile="host").passed
    built = deploykit.build(path, profile="host", inputs={"x": x}, output=tmp_path / "b")
    assert deploykit.verify(built.bundle).passed
