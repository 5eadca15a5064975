"""Convolution of any rank: dense, grouped and depthwise."""

import functools
from collections.abc import Sequence
from typing import Any

from tvm import tirx

from deploykit.compiler.building.context import (
    Context,
    Converter,
    NeedsFixedShape,
    Node,
    cast,
    per_channel,
)
from deploykit.compiler.building.emitter import Fusion, View
from deploykit.compiler.building.tensor import Tensor
from deploykit.compiler.building.values import Value, channels_last, from_dims
from deploykit.compiler.kernels import geometry
from deploykit.compiler.kernels.depthwise import depthwise_family, depthwise_in_patches
from deploykit.compiler.kernels.gemm import definition as gemm
from deploykit.compiler.kernels.window import define_window
from deploykit.compiler.kernels.winograd.definition import winograd_convolution, winograd_method
from deploykit.compiler.tir import dims
from deploykit.errors import Unsupported


def _convolution(context: Context, node: Node) -> Value:
    result = with_bias(context, convolve_as(context, node, node[0], node[1]), node.optional(2))
    return cast(context, result, node[0].dtype)


def convolve_as(context: Context, node: Node, data: Value, filters: Value) -> Value:
    """`node` gives the window and the groups, and `filters` is in ONNX's order."""
    window = geometry.sliding_window(node, filters.shape[2:])
    groups = node.attributes.get("group", 1)
    return convolve(context, data, by_column(context, filters), window, groups)


def with_bias(context: Context, result: Value, bias: Value | None) -> Value:
    if bias is None:
        return result
    wide = cast(context, context.emit.assume_shape(bias, result.shape[1:2]), result.dtype)
    return context.apply("Add", result, per_channel(context, wide, len(result.shape)))


def by_column(context: Context, filters: Value) -> Value:
    return context.apply("Transpose", filters, perm=[*range(2, len(filters.shape)), 1, 0])


def check_groups(filters: Value, groups: int) -> None:
    if not dims.is_static(*filters.shape[-2:]):
        raise NeedsFixedShape("its numbers of channels are symbolic")
    if groups < 1 or filters.shape[-1] % groups:
        raise Unsupported("its filters do not suit its input or its number of groups")


def convolve(
    context: Context,
    data: Value,
    filters: Value,
    window: Sequence[geometry.WindowAxis],
    groups: int,
) -> Value:
    """`filters` is [window..., input channels of a group, output channels].

    Of 16-bit floats, the result is left in the type of its sums.
    """
    depth, columns = filters.shape[-2:]
    check_groups(filters, groups)
    if data.dtype != filters.dtype:
        raise Unsupported("its filters do not suit its input")
    data = context.emit.assume_shape(data, (data.shape[0], depth * groups, *data.shape[2:]))
    is_depthwise = groups > 1 and depth == 1 and geometry.is_small(window)
    if is_depthwise and columns > groups and context.backend.routine_lanes(data.dtype) > 1:
        # Otherwise each vector of outputs would gather its inputs lane by lane.
        data, groups = _with_channels_repeated(context, data, columns // groups), columns
    if is_depthwise and columns == groups:
        if family := depthwise_family(context, data, window):
            return depthwise_in_patches(context, family, data, filters, window)
        return _depthwise(context, data, filters, window)
    if groups == 1 and (method := winograd_method(context, data, filters, window)):
        return winograd_convolution(context, method, data, filters, window)
    return direct(context, data, filters, window, groups, gemm.product_of(context, data.dtype))


def _with_channels_repeated(context: Context, data: Value, times: int) -> Value:
    rank = len(data.shape)
    pixels = Tensor(context, data).transpose(*channels_last(rank))
    *outer, channels = pixels.shape
    copies = pixels.reshape(*outer, channels, 1).apply("Expand", from_dims([times]))
    # Fused with a Reshape, the copy would divide each index.
    repeated = copies.like(context.emit.view(copies.value, [*outer, channels * times]))
    return repeated.transpose(0, rank - 1, *range(1, rank - 1)).value


def _depthwise(
    context: Context, data: Value, filters: Value, window: Sequence[geometry.WindowAxis]
) -> Value:
    def definition(source: View, weights: View, rows: Sequence[dims.Dim]) -> Any:
        wide = gemm.accumulator_type(source.dtype)

        def element(*index: Any) -> Any:
            products = [
                value.astype(wide) * weights(*steps, 0, index[-1]).astype(wide)
                for steps, value in geometry.taps(source, window, index, 0)
            ]
            # A sum for each row of the window, so that the additions overlap.
            length = window[-1].kernel
            lines = (
                functools.reduce(tirx.Add, products[i : i + length])
                for i in range(0, len(products), length)
            )
            return functools.reduce(tirx.Add, lines)

        return define_window(context, [*rows, source.shape[1]], element, "depthwise_conv")

    return context.emit.kernel(
        "depthwise_conv",
        definition,
        geometry.with_channels_last(context, data),
        filters,
        [data.shape[0], *(axis.outputs for axis in window)],
        order=channels_last(len(data.shape)),
        fusion=Fusion.TAKES_EPILOGUE,
    )


def direct(
    context: Context,
    data: Value,
    filters: Value,
    window: Sequence[geometry.WindowAxis],
    groups: int,
    product: gemm.Product,
) -> Value:
    *kernel, depth, columns = filters.shape
    # With one channel to a group, the lanes run across groups instead of within one.
    depthwise = depth == 1 and groups > 1
    multiplier = columns // groups
    if depthwise:
        groups = 1
    rows = [data.shape[0], *(axis.outputs for axis in window)]
    nr = gemm.panel_width(context, product.dtype, rows, columns // groups)
    panels_per_group = dims.ceil_div(columns // groups, nr or columns)

    def definition(source: View, weights: View, rows: Sequence[dims.Dim]) -> Any:
        def term(
            row: Sequence[Any], group: Any, panel: Any, lane: Any, steps: Sequence[Any]
        ) -> Any:
            channel = group * depth + steps[-1]
            if depthwise:
                channel = gemm.column_of(panel, lane, nr, columns) // multiplier
            value = source(row[0], channel, *geometry.positions(window, row[1:], steps))
            weight = weights(group * panels_per_group + panel, *steps, lane)
            return product(value, weight)

        return gemm.panel_reduction(
            context,
            "conv",
            rows=rows,
            columns=columns,
            groups=groups,
            nr=nr,
            extents=[*kernel, depth],
            term=term,
            product=product,
        )

    return context.emit.kernel(
        "depthwise_conv" if depthwise else "conv",
        definition,
        geometry.padded(context, data, window, 0),
        gemm.packed(context, filters, nr, groups),
        rows,
        order=channels_last(len(data.shape)),
        fusion=Fusion.TAKES_EPILOGUE,
    )


CONVERTERS: dict[str, Converter] = {"Conv": _convolution}
