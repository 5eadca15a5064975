"""Slice and Split."""

from collections.abc import Sequence
from typing import Any

from tvm import tirx

from deploykit.compiler.building.checks import sizes_from
from deploykit.compiler.building.context import Context, Converter, NeedsValue, Node
from deploykit.compiler.building.emitter import View, define
from deploykit.compiler.building.recipes import Joined, Span
from deploykit.compiler.building.tensor import Tensor
from deploykit.compiler.building.values import Computed, Value, from_dims, in_memory_order, order_of
from deploykit.compiler.tir import dims
from deploykit.errors import Unsupported


def count_steps(start: dims.Dim, end: dims.Dim, step: int) -> dims.Dim:
    return dims.larger(0, dims.ceil_div(end - start if step > 0 else start - end, abs(step)))


def _slice(context: Context, node: Node) -> Value:
    if not node.is_known(1, 2, 3, 4) or not dims.is_static(*node.integers(3), *node.integers(4)):
        return _slice_on_device(context, node)
    data, starts, ends = node[0], node.integers(1), node.integers(2)
    rank = len(data.shape)
    axes = node.axes(3, rank) or range(min(len(starts), rank))
    steps = node.integers(4) or [1] * len(starts)
    if not len(starts) == len(ends) == len(set(axes)) == len(steps) or 0 in steps:
        raise Unsupported("it needs a start, an end and a step other than 0 for each of its axes")
    firsts, strides, shape = [0] * rank, [1] * rank, list(data.shape)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = data.shape[axis]
        step = max(-dims.LARGEST_DIM, min(step, dims.LARGEST_DIM))
        low, high = (0, size) if step > 0 else (-1, dims.plain(size - 1))
        # A table of positions is often cut to the sequence's length. Later nodes need that very
        # length, not a minimum, so longer inputs are refused instead.
        if not (step > 0 and dims.is_static(size) and context.limit_size(end, size)):
            end = _bound(end, size, low, high)
        firsts[axis], strides[axis] = _bound(start, size, 0, high), step
        shape[axis] = count_steps(firsts[axis], end, step)
    return sliced(context, data, firsts, strides, shape)


def _bound(index: dims.Dim, size: dims.Dim, low: dims.Dim, high: dims.Dim) -> dims.Dim:
    # Exporters write "to the end" as the largest 32-bit or 64-bit integer.
    if dims.is_static(index) and abs(index) >= dims.LARGEST_DIM:
        return high if index > 0 else dims.smaller(low, high)
    if dims.provably(index < 0):
        index = index + size
    elif not dims.provably(index >= 0):
        index = tirx.Select(index < 0, index + size, index)
    return dims.smaller(dims.larger(dims.plain(index), low), high)


def _slice_on_device(context: Context, node: Node) -> Value:
    """With bounds that the device computes, it gathers along each axis that may be cut."""
    data, rank = Tensor(context, node[0]), len(node[0].shape)
    if not dims.is_static(count := dims.product(node[1].shape)):
        raise NeedsValue("the number of its bounds is not known until it runs")
    axes = node.optional(3) or from_dims(list(range(count)))

    def for_every_axis(index: int, default: int) -> Tensor:
        whole = Tensor(context, from_dims([default] * rank))
        if not node.optional(index):
            return whole
        given = whole.like(node[index]).astype("int64").clip(-dims.LARGEST_DIM, dims.LARGEST_DIM)
        return whole.apply("ScatterElements", axes, given)

    starts, ends = for_every_axis(1, 0), for_every_axis(2, dims.LARGEST_DIM)
    steps, sizes = for_every_axis(4, 1), from_dims(list(data.shape))
    backwards = (steps < 0).astype("int64")
    highest = starts.like(sizes) - backwards
    firsts = starts.replaced(starts < 0, starts + sizes).clip(0, highest)
    lasts = ends.replaced(ends < 0, ends + sizes).clip(-backwards, highest)
    distances = ((lasts - firsts) * steps.apply("Sign")).apply("Max", 0)
    lengths = (distances + abs(steps) - 1) / abs(steps)
    counts = sizes_from(context, "Slice", lengths.value, data.shape)
    cut_axes: Sequence[int] = range(rank)
    if node.is_known(3) and dims.is_static(*node.integers(3)):
        cut_axes = node.axes(3, rank) or range(count)
    for axis in cut_axes:
        places = Tensor.range(context, counts[axis]) * steps.take(axis) + firsts.take(axis)
        data = data.take(places, axis)
    return data.value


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

        def element(*index: Any) -> Any:
            return source(*(place(axis, position) for axis, position in enumerate(index)))

        return define(shape, element, "slice", order)

    result = context.emit.kernel("slice", definition, data, list(firsts), list(shape), order=order)
    if isinstance(data, Computed) and order and set(strides) == {1}:
        *outer, last = order
        are_whole = all(dims.same(shape[axis], data.shape[axis]) for axis in outer)
        if are_whole and dims.is_static(firsts[last], shape[last], data.shape[last]):
            span = Span(in_memory_order(data), firsts[last], shape[last])
            context.emit.leave_recipe(result, Joined((span,)))
    return result


def split(context: Context, data: Value, axis: int, sizes: Sequence[dims.Dim]) -> list[Value]:
    if any(dims.provably(size < 0) for size in sizes):
        raise Unsupported(f"it cannot cut {data.shape[axis]} elements into {list(sizes)}")
    shape = [*data.shape[:axis], dims.plain(sum(sizes)), *data.shape[axis + 1 :]]
    data = context.emit.assume_shape(data, tuple(shape))
    parts, firsts = [], [0] * len(shape)
    for size in sizes:
        shape[axis] = size
        parts.append(sliced(context, data, firsts, [1] * len(shape), shape))
        firsts[axis] = dims.plain(firsts[axis] + size)
    return parts


def _split(context: Context, node: Node) -> list[Value]:
    data, count = node[0], len(node.proto.output)
    axis = node.axis(0, len(data.shape))
    most = [data.shape[axis]] * count
    sizes = sizes_from(context, "Split", node[1], most) if node.optional(1) else []
    if not sizes:
        part = dims.ceil_div(data.shape[axis], count)
        sizes = [part] * (count - 1) + [dims.plain(data.shape[axis] - part * (count - 1))]
    return split(context, data, axis, sizes)


CONVERTERS: dict[str, Converter] = {"Slice": _slice, "Split": _split}
