"""Reductions and softmax, done in whatever axis order the data already has."""

from collections.abc import Sequence

from tvm import relax

from deploykit.compiler import dims
from deploykit.compiler.operators.context import Context, Converter, Node, normalised_axis, reshaped
from deploykit.compiler.operators.elementwise import cast
from deploykit.compiler.operators.panels import accumulator_type
from deploykit.compiler.values import Value, order_of

_REDUCTIONS = {"Sum": relax.op.sum, "Mean": relax.op.mean, "Prod": relax.op.prod}
_REDUCTIONS |= {"Max": relax.op.max, "Min": relax.op.min}


def reduced(
    context: Context, kind: str, data: Value, axes: Sequence[int], keep: bool = True
) -> Value:
    if not axes:
        return data
    order = order_of(data)
    axes = [normalised_axis(axis, len(order)) for axis in axes]
    wide = cast(context, data, "uint8" if data.dtype == "bool" else accumulator_type(data.dtype))
    call = _REDUCTIONS[kind](context.emit.expr(wide, order), [order.index(a) for a in axes], keep)
    if not keep:
        kept = [axis for axis in order if axis not in axes]
        order = tuple(sorted(kept).index(axis) for axis in kept)
    return cast(context, context.emit.value(call, order), data.dtype)


def _reduce(context: Context, node: Node) -> Value:
    axes = node.integers(1, "axes") or []
    if not axes and not node.attributes.get("noop_with_empty_axes"):
        axes = list(range(len(node[0].shape)))
    kind, keep = node.proto.op_type.removeprefix("Reduce"), node.attributes.get("keepdims", 1)
    return reduced(context, kind, node[0], axes, bool(keep))


def _global_pool(kind: str) -> Converter:
    return lambda context, node: reduced(context, kind, node[0], range(2, len(node[0].shape)))


def _softmax(context: Context, node: Node) -> Value:
    data, shape = node[0], node[0].shape
    axis = node.axis(-1 if context.opset >= 13 else 1, len(shape))
    if context.opset < 13:
        # It used to run over `axis` and all that follow, as one.
        data = reshaped(context, data, [*shape[:axis], dims.product(shape[axis:])])
    order = order_of(data)
    wide = context.emit.expr(cast(context, data, accumulator_type(data.dtype)), order)
    operation = relax.op.nn.softmax if node.proto.op_type == "Softmax" else relax.op.nn.log_softmax
    result = context.emit.value(operation(wide, order.index(axis)), order)
    return reshaped(context, cast(context, result, data.dtype), shape)


CONVERTERS: dict[str, Converter] = {
    **{f"Reduce{kind}": _reduce for kind in _REDUCTIONS},
    "GlobalAveragePool": _global_pool("Mean"),
    "GlobalMaxPool": _global_pool("Max"),
    "LogSoftmax": _softmax,
    "Softmax": _softmax,
}
