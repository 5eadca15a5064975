"""Quantized graphs in their three forms: QDQ, QOperator and dynamic."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from tvm import relax

from deploykit.compiler.building.broadcasting import mapped
from deploykit.compiler.building.context import (
    Context,
    Converter,
    Node,
    cast,
    normalised_axis,
    per_channel,
    reshaped,
)
from deploykit.compiler.building.tensor import Tensor
from deploykit.compiler.building.values import Computed, Value, order_of, scalar
from deploykit.compiler.graph.dequantized_products import LHS, RHS
from deploykit.compiler.operators import convolution, matmul
from deploykit.compiler.operators.integer_products import (
    centred,
    integer_convolution,
    integer_matmul,
)
from deploykit.compiler.operators.reduction import reduction_kernel
from deploykit.compiler.tir import dims, scalars
from deploykit.errors import Unsupported
from deploykit.frontend.graphs import dtype_name

Scaled = tuple[Value, Value, Value | None]
"""Integers, their scale and their zero point."""

_TYPES = ("int8", "uint8", "int16", "uint16")
_LONGEST_INTEGER_SUM = (2**31 - 1) // (255 * 255)


def _is_single(value: Value | None) -> bool:
    return value is None or dims.is_value(dims.product(value.shape), 1)


def _spread(context: Context, node: Node, value: Value | None) -> Value | None:
    """A scale or zero point, shaped to broadcast against the data."""
    if value is None or _is_single(value):
        return value and reshaped(context, value, [])
    shape = node[0].shape
    axis = node.axis(1, len(shape))
    if block := node.attributes.get("block_size"):
        blocks = Tensor.range(context, shape[axis]) / block
        if isinstance(node[0], Computed):
            # Spread at build time, the scales would outweigh packed weights eight times.
            value = context.emit.arranged(value, order_of(value))
        return context.apply("Gather", value, blocks.value, axis=axis)
    return reshaped(context, value, [-1] + [1] * (len(shape) - axis - 1))


def quantized(context: Context, steps: Value, zero: Value | None, dtype: str) -> Value:
    """`steps` has been divided by the scale."""
    if dtype not in _TYPES:
        raise Unsupported(f"quantizing to {dtype} is not supported")
    steps, zero = cast(context, steps, "float32"), zero or scalar(0, dtype)
    if isinstance(steps, Computed):
        return mapped(context, "quantize", partial(scalars.quantize, dtype=dtype), steps, zero)
    # The weight transform has only ONNX's operators.
    rounded = Tensor(context, steps).apply("Round") + cast(context, zero, "float32")
    # Unlike Max, this makes a number of NaN.
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    clamped = rounded.like(low).replaced(rounded > low, rounded).apply("Min", high)
    return clamped.astype("int32").astype(dtype).value


def steps_and_zero(context: Context, node: Node) -> tuple[Tensor, Value | None]:
    """A QuantizeLinear's data over its scale, and its zero point, shaped to be added to that."""
    scale, zero = _spread(context, node, node[1]), _spread(context, node, node.optional(2))
    assert scale is not None
    # The division is in the scale's type, unless it is given one.
    precision = node.attributes.get("precision")
    data, divisor = (
        Tensor(context, value).astype(dtype_name(precision) if precision else scale.dtype)
        for value in (node[0], scale)
    )
    return data / divisor, zero


def _quantize(context: Context, node: Node) -> Value:
    steps, zero = steps_and_zero(context, node)
    dtype = zero.dtype if zero else dtype_name(node.attributes.get("output_dtype") or 2)
    return quantized(context, steps.value, zero, dtype)


def _dequantize(context: Context, node: Node) -> Value:
    scale, zero = _spread(context, node, node[1]), _spread(context, node, node.optional(2))
    assert scale is not None
    wanted = node.attributes.get("output_dtype")
    if "float" in node[0].dtype:
        steps = cast(context, node[0], "float32")
    else:
        steps = cast(context, centred(context, node[0], zero), "float32")
    real = context.apply("Mul", steps, cast(context, scale, "float32"))
    return cast(context, real, dtype_name(wanted) if wanted else scale.dtype)


def _dynamically_quantized(context: Context, value: Value) -> list[Value]:
    """The bytes, their scale and their zero point."""
    data = Tensor(context, value)
    axes = range(len(data.shape))

    def extreme(kind: str) -> Tensor:
        if not isinstance(data.value, Computed):
            return data.reduce(kind, axes, keep=False).apply(kind, 0)
        operation = relax.op.max if kind == "Max" else relax.op.min
        # Row by row first, which the threads share.
        rows = reduction_kernel(operation, data, axes[-1:], True)
        return reduction_kernel(operation, rows, axes, False).apply(kind, 0)

    low = extreme("Min")
    span = extreme("Max") - low
    scale = span.like(255).replaced(span > 0, span) / 255
    point = quantized(context, (-low / scale).value, None, "uint8")
    return [quantized(context, (data / scale).value, point, "uint8"), scale.value, point]


def _by_row(context: Context, value: Value | None) -> Value | None:
    """A vector of scales or zero points runs along the left matrix's rows."""
    if value is None or _is_single(value):
        return value and reshaped(context, value, [])
    return reshaped(context, value, [-1, 1]) if len(value.shape) == 1 else value


def _matmul_integer(context: Context, node: Node) -> Value:
    return integer_matmul(
        context, (node[0], _by_row(context, node.optional(2))), (node[1], node.optional(3))
    )


def _rescaled(
    context: Context, total: Value, *scales: Value | None, by: Value | None = None
) -> Value:
    left, right = (cast(context, scale, "float32") for scale in scales if scale)
    factor = context.apply("Mul", left, right)
    factor = context.apply("Div", factor, cast(context, by, "float32")) if by else factor
    return context.apply("Mul", cast(context, total, "float32"), factor)


