"""An operator gives the same on a weight as on an input, in every operator set."""

import numpy as np
import pytest
from helpers import model_of, normal, outputs_of, saved

import deploykit
from deploykit.reference.onnx_runtimes import Reference

W = normal(2, 3, 4)
VECTORS = {"g": np.float32([1, 2, 3]), "b": np.float32([0, 1, 0])}
BACKWARDS = {"start": [-99], "end": [-100], "axis": [2], "step": [-1]}


@pytest.mark.parametrize(
    ("opset", "operator", "constants"),
    [
        (11, "Softmax<axis=1>({})", {}),
        (11, "LogSoftmax({})", {}),
        (11, "Hardmax({})", {}),
        (13, "BatchNormalization({}, g, b, b, g)", VECTORS),
        (13, "Slice({}, start, end, axis, step)", BACKWARDS),
        (9, "Slice<starts=[1], ends=[99], axes=[2]>({})", {}),
        (9, "Clip<min=0.0>({})", {}),
        (9, 'Pad<pads=[0, 0, 2, 0, 1, 0], mode="reflect">({})', {}),
        (10, "QuantizeLinear({}, scale)", {"scale": np.float32(0.02)}),
        (10, "Resize({}, scales)", {"scales": np.float32([1, 1, 0.6])}),
        (11, "ReduceL2<axes=[1]>({})", {}),
        (13, "LpNormalization<p=1>({})", {}),
        (13, "MaxPool<kernel_shape=[2], pads=[1, 1]>({})", {}),
    ],
)
def test_on_a_weight_as_on_an_input(opset, operator, constants):
    body, inputs = f"y = {operator.format('x')} y_folded = {operator.format('w')}", {"x": W}
    outputs = outputs_of("host", body, inputs, opset, w=W, **constants)
    model = model_of(body, inputs, opset, w=W, **constants)
    expected = Reference(model, ["y"]).run(inputs)["y"]
    for actual in outputs.values():
        np.testing.assert_allclose(actual, expected, 1e-5, 1e-6, strict=True)


def test_a_normalised_weight_costs_no_kernel(tmp_path):
    body = "n = ReduceL2<axes=[0]>(w) v = Div(w, n) y = MatMul(x, v)"
    model = saved(model_of(body, {"x": normal(2, 8)}, 13, w=normal(8, 5)), tmp_path / "m.onnx")
    built = deploykit.build(model, profile="host", output=tmp_path / "bundle")
    assert [kernel.schedule for kernel in built.kernels] == ["tiled"]
