"""Matmul and convolution of integers, whose sums stay int32.

The kernels of `kernels/quantized` take in the zero points that are stored in the model. With za and
zb those that only a run can tell, as after DynamicQuantizeLinear, the epilogue does the rest:
sum((a - za) * (b - zb)) = sum(a * b) - za * sum(b - zb) - zb * sum(a).
"""

from collections.abc import Sequence
from dataclasses import replace

from deploykit.compiler.building.context import Context, Node, cast, reshaped
from deploykit.compiler.building.tensor import Tensor
from deploykit.compiler.building.values import Constant, Value, scalar
from deploykit.compiler.kernels import geometry
from deploykit.compiler.kernels.gemm.definition import Product
from deploykit.compiler.kernels.quantized.definition import (
    BYTES,
    NO_SCALING,
    Operands,
    quantized_layer,
    suits_kernels,
)
from deploykit.compiler.operators import convolution
from deploykit.compiler.operators.matmul import matmul

Quantized = tuple[Value, Value | None]
"""Values and their zero point."""


def integer_matmul(context: Context, left: Quantized, right: Quantized) -> Value:
    """The zero points broadcast against their matrices, and do not vary along the sum."""
    if len(left[0].shape) == 1 and len(right[0].shape) > 1:
        row = integer_matmul(context, (reshaped(context, left[0], [1, -1]), left[1]), right)
        return reshaped(context, row, (*row.shape[:-2], row.shape[-1]))
    return _sums(context, left, right)


def integer_convolution(context: Context, node: Node, left: Quantized, right: Quantized) -> Value:
    """`node` gives the attributes. The filters' zero point may have an entry for each filter."""
    window = geometry.sliding_window(replace(node, inputs=[left[0]]), right[0].shape[2:])
    filters, groups = convolution.by_column(context, right[0]), node.attributes.get("group", 1)
    convolution.check_groups(filters, groups)
    data = left[0], left[1] and reshaped(context, left[1], [])
    zero_points = right[1] and reshaped(context, right[1], [-1])
    return _sums(context, data, (filters, zero_points), window, groups)


def sums_of_layer(context: Context, operands: Operands) -> Value:
    data = operands.data, scalar(operands.zero_point, operands.data.dtype)
    filters = operands.filters, operands.filter_zero_points
    return _sums(context, data, filters, operands.window, operands.groups)


def _sums(
    context: Context,
    left: Quantized,
    right: Quantized,
    window: Sequence[geometry.WindowAxis] = (),
    groups: int = 1,
) -> Value:
    (data, data_zero), (filters, filter_zero) = left, right
    operands = Operands(data, 0, filters, scalar(0, filters.dtype), window, groups)
    if not _is_zero(filter_zero):
        assert filter_zero
        with_zero_points = replace(operands, filter_zero_points=filter_zero)
        if window or suits_kernels(context, with_zero_points, NO_SCALING):
            operands, filter_zero = with_zero_points, None
    if not suits_kernels(context, operands, NO_SCALING):
        return _widened_sums(context, left, right, window, groups)
    if isinstance(data_zero, Constant) and data_zero.array.size == 1:
        operands, data_zero = replace(operands, zero_point=data_zero.array.item()), None
    elif data_zero and window:
        operands = _padded(context, operands, data_zero)
    total = Tensor(context, quantized_layer(context, operands, NO_SCALING))
    if not _is_zero(data_zero):
        wide = total.like(centred(context, *right))
        if window:
            sums = wide.reduce("Sum", range(len(window) + 1), keep=False)
            sums = sums.along(1, len(total.shape))
        else:
            sums = wide.reduce("Sum", [-2])
        total -= sums * total.like(data_zero).astype("int32")
    if not _is_zero(filter_zero):
        wide = total.like(centred(context, data, scalar(operands.zero_point, data.dtype)))
        total -= wide.reduce("Sum", [-1]) * total.like(filter_zero).astype("int32")
    return total.value


def _padded(context: Context, operands: Operands, zero_point: Value) -> Operands:
    """The same layer on a copy of its input that needs no padding."""
    fill = cast(context, zero_point, operands.data.dtype)
    data = geometry.padded(context, operands.data, operands.window, fill)
    window = [
        replace(axis, size=size, before=0, after=0)
        for axis, size in zip(operands.window, data.shape[2:], strict=True)
    ]
    return replace(operands, data=data, window=window)


def _widened_sums(
    context: Context,
    left: Quantized,
    right: Quantized,
    window: Sequence[geometry.WindowAxis],
    groups: int,
) -> Value:
    """The definition, for a GPU and for what those kernels do not take."""
    if groups > 1:
        data, filters = centred(context, *left), centred(context, *right)
        return convolution.convolve(context, data, filters, window, groups)

    def narrowly_centred(values: Value, zero: Value | None) -> Value:
        if _is_zero(zero):
            return values
        dtype = "int16" if values.dtype in BYTES else "int32"
        return cast(context, centred(context, values, zero), dtype)

    data, filters = narrowly_centred(*left), narrowly_centred(*right)
    if not window:
        return matmul(context, data, filters, Product("int32"))
    data = context.emit.assume_shape(data, (data.shape[0], filters.shape[-2], *data.shape[2:]))
    return convolution.direct(context, data, filters, window, 1, Product("int32"))


def centred(context: Context, values: Value, zero: Value | None) -> Value:
    wide = cast(context, values, "int32")
    if zero is None or _is_zero(zero):
        return wide
    return context.apply("Sub", wide, cast(context, zero, "int32"))


def _is_zero(value: Value | None) -> bool:
    return value is None or (isinstance(value, Constant) and not value.array.any())