def scaled_integer_matmul(
    context: Context, left: Scaled, right: Scaled, bias: Value | None
) -> Value:
    """The result is real. The right side may have a scale and a zero point for each column."""
    total = integer_matmul(context, (left[0], _by_row(context, left[2])), (right[0], right[2]))
    result = Tensor(context, _rescaled(context, total, left[1], right[1]))
    if bias:
        result += cast(context, bias, "float32")
    return result.astype(right[1].dtype).value


def dynamic_matmul(context: Context, data: Value, weights: Scaled, bias: Value | None) -> Value:
    codes, scale, zero = _dynamically_quantized(context, data)
    return scaled_integer_matmul(context, (codes, scale, zero), weights, bias)


def _dynamic_quantize_matmul(context: Context, node: Node) -> Value:
    return dynamic_matmul(context, node[0], (node[1], node[2], node.optional(3)), node.optional(4))


def _matmul_integer_to_float(context: Context, node: Node) -> Value:
    left, right = ((node[i], node[i + 2], node.optional(i + 4)) for i in (0, 1))
    return scaled_integer_matmul(context, left, right, node.optional(6))


def qlinear_matmul(context: Context, node: Node) -> Value:
    total = integer_matmul(context, (node[0], _by_row(context, node[2])), (node[3], node[5]))
    steps = _rescaled(
        context, total, _by_row(context, node[1]), node[4], by=_by_row(context, node[6])
    )
    return quantized(context, steps, _by_row(context, node[7]), node[7].dtype)


def qlinear_convolution(context: Context, node: Node) -> Value:
    total = integer_convolution(context, node, (node[0], node[2]), (node[3], node[5]))
    total, rank = convolution.with_bias(context, total, node.optional(8)), len(total.shape)
    steps = _rescaled(context, total, node[1], per_channel(context, node[4], rank), by=node[6])
    return quantized(context, steps, node[7], node[7].dtype)


def _stays_in_integers(node: Node, column_axis: int) -> bool:
    """Whether a product of dequantized values can be done on their integers."""
    lhs, rhs, rhs_scale = node[LHS], node[RHS], node[RHS + 1]
    if node[0].dtype != "float32" or not {lhs.dtype, rhs.dtype} <= {"int8", "uint8"}:
        return False
    rank = len(rhs.shape)
    is_by_column = (
        len(rhs_scale.shape) == 1
        and rank > 1
        and normalised_axis(node.attributes["rhs_axis"], rank) == normalised_axis(column_axis, rank)
    )
    if not _is_single(node[LHS + 1]) or not (_is_single(rhs_scale) or is_by_column):
        return False
    # The graph adds floats, so a sum that could overflow int32 must stay in floats.
    depth = dims.product(rhs.shape[1:]) if column_axis == 0 else rhs.shape[max(rank - 2, 0)]
    return dims.is_static(depth) and bool(depth <= _LONGEST_INTEGER_SUM)


def _dequantized_convolution(context: Context, node: Node) -> Value | Sequence[Value]:
    if not _stays_in_integers(node, 0):
        return convolution.CONVERTERS["Conv"](context, node)
    data, filters = ((node[start], node.optional(start + 2)) for start in (LHS, RHS))
    total = integer_convolution(context, node, data, filters)
    filter_scales = per_channel(context, node[RHS + 1], len(total.shape))
    result = _rescaled(context, total, node[LHS + 1], filter_scales)
    return convolution.with_bias(context, result, node.optional(2))


def _dequantized_matmul(context: Context, node: Node) -> Value | Sequence[Value]:
    column_axis = 0 if node.attributes.get("transB") else -1
    if node.attributes.get("transA") or not _stays_in_integers(node, column_axis):
        return matmul.CONVERTERS[node.op_type.removeprefix("Dequantized")](context, node)
    rhs = matmul.gemm_operand(context, node, node[RHS], "transB"), node.optional(RHS + 2)
    lhs = node[LHS], _by_row(context, node.optional(LHS + 2))
    total = integer_matmul(context, lhs, rhs)
    product = _rescaled(context, total, _by_row(context, node[LHS + 1]), node[RHS + 1])
    return matmul.with_gemm_terms(context, node, product)


def qgemm(context: Context, node: Node) -> Value:
    left = matmul.gemm_operand(context, node, node[0], "transA"), node[2]
    right = matmul.gemm_operand(context, node, node[3], "transB"), node[5]
    total = integer_matmul(context, left, right)
    total = context.apply("Add", total, node[6]) if node.optional(6) else total
    scale = context.apply("Mul", node[1], scalar(node.attributes.get("alpha", 1), "float32"))
    result = _rescaled(context, total, scale, node[4], by=node.optional(7))
    return quantized(context, result, node[8], node[8].dtype) if node.optional(8) else result


CONVERTERS: dict[str, Converter] = {
    "ConvInteger": lambda context, node: integer_convolution(
        context, node, (node[0], node.optional(2)), (node[1], node.optional(3))
    ),
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": lambda context, node: _dynamically_quantized(context, node[0]),
    "MatMulInteger": _matmul_integer,
    "QuantizeLinear": _quantize,
}
MICROSOFT_CONVERTERS: dict[str, Converter] = {
    "DynamicQuantizeMatMul": _dynamic_quantize_matmul,
    "MatMulIntegerToFloat": _matmul_integer_to_float,
}
OWN_DOMAIN_CONVERTERS: dict[str, Converter] = {
    "DequantizedConv": _dequantized_convolution,
    "DequantizedGemm": _dequantized_matmul,
    "DequantizedMatMul": _dequantized_matmul,
}
