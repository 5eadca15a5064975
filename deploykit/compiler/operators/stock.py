"""Calls TVM's own converters, one node at a time."""

import functools
import warnings
from typing import Any

import tvm
from tvm import relax
from tvm.relax.frontend.onnx import onnx_frontend

from deploykit.compiler import dims
from deploykit.compiler.operators.context import Context, Node
from deploykit.compiler.values import Order, Symbolic, Value, from_dims

# TVM looks converters up by name alone, which would take any vendor's "Attention" for this one.
_MICROSOFT = {"Attention", "BiasGelu", "EmbedLayerNormalization", "FastGelu", "MatMulInteger16"}
_MICROSOFT |= {"SkipLayerNormalization"}
# TVM's converters for these run and give wrong answers, or need Python on the device.
_UNSOUND = {"AllClassNMS", "Compress", "NonMaxSuppression", "NonZero", "TopK", "Unique"}
_TAKE_SHAPES = {"Resize", "Tile"}


@functools.cache
def stock_converters() -> dict[tuple[str, str], Any]:
    converters = {n: c for n, c in onnx_frontend._get_convert_map().items() if n not in _UNSOUND}
    by_domain = {("com.microsoft" if n in _MICROSOFT else "", n): c for n, c in converters.items()}
    return {**by_domain, ("com.microsoft", "Gelu"): converters["Gelu"]}


def convert_stock(context: Context, node: Node, order: Order | None = None) -> list[Value]:
    """With `order`, full-rank inputs are handed over in that order, and results come back in it."""
    proto, emit = node.proto, context.emit
    if proto.op_type == "RoiAlign" and node.attributes.get("mode") == "max":
        raise ValueError("its mode 'max' is not supported")
    inputs = onnx_frontend.onnx_input(_operand(context, node, v, order) for v in node.inputs)
    attributes = {name: _stock_attribute(value) for name, value in node.attributes.items()}
    attributes["tvm_custom"] = {"name": proto.name, "num_outputs": len(proto.output)}
    opset = 1 if proto.domain else context.opset
    converter = stock_converters()[proto.domain, proto.op_type].get_converter(opset)
    with warnings.catch_warnings(action="ignore"):
        result = converter(emit.builder, inputs, attributes, [{}, {}])
    if isinstance(result, relax.Expr):
        result = emit.builder.normalize(result)
    gives_sequence = proto.op_type.startswith(("Sequence", "Optional", "SplitToSequence"))
    if gives_sequence or not isinstance(result.ty, relax.TupleType):
        return [_result(context, result, order)]
    if not isinstance(result, relax.Tuple):
        whole = emit.builder.emit(result)
        result = [relax.TupleGetItem(whole, i) for i in range(len(whole.ty.fields))]
    return [_result(context, result[i], order) for i in range(min(len(result), len(proto.output)))]


def _operand(context: Context, node: Node, value: Value | None, order: Order | None) -> Any:
    if value is None:
        return None
    if isinstance(value, Symbolic) and node.proto.op_type in _TAKE_SHAPES and value is not node[0]:
        return relax.ShapeExpr([dims.as_expr(dim) for dim in value.array.flat])
    return context.emit.operand(value, order)


def _result(context: Context, expr: Any, order: Order | None) -> Value:
    if isinstance(expr, relax.ShapeExpr):
        return from_dims(list(expr.values))
    if tvm.ir.is_prim_expr(expr):
        return from_dims(expr)
    return context.emit.value(expr, order)


def _stock_attribute(value: Any) -> Any:
    if isinstance(value, str):
        return value.encode()
    return tuple(value) if isinstance(value, list) else value
