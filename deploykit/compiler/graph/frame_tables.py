"""The pass that has a frame's reader give a model's integers, with no floats on the way."""

import numpy as np
import onnx
import onnx_ir as ir

from deploykit.compiler.graph import editing
from deploykit.data.tensors import Array
from deploykit.frontend.frame_reading import OPERATOR, TABLE
from deploykit.frontend.runner import ReferenceFailure
from deploykit.reference.interpreter import Interpreter, Step

_ELEMENTWISE = """
    Abs Add Cast CastLike Clip DequantizeLinear Div Floor Greater GreaterOrEqual Identity IsNaN Less
    LessOrEqual Max Min Mul Neg QuantizeLinear Relu Requantize Round Sign Sub Where
"""
# None of those has changed since, and ONNX Runtime knows it.
_OPSETS = {"": 25, editing.DOMAIN: 1}
_QUANTIZED = ("int8", "uint8", "int16", "uint16")


def extend_frame_tables(model: ir.Model) -> None:
    """What follows the reader, and is a function of one level, becomes part of its table."""
    for node in editing.nodes_of(model, editing.DOMAIN):
        if node.op_type == OPERATOR:
            _extend(node)
            editing.remove_dead_nodes(model)


def _extend(reader: ir.Node) -> None:
    assert reader.graph is not None
    imports = [onnx.helper.make_opsetid(*entry) for entry in _OPSETS.items()]
    interpreter = Interpreter(onnx.ModelProto(opset_import=imports))
    tables = {reader.outputs[0]: editing.attribute(reader, TABLE).numpy()}
    followers: list[ir.Node] = []
    count = 0
    for node in reader.graph:
        if (table := _evaluated(node, tables, interpreter)) is None:
            continue
        tables[node.outputs[0]] = table
        followers.append(node)
        needed = [
            value
            for value in tables
            if value.is_graph_output() or any(use.node not in followers for use in value.uses())
        ]
        if needed == [node.outputs[0]] and table.dtype.name in _QUANTIZED:
            count = len(followers)
    if count:
        last = followers[count - 1]
        attributes = {**reader.attributes, TABLE: ir.tensor(tables[last.outputs[0]])}
        editing.add_users_nodes(last, [reader, *followers[: count - 1]])
        editing.stand_for(last, reader)
        editing.rewrite(last, OPERATOR, reader.inputs, attributes, editing.DOMAIN)


def _evaluated(
    node: ir.Node, tables: dict[ir.Value, Array], interpreter: Interpreter
) -> Array | None:
    """None unless the node reads only `tables` and single numbers."""
    if node.op_type not in _ELEMENTWISE.split() or not tables.keys() & set(node.inputs):
        return None
    operands: list[Array | None] = []
    for value in node.inputs:
        number = editing.array_of(value)
        if value is None or value in tables:
            operands.append(None if value is None else tables[value])
        elif number is not None and number.size == 1 and number.ndim <= 4:
            operands.append(np.reshape(number, ()))
        else:
            return None
    try:
        return interpreter.compute(Step(ir.serde.serialize_node(node), {}), operands)[0]
    except ReferenceFailure:
        return None
