"""Matmul and convolution of 8-bit integers, which stay in integers.

Each side is shifted to the type that the micro-kernel takes. With za and zb their zero points:
sum((a - za) * (b - zb)) = sum(a * b) - za * sum(b - zb) - zb * sum(a).
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from deploykit.compiler.building.context import Context, Node, cast, per_channel, reshaped
from deploykit.compiler.building.tensor import Tensor
from deploykit.compiler.building.values import Constant, Value, from_dims, scalar
from deploykit.compiler.kernels import geometry
from deploykit.compiler.kernels.gemm.definition import Product
from deploykit.compiler.kernels.quantized.definition import Operands, plain_sums, suits_plain_sums
from deploykit.compiler.operators import convolution
from deploykit.compiler.operators.matmul import matmul
from deploykit.compiler.tir import dims

Quantized = tuple[Value, Value | None]
"""Values and their zero point."""


def integer_matmul(context: Context, left: Quantized, right: Quantized) -> Value:
    """The zero points broadcast against their matrices, and do not vary along the sum."""
    if (
        not {left[0].dtype, right[0].dtype} <= {"int8", "uint8"}
        or min(len(x[0].shape) for x in (left, right)) < 2
    ):
        return context.apply("MatMul", centred(context, *left), centred(context, *right))
    product = _product(context, left[0].shape[-1], right[0].shape[-2])
    b, b_zero = _shifted(context, *right, "int8")
    operands = Operands(left[0], 0, b, scalar(0, "int8"))
    if suits_plain_sums(context, operands):
        a, a_zero = _shifted(context, *left, left[0].dtype)
        total = plain_sums(context, operands)
    else:
        a, a_zero = _shifted(context, *left, _lhs_type(product))
        lhs = context.once(_interleaved, a, -1, product.kr)
        total = matmul(context, lhs, _interleaved(context, b, -2, product.kr), product)
    return _corrected(
        context,
        total,
        (a_zero, lambda: _sum(context, centred(context, b, b_zero), -2)),
        (b_zero, lambda: _sum(context, cast(context, a, "int32"), -1)),
    )


def integer_convolution(context: Context, node: Node, left: Quantized, right: Quantized) -> Value:
    """`node` gives the attributes. The filters' zero point may have an entry for each filter."""
    window = geometry.sliding_window(replace(node, inputs=[left[0]]), right[0].shape[2:])
    return _convolved(context, left, right, window, node.attributes.get("group", 1))


def integer_sums(context: Context, operands: Operands) -> Value:
    data = operands.data, scalar(operands.zero_point, operands.data.dtype)
    if not operands.window:
        return integer_matmul(context, data, (operands.filters, operands.filter_zero_points))
    rank = len(operands.filters.shape)
    filters = context.apply(
        "Transpose", operands.filters, perm=[rank - 1, rank - 2, *range(rank - 2)]
    )
    right = filters, operands.filter_zero_points
    return _convolved(context, data, right, operands.window, operands.groups)


