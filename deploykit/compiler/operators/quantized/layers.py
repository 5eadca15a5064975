"""A quantized matmul or convolution, from its integers and scales to the integers of its result.

The kernels of `kernels/quantized` requantize bytes themselves. Other sums are requantized by the
same formula, in their epilogue.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from deploykit.compiler.building.context import Context, Node
from deploykit.compiler.building.tensor import Tensor
from deploykit.compiler.building.values import Constant, Value, Weight, scalar
from deploykit.compiler.graph.integer_only.scales import TYPES
from deploykit.compiler.kernels import geometry
from deploykit.compiler.kernels.quantized.definition import (
    BYTES,
    Operands,
    Scaling,
    per_column,
    quantized_layer,
    suits_kernels,
)
from deploykit.compiler.operators import convolution
from deploykit.compiler.operators.fixed_point import requantized
from deploykit.compiler.operators.integer_products import sums_of_layer
from deploykit.compiler.operators.quantized.fused import NeedsFloats, Operand, Result
from deploykit.compiler.tir import dims
from deploykit.frontend import transform
from deploykit.frontend.quantized_weights import LARGEST_SUM

_LEAST_MULTIPLIER_BITS = 18


@dataclass(frozen=True)
class Filters:
    codes: Value
    """As `Operands` has them."""
    scales: Value
    zero_points: Value | None
    bias: Value | None = None
    """Real, or else int32 in units of the sum."""


def layer(
    data: Operand,
    filters: Filters,
    result: Result,
    window: Sequence[geometry.WindowAxis] = (),
    groups: int = 1,
) -> Value:
    """The scales, the zero points and the bias have one entry, or one for each column."""
    context, codes = data.codes.context, filters.codes
    zero_points = filters.zero_points or scalar(0, codes.dtype)
    if len(data.codes.shape) < 2 or len(codes.shape) < 2 or codes.dtype not in TYPES:
        raise NeedsFloats("its operands are not matrices of 8 or 16 bits")
    columns = codes.shape[-1]
    depth = dims.product(codes.shape[:-1]) if window else codes.shape[-2]
    if not dims.is_static(depth):
        raise NeedsFloats("the length of its sums is not known until it runs")
    if depth == 0 or dims.is_value(columns, 0):
        raise NeedsFloats("it is empty")
    for value in filter(None, (filters.scales, zero_points, filters.bias)):
        if not isinstance(value, Constant | Weight):
            raise NeedsFloats("its scales or its bias are not stored in the model")
        if not any(dims.same(dims.product(value.shape), size) for size in (1, columns)):
            raise NeedsFloats("its scales or its bias do not go by column")
    zero_points = Tensor(context, zero_points).reshape(-1).value
    operands = Operands(
        data.codes.value, data.quantization.zero_point, codes, zero_points, window, groups
    )
    byte_sum = depth * 255 * _largest_weight(codes, zero_points)
    largest_sum = byte_sum * (1 if data.quantization.bits == 8 else 257)
    scaling = _scaling(context, data, filters, result, largest_sum)
    if largest_sum <= LARGEST_SUM and suits_kernels(context, operands, scaling):
        return quantized_layer(context, operands, scaling)
    if codes.dtype not in BYTES or byte_sum >= 2**31:
        sums = _in_64_bits(data, operands)
    elif data.quantization.bits == 8:
        sums = Tensor(context, sums_of_layer(context, operands))
    else:
        sums = _by_bytes(data, operands)
    if largest_sum > LARGEST_SUM:
        sums = sums.astype("int64")
    return requantized_sums(sums, scaling, 1 if window else -1)


def _largest_weight(codes: Value, zero_points: Value) -> int:
    """Once its zero point is subtracted."""
    low, high = np.iinfo(codes.dtype).min, np.iinfo(codes.dtype).max
    if not isinstance(zero_points, Constant):
        return int(high - low)
    return max(high - int(zero_points.array.min()), int(zero_points.array.max()) - low)


def _scaling(
    context: Context, data: Operand, filters: Filters, result: Result, largest_sum: int
) -> Scaling:
    bits = min(31, 62 - (largest_sum + LARGEST_SUM).bit_length())
    if bits < _LEAST_MULTIPLIER_BITS:
        raise NeedsFloats("its sums are too long")
    bias = filters.bias or scalar(0, "int32")
    count = max(dims.product(value.shape) for value in (filters.scales, bias))
    whole, multiplier, shift, offset = context.emit.transform.own_step(
        transform.FIXED_POINT,
        [per_column(context, value, count) for value in (filters.scales, bias)],
        [((count,), dtype) for dtype in ("int32", "int32", "int32", "int64")],
        input_scale=data.scale,
        output_scale=result.scale,
        bits=bits,
    )
    return Scaling(whole, multiplier, shift, filters.bias and offset, result.requantization)


def requantized_sums(sums: Tensor, scaling: Scaling, column_axis: int) -> Value:
    rank = len(sums.shape)
    bias, multiplier, shift, *offset = (
        sums.like(value).along(column_axis % rank, rank) for value in scaling.values
    )
    total = sums + bias.astype(sums.dtype)
    operands = total.value, multiplier.value, shift.value
    return requantized(sums.context, *operands, scaling.requantization, *(o.value for o in offset))


def _in_64_bits(data: Operand, operands: Operands) -> Tensor:
    lhs = data.centred.astype("int64")
    codes, zero_points = (
        lhs.like(value).astype("int64") for value in (operands.filters, operands.filter_zero_points)
    )
    rhs = codes - zero_points
    if not operands.window:
        return lhs @ rhs
    window, groups = operands.window, operands.groups
    return lhs.like(convolution.convolve(lhs.context, lhs.value, rhs.value, window, groups))


def _by_bytes(data: Operand, operands: Operands) -> Tensor:
    """16-bit activations, as two products of bytes."""
    distance = -data.quantization.limits[0]
    unsigned = data.codes.astype("int32") + distance
    parts = unsigned / 256, unsigned.apply("BitwiseAnd", 255)
    zero_points = divmod(operands.zero_point + distance, 256)

    def sums(part: Tensor, zero_point: int) -> Tensor:
        narrow = replace(operands, data=part.astype("uint8").value, zero_point=zero_point)
        return part.like(sums_of_layer(part.context, narrow)).astype("int64")

    upper, lower = map(sums, parts, zero_points)
    return upper * 256 + lower


def window_and_groups(
    context: Context, node: Node, filters: Value
) -> tuple[Value, list[geometry.WindowAxis], int]:
    """For a convolution whose first input is its data. The filters are then by column."""
    window = geometry.sliding_window(node, filters.shape[2:])
    groups = node.attributes.get("group", 1)
    by_column = convolution.by_column(context, filters)
    convolution.check_groups(by_column, groups)
    return by_column, window, groups
