"""Pad, an axis at a time, and CenterCropPad."""

from collections.abc import Sequence
from typing import Any

from tvm import tirx

from deploykit.compiler.building.checks import sizes_from
from deploykit.compiler.building.context import (
    Context,
    Converter,
    Node,
    normalised_axis,
    reshaped,
)
from deploykit.compiler.building.emitter import View, define
from deploykit.compiler.building.recipes import Padded
from deploykit.compiler.building.tensor import Tensor
from deploykit.compiler.building.values import (
    Computed,
    Constant,
    Value,
    from_dims,
    in_memory_order,
    known_entries,
    order_of,
    scalar,
)
from deploykit.compiler.tir import dims
from deploykit.errors import Unsupported


def _pad(context: Context, node: Node) -> Value:
    data = node[0]
    gains, losses = _amounts(context, node)
    mode = node.choice("mode", "constant", "edge", "reflect", "wrap")
    axes = node.axes(3, len(data.shape)) or range(len(data.shape))
    if len(gains) != 2 * len(axes):
        raise Unsupported(f"it has {len(gains)} pads for {len(axes)} axes")
    fill = reshaped(context, node.optional(2) or scalar(0, data.dtype), [])
    for index, axis in enumerate(axes):
        added, removed = gains[index :: len(axes)], losses[index :: len(axes)]
        if mode == "constant":
            # It is added first, because more may be cut than the data holds.
            data = _trimmed(
                context, _extended(context, data, axis, added, mode, fill), axis, removed
            )
        else:
            data = _extended(
                context, _trimmed(context, data, axis, removed), axis, added, mode, fill
            )
    only_adds = dims.is_static(*gains, *losses) and any(gains) and not any(losses)
    if mode == "constant" and only_adds and len(set(axes)) == len(axes):
        widths = {axis: (gains[i], gains[i + len(axes)]) for i, axis in enumerate(axes)}
        _leave_recipe(context, node[0], data, widths, fill)
    return data


def _leave_recipe(
    context: Context, source: Value, result: Value, widths: dict[int, tuple[int, int]], fill: Value
) -> None:
    is_empty = any(dims.is_value(size, 0) for size in source.shape)
    if isinstance(source, Computed) and isinstance(fill, Constant) and not is_empty:
        by_memory_axis = tuple(widths.get(axis, (0, 0)) for axis in source.order)
        recipe = Padded(in_memory_order(source), by_memory_axis, fill.array.item())
        context.emit.leave_recipe(result, recipe)


def _amounts(context: Context, node: Node) -> list[list[dims.Dim]]:
    """What each of its pads adds, and what each takes away."""
    pads = Tensor(context, node[1])
    if node.is_known(1):
        return [[dims.larger(0, sign * pad) for pad in node.integers(1)] for sign in (1, -1)]
    sides = [sizes_from(context, "Pad", side.apply("Max", 0).value) for side in (pads, -pads)]
    for index, known in enumerate(known_entries(node[1]).flat):
        if known is not None:
            sides[0][index], sides[1][index] = dims.larger(0, known), dims.larger(0, -known)
    return sides


def _trimmed(context: Context, data: Value, axis: int, amounts: list[dims.Dim]) -> Value:
    if all(dims.is_value(amount, 0) for amount in amounts):
        return data
    if dims.provably(sum(amounts) > data.shape[axis]):
        raise Unsupported(f"it cuts {sum(amounts)} elements from an axis of {data.shape[axis]}")
    return Tensor(context, data).cut(axis, amounts[0], data.shape[axis] - amounts[1]).value


def _extended(
    context: Context,
    data: Value,
    axis: int,
    amounts: list[dims.Dim],
    mode: str,
    fill: Value,
) -> Value:
    if all(dims.is_value(amount, 0) for amount in amounts):
        return data
    order = order_of(data)
    if dims.is_value(data.shape[axis], 0):
        # TVM would take this kernel for a reshape.
        shape = (*data.shape[:axis], dims.plain(sum(amounts)), *data.shape[axis + 1 :])
        return context.apply("Expand", fill, from_dims(shape))

    def definition(source: View, filler: View, amounts: Any) -> Any:
        size, shape = dims.as_expr(source.shape[axis]), list(source.shape)
        shape[axis] = size + amounts[0] + amounts[1]

        def element(*outer: Any) -> Any:
            index = list(outer)
            place, period = index[axis] - amounts[0], tirx.max(2 * size - 2, 1)
            index[axis] = {
                "constant": place,
                "edge": tirx.min(tirx.max(place, 0), size - 1),
                "reflect": tirx.min(place % period, period - place % period),
                "wrap": place % tirx.max(size, 1),
            }[mode]
            inside = tirx.all(place >= 0, place < size)
            if mode == "constant":
                return tirx.if_then_else(inside, source(*index), filler())
            # The test saves a division, and keeps TVM's analysis of reshapes from failing on it.
            index[axis] = tirx.if_then_else(inside, place, index[axis])
            return source(*index)

        return define(shape, element, "pad", order)

    return context.emit.kernel("pad", definition, data, fill, list(amounts), order=order)


def _center_crop_pad(context: Context, node: Node) -> Value:
    """By ONNX's definition, a symbolic size would become an expression of thousands of terms."""
    data, sizes = node[0], sizes_from(context, "CenterCropPad", node[1])
    rank = len(data.shape)
    axes = [normalised_axis(axis, rank) for axis in node.attributes.get("axes", range(rank))]
    if len(sizes) != len(axes) or len(set(axes)) != len(axes):
        raise Unsupported(f"it has {len(sizes)} sizes for the axes {axes}")

    def resized(sizes: Sequence[dims.Dim], shape: Sequence[dims.Dim]) -> list[dims.Dim]:
        wanted = dict(zip(axes, sizes, strict=True))
        return [wanted.get(axis, size) for axis, size in enumerate(shape)]

    zero = reshaped(context, scalar(0, data.dtype), [])
    if any(dims.is_value(size, 0) for size in data.shape):
        return context.apply("Expand", zero, from_dims(resized(sizes, data.shape)))

    def definition(source: View, filler: View, sizes: Any) -> Any:
        shape = resized(sizes, source.shape)

        def element(*outer: Any) -> Any:
            index, inside = list(outer), []
            for axis in axes:
                size = dims.as_expr(source.shape[axis])
                # What is left over, or missing, goes to the end.
                index[axis] += tirx.truncdiv(size - shape[axis], 2)
                inside += [index[axis] >= 0, index[axis] < size]
            return tirx.if_then_else(tirx.all(*inside), source(*index), filler())

        return define(shape, element, "center", order)

    order = order_of(data)
    return context.emit.kernel("center", definition, data, zero, sizes, order=order)


CONVERTERS: dict[str, Converter] = {"CenterCropPad": _center_crop_pad, "Pad": _pad}
