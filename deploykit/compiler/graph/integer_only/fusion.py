"""The pass that makes one node of an operator and the conversions around it.

The node is a `Quantized`, with the operator's own attributes and inputs, but with integers in place
of its real operands. A bias and a ReLU or a Clip that follow the operator are part of it.

| Attribute | |
|---|---|
| `operator` | What it computes |
| `scales`, `zero_points` | Of the first so many inputs |
| `result_scale`, `result_zero_point`, `to` | Of the result |
| `low`, `high` | The integers that the activation lets through |
| `rhs_axis` | Of a product. Its inputs end with the scale and the zero point of the second |
"""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from deploykit.compiler.graph import editing
from deploykit.compiler.graph.integer_only.scales import (
    Quantization,
    dequantized,
    number_of,
    quantizers,
)
from deploykit.compiler.graph.tunable_nodes import SITE
from deploykit.frontend.traits import PRODUCTS

BIAS, RHS_SCALE, RHS_ZERO_POINT = 2, 3, 4
ATTRIBUTES = {"operator", "scales", "zero_points", "result_scale", "result_zero_point", "to"}
ATTRIBUTES |= {"low", "high", "rhs_axis"}

# How many of each one's inputs are quantized.
_OPERAND_COUNTS = {
    **dict.fromkeys(("Add", "Mul", "PRelu", "Sub"), 2),
    **dict.fromkeys(("AveragePool", "GlobalAveragePool", "ReduceMean", "ReduceSum"), 1),
    **dict.fromkeys(("FlatSoftmax", "Resize", "Softmax"), 1),
}


def fuse_quantized_operators(model: ir.Model) -> None:
    stored = editing.stored_values(model)
    for node, result in quantizers(model):
        _fuse(node, result, stored)
    editing.remove_dead_nodes(model)


def _fuse(quantizer: ir.Node, result: Quantization, stored: set[ir.Value]) -> None:
    followers, (low, high) = [quantizer], result.limits
    while (node := editing.private_maker_of(followers[-1])) and (bounds := _bounds(node)):
        # The later activation has the last word.
        low, high = (min(max(result.code_of(bound), low), high) for bound in bounds)
        followers.append(node)
    if source := dequantized(followers[-1].inputs[0]):
        node, operands = quantizer, [source]
        inputs: list[ir.Value | None] = [source[0]]
        attributes: dict[str, Any] = {"operator": "Identity"}
    elif node and (found := _product(node, stored) or _plain(node)):
        followers.append(node)
        node, operands, inputs, extra = found
        attributes = {**node.attributes, **extra, "operator": node.op_type}
    else:
        return
    attributes |= {
        "scales": [known.scale for _, known in operands],
        "zero_points": [known.zero_point for _, known in operands],
        "result_scale": result.scale,
        "result_zero_point": result.zero_point,
        "to": int(ir.DataType.from_numpy(np.dtype(result.dtype))),
        "low": low,
        "high": high,
    }
    sources = [editing.maker_of(value, "DequantizeLinear") for value in node.inputs]
    editing.add_users_nodes(quantizer, [*filter(None, sources), node, *reversed(followers)])
    editing.stand_for(quantizer, node)
    if node.op_type in PRODUCTS:
        quantizer.metadata_props[SITE] = f"{node.op_type} quantized"
    editing.rewrite(quantizer, "Quantized", inputs, attributes, editing.DOMAIN)


def _bounds(node: ir.Node) -> tuple[float, float] | None:
    """Of a ReLU or a Clip."""
    if node.domain or node.op_type not in ("Clip", "Relu"):
        return None
    low, high = (0.0, math.inf) if node.op_type == "Relu" else (-math.inf, math.inf)
    given = [editing.operand(node, index) for index in (1, 2)]
    least, most = (
        d if v is None else number_of(v) for v, d in zip(given, (low, high), strict=True)
    )
    return (least, most) if least is not None and most is not None and least <= most else None


_Found = tuple[ir.Node, list[tuple[ir.Value, Quantization]], list[ir.Value | None], dict[str, Any]]
"""The operator, its quantized operands, the new node's inputs, and more attributes."""


def _plain(node: ir.Node) -> _Found | None:
    if node.op_type not in _OPERAND_COUNTS or node.domain not in ("", editing.DOMAIN):
        return None
    count = _OPERAND_COUNTS[node.op_type]
    operands = [found for value in node.inputs[:count] if (found := dequantized(value))]
    if len(operands) < count:
        return None
    return node, operands, [*(codes for codes, _ in operands), *node.inputs[count:]], {}


def _product(node: ir.Node, stored: set[ir.Value]) -> _Found | None:
    bias = editing.operand(node, BIAS)
    if (node.domain, node.op_type) == ("", "Add"):
        position = int(node.inputs[0] in stored)
        bias, inner = editing.operand(node, 1 - position), editing.private_maker_of(node, position)
        if bias not in stored or inner is None or inner.op_type != "MatMul":
            return None
        node = inner
    if node.domain or node.op_type not in PRODUCTS:
        return None
    lhs = dequantized(editing.operand(node, 0))
    rhs = editing.maker_of(editing.operand(node, 1), "DequantizeLinear")
    if lhs is None or rhs is None or editing.attribute(rhs, "block_size"):
        return None
    inputs = [lhs[0], rhs.inputs[0], bias, editing.operand(rhs, 1), editing.operand(rhs, 2)]
    return node, [lhs], inputs, {"rhs_axis": editing.attribute(rhs, "axis", 1)}
