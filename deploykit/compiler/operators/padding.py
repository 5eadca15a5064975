"""Pad, an axis at a time."""

from typing import Any

from tvm import tirx

from deploykit.compiler import dims
from deploykit.compiler.emitter import View, define
from deploykit.compiler.operators import movement
from deploykit.compiler.operators.context import (
    Context,
    Converter,
    Node,
    normalised_axis,
    reshaped,
)
from deploykit.compiler.values import Value, from_dims, order_of, scalar


def _pad(context: Context, node: Node) -> Value | list[Value]:
    data, mode, pads = (
        node[0],
        node.attributes.get("mode", "constant"),
        node.integers(1, "pads") or [],
    )
    axes = [normalised_axis(a, len(data.shape)) for a in node.integers(3) or range(len(data.shape))]
    fill = node.optional(2) or scalar(node.attributes.get("value", 0), data.dtype)
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        added, start, cut = (
            (dims.larger(0, before), dims.larger(0, after)),
            *(dims.larger(0, dims.plain(-amount)) for amount in (before, after)),
        )
        # A constant is added first, because more may be cut than the data holds.
        for extends in (True, False) if mode == "constant" else (False, True):
            if extends and not all(dims.is_value(amount, 0) for amount in added):
                data = _extended(context, data, axis, added, mode, reshaped(context, fill, []))
            elif not extends and not (dims.is_value(start, 0) and dims.is_value(cut, 0)):
                data = movement.cut(context, data, axis, start, data.shape[axis] - cut)
    return data


def _extended(
    context: Context,
    data: Value,
    axis: int,
    amounts: tuple[dims.Dim, dims.Dim],
    mode: str,
    fill: Value,
) -> Value:
    order = order_of(data)
    if dims.is_value(data.shape[axis], 0):
        # TVM would take this kernel for a reshape.
        shape = (*data.shape[:axis], dims.plain(sum(amounts)), *data.shape[axis + 1 :])
        return context.apply("Expand", fill, from_dims(shape))

    def definition(source: View, filler: View, amounts: Any) -> Any:
        size, shape = dims.as_expr(source.shape[axis]), list(source.shape)
        shape[axis] = size + amounts[0] + amounts[1]

        def element(*stored: Any) -> Any:
            index = [stored[order.index(a)] for a in range(len(order))]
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

        return define([shape[a] for a in order], element, "pad")

    return context.emit.kernel("pad", definition, data, fill, list(amounts), order=order)


CONVERTERS: dict[str, Converter] = {"Pad": _pad}
