"""The pass that writes ONNX Runtime's QLinear operators as dequantize, compute and quantize."""

import numpy as np
import onnx_ir as ir

from deploykit.compiler.graph import editing
from deploykit.frontend.traits import traits_of

# The standard operator that each computes.
_STANDARD = {
    f"QLinear{name}": name
    for name in (
        *("Add", "AveragePool", "Concat", "GlobalAveragePool", "LeakyRelu", "Mul", "Sigmoid"),
        "Where",
    )
}


def qlinear_to_qdq(model: ir.Model) -> None:
    for node in editing.nodes_of(model, editing.MICROSOFT):
        if node.op_type == "QLinearSoftmax":
            _softmax(node)
        elif node.op_type in _STANDARD:
            _take_apart(node, _STANDARD[node.op_type])


def _take_apart(node: ir.Node, operator: str, domain: str = "") -> None:
    traits = traits_of(node.op_type)
    starts = [operand.values for operand in traits.quantized_among(len(node.inputs))]
    result_pair = traits.result_scale
    assert result_pair is not None
    plain_operands = node.inputs[:1] if operator == "Where" else ()
    operands = [
        editing.insert_before(node, "DequantizeLinear", node.inputs[start : start + 3])
        for start in starts
    ]
    attributes = {name: value for name, value in node.attributes.items() if name != "opset"}
    real = editing.insert_before(node, operator, [*plain_operands, *operands], attributes, domain)
    zero = editing.operand(node, result_pair + 1)
    if zero is None:
        zero = editing.constant(node, np.array(0), like=editing.operand(node, starts[0]))
    editing.set_inputs(node, [real, editing.operand(node, result_pair), zero])
    node.attributes.clear()
    editing.set_operator(node, "QuantizeLinear")


def _softmax(node: ir.Node) -> None:
    """ONNX Runtime multiplies its result by a whole number of steps, and does not divide."""
    if editing.attribute(node, "opset", 13) < 13:
        editing.set_attributes(node, axis=editing.attribute(node, "axis", -1))
        _take_apart(node, "FlatSoftmax", domain=editing.DOMAIN)
    else:
        _take_apart(node, "Softmax")
    real, scale, zero = node.inputs
    known = editing.array_of(scale)
    if known is not None and known.size == 1 and 0 < known.item() <= 1:
        whole_steps = np.floor(1 / known.reshape(()))
        node.replace_input_with(1, editing.constant(node, np.asarray(1 / whole_steps)))
        return
    steps = editing.insert_before(
        node, "Floor", [editing.insert_before(node, "Reciprocal", [scale])]
    )
    scaled = editing.insert_before(node, "Mul", [real, steps])
    editing.set_inputs(node, [scaled, editing.constant(node, np.array(1, np.float32)), zero])
