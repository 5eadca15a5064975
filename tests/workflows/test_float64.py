"""The float64 evaluation computes what ONNX Runtime does, with less rounding."""

import numpy as np
import pytest
from helpers import model_of, normal

from deploykit.frontend.runner import ReferenceFailure
from deploykit.reference import float64_operators
from deploykit.reference.float64 import Float64Reference
from deploykit.reference.onnx_runtimes import Reference
from deploykit.reference.sensitivity import allowances

IMAGE = {"x": normal(2, 4, 9, 8)}
WEIGHTS = {"w": normal(6, 2, 3, 2), "t": normal(4, 3, 3, 2), "b": normal(6), "g": normal(4)}
BRANCH = "g () => (float[] r{0}) {{ r{0} = {1}(x) }}"
LOOP = """g (int64 i, bool go, float[] s) => (bool on, float[] n, float[] row)
    { on = Identity(go) n = Mul(s, x) row = Neg(n) }"""
SCAN = "g (float[] s, float[] e) => (float[] n, float[] row) { n = Add(s, e) row = Mul(n, e) }"


@pytest.mark.parametrize(
    "body",
    [
        "y = Conv<group=2, pads=[1,0,2,1], strides=[2,1], dilations=[1,2]>(x, w, b)",
        'y = Conv<group=2, auto_pad="SAME_LOWER", strides=[2,3]>(x, w)',
        "y = ConvTranspose<group=2, strides=[2,3], pads=[1,0,0,1], output_padding=[1,1]>(x, t, b)",
        "y = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x)",
        "y = AveragePool<kernel_shape=[3,2], pads=[1,1,1,1], count_include_pad=1>(x)",
        "y = GlobalAveragePool(x)",
        "y = InstanceNormalization(x, g, g)",
        "y = GroupNormalization<num_groups=2>(x, g, g)",
        *(f"y = {name}(x)" for name in ("Elu", "Erf", "Gelu", "Mish", "Selu", "Sigmoid", "Atan")),
        "y = Softplus(x)",
        "e = Exp(x) s = SplitToSequence<axis=2>(e, three) f = SequenceAt(s, zero) "
        "r = SequenceErase(s, zero) i = SequenceInsert(r, f) y = ConcatFromSequence<axis=3>(i)",
        f"y = If(yes) <then_branch={BRANCH.format(1, 'Exp')}, "
        f"else_branch={BRANCH.format(2, 'Neg')}>",
        f"last, y = Loop(three, yes, x) <body={LOOP}>",
        f"last, y = Scan(one, x) <body={SCAN}, num_scan_inputs=1, scan_input_axes=[1], "
        "scan_input_directions=[1], scan_output_axes=[2]>",
    ],
)
def test_it_is_onnx_runtime_s_answer_with_more_digits(body):
    constants = {"yes": np.array(True), "zero": 0, "three": 3, "one": np.ones((2, 9, 8), "float32")}
    model = model_of(body, IMAGE, 21, **WEIGHTS, **constants)
    exact = Float64Reference(model, ["y"]).run(IMAGE)["y"]
    np.testing.assert_allclose(exact, Reference(model, ["y"]).run(IMAGE)["y"], 1e-5, 1e-5)
    assert exact.dtype == np.float64
    assert (exact != exact.astype(np.float32)).mean() > 0.3


def test_casts_and_constants_are_widened():
    inputs = {"x": np.array([1e-3, 1, 3], np.float16)}
    body = "k = Constant<value=float {1e8}>() a = Cast<to=1>(x) b = Add(a, k) c = Sub(b, k)"
    model = model_of(f"{body} y = Cast<to=10>(c)", inputs)
    np.testing.assert_allclose(Float64Reference(model, ["y"]).run(inputs)["y"], inputs["x"], 1e-4)


def test_an_old_operator_set_keeps_its_meaning():
    inputs = {"x": np.zeros((1, 2, 2), np.float32)}
    model = model_of("y = Softmax(x)", inputs, 11)
    np.testing.assert_array_equal(Float64Reference(model, ["y"]).run(inputs)["y"], 0.25)


def test_a_wrong_definition_is_not_believed(monkeypatch):
    right = float64_operators.OPERATORS["Conv"]
    monkeypatch.setitem(float64_operators.OPERATORS, "Conv", lambda *given: right(*given) * 1.0001)
    model = model_of("y = Conv<group=2>(x, w)", IMAGE, **WEIGHTS)
    np.testing.assert_array_equal(
        Float64Reference(model, ["y"]).run(IMAGE)["y"], Reference(model, ["y"]).run(IMAGE)["y"]
    )


def test_an_unknown_operator_is_a_failure():
    with pytest.raises(ReferenceFailure, match="Mystery"):
        Float64Reference(model_of("y = vendor.Mystery(x)", IMAGE), ["y"]).run(IMAGE)


def test_a_sum_of_whole_numbers_gets_no_allowance():
    """As where a speech model turns durations into an alignment."""
    inputs = {"x": np.float32([1.2, 2.7, 0.4]), "frames": np.arange(8, dtype="float32")[:, None]}
    body = "d = Ceil(x) ends = CumSum(d, zero) before = Less(frames, ends) y = Cast<to=1>(before)"
    reference = Float64Reference(model_of(body, inputs, zero=0), ["y"])

    def evaluate(compute):
        return {("output", "y"): reference.interpreter.run(inputs, compute)["y"]}

    found = allowances(reference, evaluate, evaluate(reference.compute))
    assert found["output", "y"].max() < 1e-30


@pytest.mark.parametrize(("body", "factor"), [("Sigmoid(x)", 1), ("Swish(x)", -40)])
def test_a_tiny_sigmoid_keeps_its_digits(body, factor):
    """ONNX Runtime's float64 kernel subtracts from 1, and gives 0 here."""
    inputs = {"x": np.array([-40], np.float32)}
    exact = Float64Reference(model_of(f"y = {body}", inputs, 24), ["y"]).run(inputs)["y"]
    np.testing.assert_allclose(exact, factor * np.exp(-40.0), rtol=1e-12)
