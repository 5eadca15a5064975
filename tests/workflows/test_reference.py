"""The reference multiplies bytes exactly, on hosts where ONNX Runtime alone would saturate."""

import numpy as np
import onnx
import pytest
from helpers import model_of, saved
from onnx.reference import ReferenceEvaluator

from deploykit.frontend.graphs import all_graphs
from deploykit.reference.onnx_runtimes import ONNX_RUNTIME, Reference
from deploykit.reference.signedness import without_mixed_signs

SCALED = "(a, s, za, b, s, zb, scale, za)"
BRANCH = "g () => (int32[8,32] r{0}) {{ r{0} = MatMulInteger(a, b) }}"
CHOICE = f"If(yes) <then_branch={BRANCH.format(1)}, else_branch={BRANCH.format(2)}>"


def any_bytes(dtype, *shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8).view(dtype)


def types_multiplied(model):
    graphs = list(all_graphs(onnx.shape_inference.infer_shapes(model).graph))
    types = {tensor.name: tensor.data_type for tensor in model.graph.initializer}
    for graph in graphs:
        types |= {v.name: v.type.tensor_type.elem_type for v in (*graph.input, *graph.value_info)}
    products = [n for g in graphs for n in g.node if "MatMul" in n.op_type or "Conv" in n.op_type]
    return {types[name] for node in products for name in node.input if name}


@pytest.mark.parametrize(
    ("body", "first", "second"),
    [
        ("MatMulInteger(a, b)", "uint8", "int8"),
        ("MatMulInteger(a, b, za, zb)", "uint8", "int8"),
        ("ConvInteger(a, b)", "int8", "uint8"),
        ("ConvInteger(a, b)", "uint8", "int8"),
        (f"QLinearMatMul{SCALED}", "uint8", "int8"),
        (f"QLinearConv{SCALED}", "uint8", "int8"),
        (CHOICE, "uint8", "int8"),
    ],
)
def test_a_product_of_mixed_sign(body, first, second, tmp_path):
    shapes = ((1, 32, 8, 8), (16, 32, 3, 3)) if "Conv" in body else ((8, 64), (64, 32))
    inputs = {"a": any_bytes(first, *shapes[0])}
    constants = {"za": np.array(100, first), "zb": np.array(3, second), "yes": np.array(True)}
    constants |= {"s": np.array(1 / 64, np.float32), "scale": np.array(1, np.float32)}
    model = model_of(f"y = {body}", inputs, b=any_bytes(second, *shapes[1]), **constants)
    reference = Reference(saved(model, tmp_path / "model.onnx"), ["y"])
    assert reference.name == ONNX_RUNTIME
    expected = ReferenceEvaluator(model).run(None, inputs)[0]
    np.testing.assert_array_equal(reference.run(inputs)["y"], expected)
    # A host with VNNI would pass the above with no rewriting.
    assert types_multiplied(without_mixed_signs(model)) - {onnx.TensorProto.FLOAT} == {
        onnx.TensorProto.UINT8
    }
