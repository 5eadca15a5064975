"""Operators that move or select data, or make it from a shape."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax, tirx

from deploykit.compiler import dims
from deploykit.compiler.emitter import View, define
from deploykit.compiler.operators.context import (
    Context,
    Converter,
    NeedsValue,
    Node,
    NotKnownYet,
    normalised_axis,
    reshaped,
)
from deploykit.compiler.operators.elementwise import broadcast_shape, fitted
from deploykit.compiler.values import Computed, Constant, Value, from_dims, order_of, scalar
from deploykit.model.loading import to_array

# Exporters write "to the end" as the largest 32-bit or 64-bit integer.
_ENDLESS = 2**31 - 1


def _required(values: list[dims.Dim] | None) -> list[dims.Dim]:
    if values is None:
        raise ValueError("a required input is missing")
    return values


def _shape(context: Context, node: Node) -> Value:
    return from_dims(node[0].shape[node.attributes.get("start", 0) : node.attributes.get("end")])


def _reshape(context: Context, node: Node) -> Value:
    data, shape = node[0], _required(node.integers(1))
    if not node.attributes.get("allowzero"):
        shape = [data.shape[i] if dims.is_value(dim, 0) else dim for i, dim in enumerate(shape)]
    given = [dim for dim in shape if not dims.is_value(dim, -1)]
    shape = [dims.quotient(data.shape, given) if dims.is_value(d, -1) else d for d in shape]
    if len(shape) == len(data.shape) and all(map(dims.same, shape, data.shape)):
        return data
    if dims.is_value(dims.product(data.shape), 0) and dims.is_value(dims.product(shape), 0):
        # TVM reads a 0 as "keep this dimension".
        return context.apply("Expand", scalar(0, data.dtype), from_dims(shape))
    if not dims.same(dims.product(shape), dims.product(data.shape)):
        # The sizes may agree for the inputs that the model is meant for. The VM checks.
        flat = context.emit.value(
            relax.op.reshape(context.emit.expr(data), [dims.product(data.shape)])
        )
        data = context.emit.assume_shape(flat, (dims.product(shape),))
    return context.emit.value(relax.op.reshape(context.emit.expr(data), relax.ShapeExpr(shape)))


def _flatten(context: Context, node: Node) -> Value:
    shape, axis = node[0].shape, node.attributes.get("axis", 1)
    return reshaped(context, node[0], [dims.product(shape[:axis]), dims.product(shape[axis:])])


def _squeeze(context: Context, node: Node) -> Value:
    shape, axes = node[0].shape, node.integers(1, "axes")
    if axes is None:
        if not dims.is_static(*shape):
            raise ValueError("it names no axes, so its rank depends on a symbolic dimension")
        axes = [axis for axis, dim in enumerate(shape) if dim == 1]
    dropped = {normalised_axis(axis, len(shape)) for axis in axes}
    return reshaped(context, node[0], [d for axis, d in enumerate(shape) if axis not in dropped])


def _unsqueeze(context: Context, node: Node) -> Value:
    shape, axes = list(node[0].shape), _required(node.integers(1, "axes"))
    for axis in sorted(normalised_axis(axis, len(shape) + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return reshaped(context, node[0], shape)


def _transpose(context: Context, node: Node) -> Value:
    data = node[0]
    perm = list(node.attributes.get("perm", reversed(range(len(data.shape)))))
    if sorted(perm) != list(range(len(data.shape))):
        raise ValueError(f"{perm} is not a permutation of {len(data.shape)} axes")
    order = order_of(data)
    return Computed(context.emit.expr(data, order), tuple(perm.index(axis) for axis in order))


def _concat(context: Context, node: Node) -> Value:
    parts = [node[i] for i in range(len(node.inputs))]
    axis = node.axis(0, len(parts[0].shape))
    parts = [part for part in parts if not dims.is_value(part.shape[axis], 0)] or parts[:1]
    common = broadcast_shape([(*part.shape[:axis], 1, *part.shape[axis + 1 :]) for part in parts])
    order = order_of(next((part for part in parts if isinstance(part, Computed)), parts[0]))
    parts = [
        context.emit.assume_shape(part, (*common[:axis], part.shape[axis], *common[axis + 1 :]))
        for part in parts
    ]
    if len(parts) == 1:
        return parts[0]

    def definition(*sources: View) -> Any:
        ends = list(itertools.accumulate((source.shape[axis] for source in sources), initial=0))

        # A balanced tree of tests. TVM's chain of them takes its simplifier exponential time.
        def pick(index: list[Any], low: int, high: int) -> Any:
            if high - low == 1:
                return sources[low](*index[:axis], index[axis] - ends[low], *index[axis + 1 :])
            middle = (low + high) // 2
            halves = pick(index, low, middle), pick(index, middle, high)
            return tirx.if_then_else(index[axis] < ends[middle], *halves)

        def element(*stored: Any) -> Any:
            return pick([stored[order.index(a)] for a in range(len(order))], 0, len(sources))

        shape = (*sources[0].shape[:axis], ends[-1], *sources[0].shape[axis + 1 :])
        return define([shape[a] for a in order], element, "concat")

    return context.emit.kernel("concat", definition, *parts, order=order)


def _sizes(context: Context, node: Node, index: int) -> list[dims.Dim]:
    """A shape, which may be one that the device computes."""
    if not isinstance(value := node[index], Computed):
        return _required(node.integers(index))
    places = (from_dims([i]) for i in range(value.shape[0]))
    return [context.emit.size_from(context.apply("Gather", value, place)) for place in places]


def _expand(context: Context, node: Node) -> Value:
    if isinstance(node[1], Computed) and not dims.is_static(*node[0].shape):
        raise NeedsValue("neither its shape nor its input's is known until it runs")
    shape = broadcast_shape([node[0].shape, tuple(_sizes(context, node, 1))])
    data = context.emit.expr(fitted(context, node[0], shape))
    return context.emit.value(relax.op.broadcast_to(data, relax.ShapeExpr(shape)))


def _constant_of_shape(context: Context, node: Node) -> Value:
    fill = to_array(node.attributes["value"]) if "value" in node.attributes else np.float32(0)
    shape = from_dims(_sizes(context, node, 0))
    return context.apply("Expand", Constant(np.asarray(fill).reshape(())), shape)


def _range(context: Context, node: Node) -> Value:
    start, limit, step = (_required(node.integers(i))[0] for i in range(3))
    if node[0].dtype != "int64" or not dims.is_static(step):
        raise NotKnownYet

    def definition(first: dims.Dim, count: dims.Dim) -> Any:
        return define([count], lambda i: first + i * step, "range")

    return context.emit.kernel("range", definition, start, _count(start, limit, step))


def _count(start: dims.Dim, end: dims.Dim, step: int) -> dims.Dim:
    return dims.larger(0, dims.ceil_div(end - start if step > 0 else start - end, abs(step)))


def _slice(context: Context, node: Node) -> Value:
    data = node[0]
    starts, ends = _required(node.integers(1, "starts")), _required(node.integers(2, "ends"))
    axes = node.integers(3, "axes") or range(len(starts))
    steps = node.integers(4) or [1] * len(starts)
    if not dims.is_static(*axes, *steps):
        raise NotKnownYet
    firsts, strides, shape = [0] * len(data.shape), [1] * len(data.shape), list(data.shape)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = data.shape[axis]
        low, high = (0, size) if step > 0 else (-1, dims.plain(size - 1))
        if isinstance(end, tvm.ir.Var) and dims.is_static(size) and step > 0:
            # A table of positions cut to the sequence's length. Later nodes need that very
            # length, not a minimum, so longer inputs are refused instead.
            context.max_sizes[end.name] = min(int(size), context.max_sizes.get(end.name, _ENDLESS))
        else:
            end = _bound(end, size, low, high)
        firsts[axis], strides[axis] = _bound(start, size, 0, high), step
        shape[axis] = _count(firsts[axis], end, step)
    return sliced(context, data, firsts, strides, shape)


def _bound(index: dims.Dim, size: dims.Dim, low: dims.Dim, high: dims.Dim) -> dims.Dim:
    if dims.is_static(index) and abs(index) >= _ENDLESS:
        return high if index > 0 else low
    if dims.provably(index < 0):
        index = index + size
    elif not dims.provably(index >= 0):
        index = tirx.Select(index < 0, index + size, index)
    return dims.smaller(dims.larger(dims.plain(index), low), high)


def sliced(
    context: Context,
    data: Value,
    firsts: Sequence[dims.Dim],
    strides: Sequence[int],
    shape: Sequence[dims.Dim],
) -> Value:
    order = order_of(data)

    def definition(source: View, firsts: Sequence[dims.Dim], shape: Sequence[dims.Dim]) -> Any:
        def place(axis: int, position: Any) -> Any:
            index, size = firsts[axis] + position * strides[axis], source.shape[axis]
            # A symbol was trusted to fit. A caller that skips the check still stays in bounds.
            trusted = dims.is_static(size) and not dims.is_static(dims.plain(shape[axis]))
            return tirx.min(index, size - 1) if trusted else index

        def element(*stored: Any) -> Any:
            return source(*(place(axis, stored[order.index(axis)]) for axis in range(len(order))))

        return define([shape[axis] for axis in order], element, "slice")

    return context.emit.kernel("slice", definition, data, list(firsts), list(shape), order=order)


def cut(context: Context, data: Value, axis: int, start: dims.Dim, end: dims.Dim) -> Value:
    return context.apply("Slice", data, *(from_dims([n]) for n in (start, end, axis)))


def _split(context: Context, node: Node) -> list[Value]:
    data, count = node[0], len(node.proto.output)
    axis = node.axis(0, len(data.shape))
    sizes = node.integers(1, "split")
    if not sizes:
        part = dims.ceil_div(data.shape[axis], count)
        sizes = [part] * (count - 1) + [dims.plain(data.shape[axis] - part * (count - 1))]
    data = context.emit.assume_shape(
        data, (*data.shape[:axis], dims.plain(sum(sizes)), *data.shape[axis + 1 :])
    )
    parts, firsts, shape = [], [0] * len(data.shape), list(data.shape)
    for shape[axis] in sizes:
        parts.append(sliced(context, data, firsts, [1] * len(shape), shape))
        firsts[axis] = dims.plain(firsts[axis] + shape[axis])
    return parts


CONVERTERS: dict[str, Converter] = {
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "Expand": _expand,
    "Flatten": _flatten,
    "Identity": lambda context, node: node[0],
    "Range": _range,
    "Reshape": _reshape,
    "Shape": _shape,
    "Size": lambda context, node: from_dims(dims.product(node[0].shape)),
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
