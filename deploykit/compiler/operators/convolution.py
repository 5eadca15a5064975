"""Convolution of any rank: dense, grouped, depthwise and transposed."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import tirx

from deploykit.compiler import dims
from deploykit.compiler.emitter import View, define
from deploykit.compiler.operators import panels, windows
from deploykit.compiler.operators.context import Context, Converter, Node, per_channel, reshaped
from deploykit.compiler.operators.winograd import suits_winograd, winograd_convolution
from deploykit.compiler.schedules.generic import WINDOW
from deploykit.compiler.values import Constant, Value, channels_last


def _convolution(context: Context, node: Node) -> Value:
    window = windows.sliding_window(node, node[1].shape[2:])
    return _convolve(context, node, by_column(context, node[1]), window)


def by_column(context: Context, filters: Value) -> Value:
    return context.apply("Transpose", filters, perm=[*range(2, len(filters.shape)), 1, 0])


def _transposed_convolution(context: Context, node: Node) -> Value:
    """An ordinary convolution with mirrored filters, over the input spread out with zeros."""
    filters, groups = node[1], node.attributes.get("group", 1)
    channels, per_group, *kernel = filters.shape
    for axis, size in enumerate(kernel):
        filters = context.apply("Gather", filters, Constant(np.arange(size)[::-1]), axis=axis + 2)
    filters = reshaped(context, filters, [groups, channels // groups, per_group, *kernel])
    filters = context.apply("Transpose", filters, perm=[*range(3, len(kernel) + 3), 1, 0, 2])
    filters = reshaped(context, filters, [*kernel, channels // groups, groups * per_group])
    return _convolve(context, node, filters, _transposed_window(node, kernel))


def _transposed_window(node: Node, kernel: Sequence[int]) -> list[windows.WindowAxis]:
    rank, mode = len(kernel), node.attributes.get("auto_pad", "NOTSET")
    strides, dilations = (windows.per_axis(node, n, rank, 1) for n in ("strides", "dilations"))
    extras, pads = (
        windows.per_axis(node, "output_padding", rank, 0),
        windows.per_axis(node, "pads", 2 * rank, 0),
    )
    wanted = node.attributes.get("output_shape", [])[-rank:]
    axes = []
    for i, size in enumerate(node[0].shape[2:]):
        reach = (kernel[i] - 1) * dilations[i] + 1
        full = (size - 1) * strides[i] + reach + extras[i]
        cut, outputs = pads[i], dims.plain(full - pads[i] - pads[i + rank])
        if wanted or mode in ("SAME_UPPER", "SAME_LOWER"):
            outputs = wanted[i] if wanted else dims.plain(size * strides[i])
            total = dims.larger(0, dims.plain(full - outputs))
            cut = total // 2 if mode == "SAME_UPPER" else total - total // 2
        before = dims.plain(reach - 1 - cut)
        axes.append(
            windows.WindowAxis(kernel[i], 1, dilations[i], size, before, 0, outputs, strides[i])
        )
    return axes


def _convolve(
    context: Context, node: Node, filters: Value, window: Sequence[windows.WindowAxis]
) -> Value:
    """`filters` is [window..., input channels of a group, output channels]."""
    data, groups, bias = node[0], node.attributes.get("group", 1), node.optional(2)
    depth, columns = filters.shape[-2:]
    if not dims.is_static(depth, columns) or columns % groups or data.dtype != filters.dtype:
        raise ValueError("its filters do not suit its input or its number of groups")
    data = context.emit.assume_shape(data, (data.shape[0], depth * groups, *data.shape[2:]))
    if 1 < groups == columns and depth == 1 and windows.is_small(window):
        result = _depthwise(context, data, filters, window)
    elif groups == 1 and suits_winograd(context, data, filters, window):
        result = winograd_convolution(context, data, filters, window)
    else:
        result = direct(context, data, filters, window, groups, panels.Product(data.dtype))
    if bias is None:
        return result
    return context.apply("Add", result, per_channel(context, bias, len(data.shape)))


def _depthwise(
    context: Context, data: Value, filters: Value, window: Sequence[windows.WindowAxis]
) -> Value:
    def definition(source: View, weights: View, rows: Sequence[dims.Dim]) -> Any:
        wide = panels.accumulator_type(source.dtype)

        def element(*index: Any) -> Any:
            products = [
                value.astype(wide) * weights(*steps, 0, index[-1]).astype(wide)
                for steps, value in windows.taps(source, window, index, 0)
            ]
            # A sum for each row of the window, so that the additions overlap.
            length = window[-1].kernel
            lines = (
                functools.reduce(tirx.Add, products[i : i + length])
                for i in range(0, len(products), length)
            )
            return functools.reduce(tirx.Add, lines).astype(source.dtype)

        return define([*rows, source.shape[1]], element, "depthwise_conv", **{WINDOW: 1})

    return context.emit.kernel(
        "depthwise_conv",
        definition,
        windows.with_channels_last(context, data),
        filters,
        [data.shape[0], *(axis.outputs for axis in window)],
        order=channels_last(len(data.shape)),
        **panels.FUSES_WHAT_FOLLOWS,
    )


def direct(
    context: Context,
    data: Value,
    filters: Value,
    window: Sequence[windows.WindowAxis],
    groups: int,
    product: panels.Product,
) -> Value:
    *kernel, depth, columns = filters.shape
    # With one channel to a group, the lanes run across groups instead of within one.
    depthwise = depth == 1 and groups > 1
    multiplier, groups = (columns // groups, 1) if depthwise else (1, groups)
    rows = [data.shape[0], *(axis.outputs for axis in window)]
    width = panels.panel_width(context, product.dtype, rows, columns // groups)
    panels_per_group = dims.ceil_div(columns // groups, width)

    def definition(source: View, weights: View, rows: Sequence[dims.Dim]) -> Any:
        def term(
            row: Sequence[Any], group: Any, panel: Any, lane: Any, steps: Sequence[Any]
        ) -> Any:
            channel = group * depth + steps[-1]
            if depthwise:
                channel = panels.column_of(panel, lane, width, columns) // multiplier
            value = source(row[0], channel, *windows.positions(window, row[1:], steps))
            weight = weights(group * panels_per_group + panel, *steps, lane)
            return product(value, weight)

        return panels.panel_reduction(
            "conv",
            rows=rows,
            columns=columns,
            groups=groups,
            width=width,
            extents=[*kernel, depth],
            term=term,
            finish=lambda total, _: total.astype(product.dtype),
            **product.notes,
        )

    return context.emit.kernel(
        "depthwise_conv" if depthwise else "conv",
        definition,
        windows.padded(context, data, window, 0),
        panels.packed(context, filters, width, groups),
        rows,
        order=channels_last(len(data.shape)),
        **panels.FUSES_WHAT_FOLLOWS,
    )


CONVERTERS: dict[str, Converter] = {"Conv": _convolution, "ConvTranspose": _transposed_convolution}
