"""Finds the values that hold quantized integers. The graph itself has types only at its ends."""

import onnx_ir as ir

from deploykit.compiler.graph import editing
from deploykit.compiler.graph.integer_only.scales import TYPES, quantization_of
from deploykit.frontend.traits import movers

_KEEPING_THEIR_TYPE = movers("rearranges", "shuffles", "selects", "gathers", "picks extremes")
_KEEPING_THEIR_TYPE |= {"AtLeastRank", "Clip", "Concat", "Max", "Min", "Pad", "Resize"}


def code_types(model: ir.Model) -> dict[ir.Value, str]:
    """Not every one: only those whose maker or reader tells."""
    found = {value: value.dtype.numpy().name for value in model.graph.inputs if value.dtype}
    for node in model.graph.all_nodes():
        if node.op_type == "DequantizeLinear" and (known := quantization_of(node)):
            found[editing.required(node, 0)] = known.dtype
        elif node.outputs and (dtype := _result_type(node, found)):
            found[node.outputs[0]] = dtype
    return {value: dtype for value, dtype in found.items() if dtype in TYPES}


def _result_type(node: ir.Node, found: dict[ir.Value, str]) -> str | None:
    if node.domain not in ("", editing.DOMAIN):
        return None
    if node.op_type == "QuantizeLinear":
        known = quantization_of(node)
        return known.dtype if known else None
    if node.op_type in ("Lookup", "LookupAtPosition"):
        table = editing.array_of(node.inputs[1])
        return None if table is None else table.dtype.name
    if to := editing.attribute(node, "to"):
        return str(ir.DataType(to).numpy().name)
    source = editing.operand(node, 0)
    return found.get(source) if source and node.op_type in _KEEPING_THEIR_TYPE else None
