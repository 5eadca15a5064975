"""MaxPool and AveragePool of any rank."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import te, tirx

from deploykit.compiler.building.context import Context, Converter, Node
from deploykit.compiler.building.emitter import Fusion, View
from deploykit.compiler.building.tensor import Tensor
from deploykit.compiler.building.values import Value, channels_last
from deploykit.compiler.kernels import geometry
from deploykit.compiler.kernels.gemm import definition as gemm
from deploykit.compiler.kernels.window import define_window
from deploykit.compiler.operators.patches import flat_places, tap_positions
from deploykit.compiler.operators.reduction import lp_norm
from deploykit.compiler.tir import dims, scalars
from deploykit.data.tensors import is_float
from deploykit.errors import Unsupported

_LONGEST_RUNNING_SUM = 256


def _pool(context: Context, node: Node) -> list[Value]:
    kernel = node.attributes["kernel_shape"]
    is_float_mean = node.op_type == "AveragePool" and node[0].dtype == "float32"
    if is_float_mean and math.prod(kernel) > max(_LONGEST_RUNNING_SUM, *kernel):
        if all(map(_covers_its_axis, geometry.sliding_window(node, kernel))):
            return [context.apply("GlobalAveragePool", node[0])]
        return [_averaged_axis_by_axis(context, node)]
    result = _pooled(context, node, node[0], node.op_type == "AveragePool")
    if not any(node.proto.output[1:]):
        return [result]
    return [result, _places_of(context, node, Tensor(context, result))]


def _covers_its_axis(axis: geometry.WindowAxis) -> bool:
    wanted = (axis.size, axis.kernel), (axis.dilation, 1), (axis.before, 0), (axis.outputs, 1)
    return all(dims.is_value(*pair) for pair in wanted)


def _averaged_axis_by_axis(context: Context, node: Node) -> Value:
    """The same mean, from short sums. One running total of a whole image would drift."""
    result, rank = node[0], len(node.attributes["kernel_shape"])
    # The pass over the whole input then reads it in order.
    for axis in reversed(range(rank)):
        attributes = dict(node.attributes)
        for name, neutral in (("kernel_shape", 1), ("strides", 1), ("dilations", 1), ("pads", 0)):
            if name in attributes:
                entries = enumerate(attributes[name])
                attributes[name] = [n if i % rank == axis else neutral for i, n in entries]
        result = context.apply("AveragePool", result, **attributes)
    return result


def _places_of(context: Context, node: Node, largest: Tensor) -> Value:
    """Where in the whole input each window first has its largest value."""
    window = geometry.sliding_window(node, node.attributes["kernel_shape"])
    batch, channels, *sizes = node[0].shape
    area, positions = dims.product(sizes), tap_positions(context, window)
    places, inside = flat_places(positions, sizes)
    values = Tensor(context, node[0]).reshape(batch, channels, area).take(places, 2)
    is_largest = values.equals(largest.reshape(batch, channels, 1, places.shape[1]))
    if is_float(values.dtype):
        is_largest |= values.apply("IsNaN")
    taps = (is_largest & inside).astype("int32").apply("ArgMax", axis=2, keepdims=0)
    if node.attributes.get("storage_order"):
        places, _ = flat_places(positions[::-1], sizes[::-1])
    count = places.shape[1]
    chosen = places.reshape(dims.product(places.shape)).take(
        taps * count + Tensor.range(context, count)
    )
    starts = (Tensor.range(context, dims.product([batch, channels])) * area).reshape(
        batch, channels, 1
    )
    indices: Tensor = chosen + starts
    return indices.reshape(*largest.shape).value


def _lp_pool(context: Context, node: Node) -> Value:
    def add_up(powers: Tensor) -> Tensor:
        return powers.like(_pooled(context, node, powers.value, True, divides=False))

    return lp_norm(node, Tensor(context, node[0]), add_up).value


def window_sums(context: Context, node: Node, data: Value) -> Value:
    """Of narrow integers, as int32. The padding counts as 0."""
    return _pooled(context, node, data, True, divides=False)


def _pooled(context: Context, node: Node, data: Value, adds: bool, divides: bool = True) -> Value:
    """The mean or the sum of each window or, unless it `adds`, the largest value."""
    window = geometry.sliding_window(node, node.attributes["kernel_shape"])
    overhangs = any(
        a.dilation > 1 and not dims.provably(a.padded_size <= a.before + a.size + a.after)
        for a in window
    )
    if overhangs and node.attributes.get("count_include_pad") and node.attributes.get("ceil_mode"):
        raise Unsupported(
            "ONNX and ONNX Runtime disagree on how many values a dilated window counts past the "
            "padding",
            "Set count_include_pad or ceil_mode to 0.",
        )
    rows = [data.shape[0], *(axis.outputs for axis in window)]
    nr = gemm.panel_width(context, gemm.accumulator_type(data.dtype), rows, data.shape[1])
    small, fill = geometry.is_small(window), 0 if adds else _lowest(data.dtype)
    # The part of each padded axis that an average counts.
    spans = [
        [0, axis.before + axis.size + axis.after]
        if node.attributes.get("count_include_pad")
        else [axis.before, axis.before + axis.size]
        for axis in window
    ]

    def definition(source: View, rows: Sequence[dims.Dim], spans: Sequence[Any]) -> Any:
        wide = gemm.accumulator_type(source.dtype)
        is_integer_sum = adds and not is_float(wide)
        wide = "int32" if is_integer_sum else wide

        def term(row: Sequence[Any], _: Any, panel: Any, lane: Any, steps: Sequence[Any]) -> Any:
            channel = gemm.column_of(panel, lane, nr, source.shape[1])
            value = source(row[0], channel, *geometry.positions(window, row[1:], steps)).astype(
                wide
            )
            return value if adds else scalars.sort_key(value, nan_is_largest=True)

        def finish(total: Any, row: Sequence[Any]) -> Any:
            if not adds:
                return scalars.from_sort_key(total, wide).astype(source.dtype)
            if is_integer_sum:
                return total
            for axis, output, span in zip(window, row[1:], spans, strict=True) if divides else ():
                total /= _count_inside(axis, output, *span).astype(wide)
            return scalars.cast(total, source.dtype)

        def element(*index: Any) -> Any:
            values = [value.astype(wide) for _, value in geometry.taps(source, window, index, fill)]
            if adds:
                return finish(functools.reduce(tirx.Add, values), index[:-1])
            return _largest_of(context, values).astype(source.dtype)

        if small:
            return define_window(context, [*rows, source.shape[1]], element, "pool")
        return gemm.panel_reduction(
            context,
            "pool",
            rows=rows,
            columns=source.shape[1],
            nr=nr,
            extents=[axis.kernel for axis in window],
            term=term,
            reducer=te.sum if adds else te.max,
            finish=finish,
        )

    return context.emit.kernel(
        "average_pool" if adds else "max_pool",
        definition,
        geometry.with_channels_last(context, data)
        if small
        else geometry.padded(context, data, window, fill),
        rows,
        spans if adds else [],
        order=channels_last(len(data.shape)),
        fusion=Fusion.TAKES_EPILOGUE,
    )


def _lowest(dtype: str) -> float:
    return -np.inf if is_float(dtype) else int(np.iinfo(dtype).min)


def _largest_of(context: Context, values: Sequence[Any]) -> Any:
    """NaN if any is. One test of them all costs less than one at each comparison."""
    if context.backend.maximum_keeps_nan and scalars.dtype_of(values[0]) == "float32":
        maximum = functools.partial(tirx.call_llvm_pure_intrin, "float32", "llvm.maximum")
        return functools.reduce(maximum, values)
    largest = functools.reduce(tirx.Max, values)
    if not is_float(scalars.dtype_of(largest)):
        return largest
    has_nan = tirx.any(*map(scalars.is_nan, values))
    return tirx.Select(has_nan, scalars.number(np.nan, largest), largest)


def _count_inside(axis: geometry.WindowAxis, output: Any, low: dims.Dim, high: dims.Dim) -> Any:
    start = axis.position(output, 0)
    first = tirx.max((low - start + axis.dilation - 1) // axis.dilation, 0)
    last = tirx.min((high - 1 - start) // axis.dilation, axis.kernel - 1)
    return last - first + 1


CONVERTERS: dict[str, Converter] = {"AveragePool": _pool, "MaxPool": _pool}
FLOAT32_CONVERTERS: dict[str, Converter] = {"LpPool": _lp_pool}
