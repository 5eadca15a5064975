"""QDQ graphs stay in integers, round as real numbers do, and give the same bits on every CPU."""

import numpy as np
import onnx
import pytest
from aot import outputs_ahead_of_time
from differential.runner import Runner
from differential.trial import outcome_of, random_graph
from helpers import DIGITS, model_of, normal, run_model, saved

import deploykit
from deploykit.compiler.pipeline import lower
from deploykit.frontend.preparation import prepare_model
from deploykit.profile.lookup import load_profile
from deploykit.reference.float64 import Float64Reference

X = np.random.default_rng(0).integers(-128, 128, (2, 6, 7, 5), np.int8)
STORED = {
    "s": np.float32(0.0231),
    "z": np.int8(-9),
    "t": np.float32(0.0137),
    "u": np.int8(11),
    "filters": (normal(9, 6, 3, 3) * 40).astype(np.int8),
    "each": (normal(6, 1, 3, 3) * 40).astype(np.int8),
    "matrix": (normal(5, 19) * 40).astype(np.int8),
    "ws": np.float32(0.0013),
    "bias": normal(9) / 5,
    "pads": np.array([0, 0, 1, 2, 0, 0, 0, 1]),
    "scales": np.float32([1, 1, 2, 3]),
}
OPERATORS = {
    "conv": "w = DequantizeLinear(filters, ws) c = Conv<pads=[1,0,1,0]>(a, w, bias) r = Relu(c)",
    "depthwise": "w = DequantizeLinear(each, ws) r = Conv<group=6, strides=[2,1]>(a, w)",
    "transposed": "w = DequantizeLinear(each, ws) r = ConvTranspose<strides=[2,2]>(a, w)",
    "matmul": "w = DequantizeLinear(matrix, ws) r = MatMul(a, w)",
    "add": "b = DequantizeLinear(other, t, u) r = Add(a, b)",
    "mul": "b = DequantizeLinear(other, t, u) r = Mul(a, b)",
    "concat": "b = DequantizeLinear(other, t, u) r = Concat<axis=1>(a, b)",
    "average": "r = AveragePool<kernel_shape=[3,2], pads=[1,0,1,1]>(a)",
    "largest": "r = MaxPool<kernel_shape=[2,2]>(a)",
    "mean": "r = ReduceMean(a, last)",
    "pad": "r = Pad(a, pads)",
    "resize": 'r = Resize<mode="linear">(a, , scales)',
    "softmax": "r = Softmax<axis=1>(a)",
    "swish": "g = Sigmoid(a) r = Mul(a, g)",
}


def qdq_model(operator, ending="y = QuantizeLinear(r, t, u)", symbolic=(), **changes):
    body = f"a = DequantizeLinear(x, s, z) {OPERATORS.get(operator, operator)} {ending}"
    stored = {**STORED, "last": np.array([3]), "other": X[::-1, ::-1].copy(), **changes}
    used = {name: value for name, value in stored.items() if name in body}
    return model_of(body, {"x": X}, 21, symbolic, **used)


def described(model, tmp_path, profile="mips"):
    graph = prepare_model(saved(model, tmp_path / "m.onnx"), {}).graph
    return lower(graph, load_profile(profile))


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("operator", OPERATORS)
def test_each_result_is_the_nearest_step(operator, bits, tmp_path):
    step, zero = (STORED["t"], STORED["u"]) if bits == 8 else (STORED["t"] / 200, np.int16(300))
    model = qdq_model(operator, "y = QuantizeLinear(r, step, zero)", step=step, zero=zero)
    program = described(model, tmp_path)
    assert "float" not in program.module.script() and not program.description.notes
    ((actual, _),) = run_model("host", model, {"x": X})
    real = Float64Reference(qdq_model(operator, "y = Identity(r)"), ["y"]).run({"x": X})["y"]
    limits = np.iinfo(zero.dtype)
    steps = (real / np.float64(step) + zero).clip(limits.min, limits.max)
    assert len(np.unique(actual["y"])) > 20
    # The model's own dequantized values are rounded to float32.
    assert np.abs(actual["y"] - steps).max() <= 0.5 + 2.0**bits * 2.0**-20


def test_a_free_batch_of_any_size():
    model = qdq_model("conv", symbolic=[("x", 0, "n"), ("x", 2, "h")])
    cases = [{"x": X}, {"x": X[:1, :, :1]}, {"x": X[:0]}]
    for actual, expected in run_model("host", model, *cases):
        np.testing.assert_array_equal(actual["y"], expected["y"], strict=True)


def test_random_graphs_in_qdq_form():
    recipes = ["QdqConv", "QdqGemm", "QdqMax", "QdqFunction", "QdqAveragePool", "QdqPad"]
    with Runner("host", also_aot=True) as runner:
        found = [outcome_of(random_graph(9, name), runner) for name in recipes]
    assert {outcome.status for outcome in found} == {"passed"}, found


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    path = tmp_path_factory.mktemp("int8") / "digits.onnx"
    deploykit.quantize(DIGITS, dataset=DIGITS.with_suffix(".npz"), output=path)
    return path


def test_the_same_bits_on_every_cpu(digits):
    model, inputs = onnx.load(digits), {"image": np.abs(normal(40, 1, 8, 8)) / 2}
    ((here, _),) = run_model("host", model, inputs)
    assert len(np.unique(here["probabilities"])) > 20
    for name in ("mips", "armeb"):
        options = {"shapes": {"image": (40, 1, 8, 8)}}
        there = outputs_ahead_of_time(load_profile(name), model, inputs, **options)
        np.testing.assert_array_equal(there["probabilities"], here["probabilities"])


def test_floats_between_quantized_layers_are_named(tmp_path):
    body = """
        q = QuantizeLinear(a, t, u)  b = DequantizeLinear(q, t, u)
        [norm] n = LpNormalization(b)  p = QuantizeLinear(n, ws, u)  c = DequantizeLinear(p, ws, u)
        [head] y = LogSoftmax(c)
    """
    found = described(qdq_model(body, ending=""), tmp_path, "host").description
    (note,) = found.notes
    assert "falls back to floats" in note and "'norm'" in note and "'head'" not in note
    assert not found.is_integer_only
    assert described(qdq_model("conv"), tmp_path).description.is_integer_only


def test_a_float_layer_with_no_fpu_is_named(tmp_path):
    model = model_of("[dense] y = MatMul(x, w)", {"x": normal(2, 8)}, w=normal(8, 8))
    (note,) = described(model, tmp_path).description.notes
    assert "no FPU" in note and "'dense'" in note
    assert not described(model, tmp_path, "armeb").description.notes
