"""The pass that has floats quantized by integer instructions, where there is no FPU.

A `QuantizeFloats` node has a `scale`, a `zero_point`, the limits `low` and `high`, a `rounding`,
the code for a `nan`, and the type `to`. Its input may be the integers that those floats come from.
"""

import onnx_ir as ir

from deploykit.compiler.graph import editing
from deploykit.compiler.graph.integer_only.scales import quantizers
from deploykit.compiler.graph.integer_only.shortcuts import take_shortcuts
from deploykit.frontend.graphs import element_type

_OPERATOR = "QuantizeFloats"


def quantize_in_integers(model: ir.Model) -> None:
    take_shortcuts(model, [_OPERATOR])
    stored = editing.stored_values(model)
    for node, known in quantizers(model):
        if known.bits == 8 and node.inputs[0] not in stored:
            low, high = known.limits
            attributes = {
                "scale": known.scale,
                "zero_point": known.zero_point,
                "low": low,
                "high": high,
                "rounding": "even",
                "nan": low,
                "to": element_type(known.dtype),
            }
            editing.rewrite(node, _OPERATOR, node.inputs[:1], attributes, editing.DOMAIN)
    for node in editing.nodes_of(model, editing.DOMAIN):
        cast = editing.maker_of(node.inputs[0], "Cast") if node.op_type == _OPERATOR else None
        if cast and editing.attribute(cast, "to") == ir.DataType.FLOAT:
            editing.add_users_nodes(node, [cast])
            node.replace_input_with(0, cast.inputs[0])
    editing.remove_dead_nodes(model)
