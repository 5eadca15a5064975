"""Reductions and softmax, done in whatever axis order the data already has."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import relax, te, tirx

from deploykit.compiler import dims
from deploykit.compiler.emitter import define
from deploykit.compiler.operators.context import Context, Converter, Node, normalised_axis, reshaped
from deploykit.compiler.operators.elementwise import cast
from deploykit.compiler.operators.panels import accumulator_type
from deploykit.compiler.values import Value, order_of, scalar
from deploykit.model.tensors import is_float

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
    expr, stored = context.emit.expr(wide, order), [order.index(a) for a in axes]
    if kind in ("Max", "Min") and is_float(wide.dtype):
        name = {"primfunc_name_hint": kind.lower()}
        call = context.emit.builder.call_te(_extreme, expr, kind, stored, keep, **name)
    else:
        call = _REDUCTIONS[kind](expr, stored, keep)
    if not keep:
        kept = [axis for axis in order if axis not in axes]
        order = tuple(sorted(kept).index(axis) for axis in kept)
    return cast(context, context.emit.value(call, order), data.dtype)


def _extreme(data: te.Tensor, kind: str, axes: Sequence[int], keep: bool) -> te.Tensor:
    """TVM's own starts from the largest finite number, and so never gives an infinity."""
    combine, start = (tirx.Max, -np.inf) if kind == "Max" else (tirx.Min, np.inf)
    reducer = te.comm_reducer(
        lambda a, b: combine(a, b), lambda dtype: tirx.const(start, dtype), kind
    )
    steps = {
        axis: te.reduce_axis((dims.as_expr(0), data.shape[axis]), "k") for axis in sorted(axes)
    }
    kept = [axis for axis in range(data.ndim) if keep or axis not in steps]

    def element(*index: Any) -> Any:
        place = [steps[a].var if a in steps else index[kept.index(a)] for a in range(data.ndim)]
        return reducer(data(*place), list(steps.values()))

    return define([1 if axis in steps else data.shape[axis] for axis in kept], element, "extreme")


def _log_sum_exp(context: Context, node: Node) -> Value:
    apply, keep = context.apply, bool(node.attributes.get("keepdims", 1))
    data, axes = (
        cast(
            context,
            node[0],
            accumulator_type(node[0].dtype) if is_float(node[0].dtype) else "float64",
        ),
        _axes(node),
    )
    top = reduced(context, "Max", data, axes)
    shift = apply("Where", apply("IsInf", top), scalar(0, data.dtype), top)
    total = apply(
        "Log", reduced(context, "Sum", apply("Exp", apply("Sub", data, shift)), axes, keep)
    )
    return cast(context, apply("Add", total, reshaped(context, shift, total.shape)), node[0].dtype)


def _axes(node: Node) -> list[int]:
    axes = node.integers(1, "axes") or []
    return (
        axes
        if axes or node.attributes.get("noop_with_empty_axes")
        else list(range(len(node[0].shape)))
    )


def _reduce(context: Context, node: Node) -> Value:
    kind, keep = node.proto.op_type.removeprefix("Reduce"), node.attributes.get("keepdims", 1)
    return reduced(context, kind, node[0], _axes(node), bool(keep))


def _global_pool(kind: str) -> Converter:
    return lambda context, node: reduced(context, kind, node[0], range(2, len(node[0].shape)))


def _log_softmax(context: Context, data: Value, axis: int) -> Value:
    """The largest term, a 1, is left out of the sum, which would otherwise swallow a small loss."""
    apply, zero = context.apply, scalar(0, data.dtype)
    shifted = apply("Sub", data, reduced(context, "Max", data, [axis]))
    is_top = apply("Equal", shifted, zero)
    others = reduced(context, "Sum", apply("Where", is_top, zero, apply("Exp", shifted)), [axis])
    ties = apply(
        "Sub", reduced(context, "Sum", cast(context, is_top, "int32"), [axis]), scalar(1, "int32")
    )
    return apply(
        "Sub", shifted, apply("Log1p", apply("Add", others, cast(context, ties, data.dtype)))
    )


def _softmax(context: Context, node: Node) -> Value:
    data, shape = node[0], node[0].shape
    axis = node.axis(-1 if context.opset >= 13 else 1, len(shape))
    if context.opset < 13:
        # It used to run over `axis` and all that follow, as one.
        data = reshaped(context, data, [*shape[:axis], dims.product(shape[axis:])])
    wide, order = cast(context, data, accumulator_type(data.dtype)), order_of(data)
    if node.proto.op_type == "Softmax":
        result = context.emit.value(
            relax.op.nn.softmax(context.emit.expr(wide, order), order.index(axis)), order
        )
    else:
        result = _log_softmax(context, wide, axis)
    return reshaped(context, cast(context, result, data.dtype), shape)


CONVERTERS: dict[str, Converter] = {
    **{f"Reduce{kind}": _reduce for kind in _REDUCTIONS},
    "GlobalAveragePool": _global_pool("Mean"),
    "GlobalMaxPool": _global_pool("Max"),
    "LogSoftmax": _softmax,
    "ReduceLogSumExp": _log_sum_exp,
    "Softmax": _softmax,
}