def _convolved(
    context: Context,
    left: Quantized,
    right: Quantized,
    window: Sequence[geometry.WindowAxis],
    groups: int,
) -> Value:
    rank = len(left[0].shape)
    filters_zero = right[1] and reshaped(context, right[1], [-1] + [1] * (rank - 1))
    if not {left[0].dtype, right[0].dtype} <= {"int8", "uint8"} or groups != 1:
        data, filters = centred(context, *left), centred(context, right[0], filters_zero)
        by_column = convolution.by_column(context, filters)
        return convolution.convolve(context, data, by_column, window, groups)
    product = _product(context, left[0].shape[1], right[0].shape[1])
    given_zero = left[1] and reshaped(context, left[1], [])
    data, data_zero = _shifted(context, left[0], given_zero, _lhs_type(product))
    filters, filters_zero = _shifted(context, right[0], filters_zero, "int8")
    padded = geometry.padded(context, data, window, cast(context, data_zero, data.dtype))
    sizes = padded.shape[2:]
    window = [replace(a, size=n, before=0, spread=1) for a, n in zip(window, sizes, strict=True)]
    unpadded = [replace(axis, after=0) for axis in window]

    def convolved(weights: Value) -> Value:
        by_column = convolution.by_column(context, weights)
        operands = Operands(padded, 0, by_column, scalar(0, "int8"), unpadded)
        if suits_plain_sums(context, operands):
            return plain_sums(context, operands)
        lhs = context.once(_interleaved, padded, 1, product.kr)
        packed = convolution.by_column(context, _interleaved(context, weights, 1, product.kr))
        return convolution.direct(context, lhs, packed, window, 1, product)

    def filter_sums() -> Value:
        flat = reshaped(context, centred(context, filters, filters_zero), [filters.shape[0], -1])
        return per_channel(context, _sum(context, flat, -1), rank)

    ones = Constant(np.ones((1, *filters.shape[1:]), np.int8))
    by_channel = per_channel(context, filters_zero, rank)
    return _corrected(
        context, convolved(filters), (data_zero, filter_sums), (by_channel, lambda: convolved(ones))
    )


def centred(context: Context, values: Value, zero: Value | None) -> Value:
    wide = cast(context, values, "int32")
    return (
        wide
        if zero is None or _is_zero(zero)
        else context.apply("Sub", wide, cast(context, zero, "int32"))
    )


def _product(context: Context, *depths: dims.Dim) -> Product:
    """Packing for a micro-kernel takes a fixed depth."""
    return Product("int32", context.backend.microkernel if dims.is_static(*depths) else None)


def _lhs_type(product: Product) -> str:
    return (product.microkernel and product.microkernel.lhs) or "uint8"


def _shifted(
    context: Context, values: Value, zero: Value | None, dtype: str
) -> tuple[Value, Value]:
    """The same numbers in `dtype`, and their zero point as int32."""
    wide = cast(context, zero, "int32") if zero else scalar(0, "int32")
    if values.dtype == dtype:
        return values, wide
    shift = scalar(128 if dtype == "uint8" else -128, "int32")
    moved = context.apply("Add", cast(context, values, "int32"), shift)
    return cast(context, moved, dtype), context.apply("Add", wide, shift)


def _interleaved(context: Context, values: Value, axis: int, kr: int) -> Value:
    """Packs `kr` elements into each int32.

    Of n such, number k holds elements k, k + n, k + 2n..., so that packing takes whole vectors.
    """
    if kr == 1:
        return values
    apply, length, bits = context.apply, dims.ceil_div(values.shape[axis], kr), 32 // kr

    def cut(source: Value, start: int, end: int) -> Value:
        return Tensor(context, source).cut(axis, start, end).value

    wide = cast(context, cast(context, cast(context, values, "int32"), f"uint{bits}"), "uint32")
    if missing := length * kr - values.shape[axis]:
        zeros = apply("Mul", cut(wide, 0, 1), scalar(0, "uint32"))
        wide = apply("Concat", wide, *[zeros] * missing, axis=axis % len(values.shape))
    total = cut(wide, 0, length)
    for i in range(1, kr):
        part = cut(wide, i * length, (i + 1) * length)
        total = apply("Add", total, apply("Mul", part, scalar(2 ** (bits * i), "uint32")))
    return cast(context, total, "int32")


def _sum(context: Context, matrices: Value, axis: int) -> Value:
    size = matrices.shape[axis]
    ones = context.apply(
        "Expand", scalar(1, "int32"), from_dims([1, size] if axis == -2 else [size, 1])
    )
    return context.apply("MatMul", *((ones, matrices) if axis == -2 else (matrices, ones)))


def _corrected(context: Context, total: Value, *terms: tuple[Value, Callable[[], Value]]) -> Value:
    for zero, sums in terms:
        if not _is_zero(zero):
            total = context.apply("Sub", total, context.apply("Mul", sums(), zero))
    return total


def _is_zero(value: Value) -> bool:
    return isinstance(value, Constant) and not value.array.any()
