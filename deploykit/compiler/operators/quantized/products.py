"""Reads a quantized layer from each of its forms: QDQ, QOperator and TFLite's."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np
from tvm import tirx

from deploykit.compiler.building.context import Context, Node, normalised_axis
from deploykit.compiler.building.tensor import Tensor
from deploykit.compiler.building.values import Constant, Value, channels_last, scalar
from deploykit.compiler.graph.integer_only.fusion import BIAS, RHS_SCALE, RHS_ZERO_POINT
from deploykit.compiler.graph.integer_only.scales import Quantization, quantization
from deploykit.compiler.kernels.geometry import WindowAxis
from deploykit.compiler.kernels.quantized.definition import (
    Operands,
    Scaling,
    quantized_layer,
    suits_kernels,
)
from deploykit.compiler.microkernels.requantization import Requantization
from deploykit.compiler.operators import transposed_convolution
from deploykit.compiler.operators.fixed_point import requantization_of, requantized
from deploykit.compiler.operators.integer_products import integer_convolution, integer_matmul
from deploykit.compiler.operators.matmul import gemm_operand
from deploykit.compiler.operators.quantized.fused import (
    NeedsFloats,
    Operand,
    Result,
    operands_of,
    result_of,
)
from deploykit.compiler.operators.quantized.layers import Filters, layer, window_and_groups
from deploykit.compiler.tir import dims, scalars
from deploykit.compiler.tir.stages import Expr
from deploykit.frontend.traits import traits_of


def _filters(node: Node, column_axis: int) -> Filters:
    """Those of a `Quantized` node, still in the order in which it has them."""
    rank, scales = len(node[1].shape), node[RHS_SCALE]
    if dims.product(scales.shape) != 1:
        axes = {normalised_axis(axis, rank) for axis in (node.attributes["rhs_axis"], column_axis)}
        if len(axes) > 1 or len(scales.shape) > 1:
            raise NeedsFloats("its weights have scales along its sums")
    return Filters(node[1], scales, node.optional(RHS_ZERO_POINT), node.optional(BIAS))


def convolution(context: Context, node: Node) -> Value:
    (data,) = operands_of(context, node)
    return _convolved(node, data, _filters(node, 0), result_of(node))


def _convolved(node: Node, data: Operand, filters: Filters, result: Result) -> Value:
    codes, window, groups = window_and_groups(data.codes.context, node, filters.codes)
    return layer(data, replace(filters, codes=codes), result, window, groups)


def transposed(context: Context, node: Node) -> Value:
    (data,), filters = operands_of(context, node), _filters(node, 1)
    groups, per_group = node.attributes.get("group", 1), node[1].shape[1]
    if not dims.is_static(*node[1].shape):
        raise NeedsFloats("its filters have symbolic sizes")
    zero_points = filters.zero_points
    if zero_points and not (isinstance(zero_points, Constant) and not zero_points.array.any()):
        # The taps that the phases lack are filled with zeros.
        wide = Tensor(context, filters.codes).astype("int32")
        centred = wide - wide.like(zero_points).astype("int32").along(1, len(wide.shape))
        if filters.codes.dtype.endswith("16"):
            raise NeedsFloats("its filters have 16 bits and a zero point")
        is_signed_byte = isinstance(zero_points, Constant) and (zero_points.array == 128).all()
        filters = replace(
            filters, codes=centred.astype("int8" if is_signed_byte else "int16").value
        )

    def convolve(codes: Value, window: Sequence[WindowAxis], phases: int) -> Value:
        def for_each_phase(value: Value) -> Value:
            if (count := dims.product(value.shape)) == 1:
                return value
            places = np.arange(groups * per_group).reshape(groups, 1, per_group) % count
            columns = Constant(places.repeat(phases, 1).ravel())
            return Tensor(context, value).reshape(-1).apply("Gather", columns).value

        bias = filters.bias and for_each_phase(filters.bias)
        spread = Filters(codes, for_each_phase(filters.scales), None, bias)
        return layer(data, spread, result_of(node), window, groups)

    return transposed_convolution.by_phases(context, node, filters.codes, convolve)


def matmul(context: Context, node: Node) -> Value:
    (data,), options = operands_of(context, node), node.attributes
    filters = _filters(node, 0 if options.get("transB") else -1)
    if filters.bias:
        shape = filters.bias.shape
        rank = max(len(value.shape) for value in (node[0], node[1]))
        is_by_column = all(dims.is_value(size, 1) for size in shape[:-1]) and len(shape) <= rank
        if not is_by_column:
            raise NeedsFloats("its bias differs from row to row")
        filters = replace(filters, bias=_times(context, filters.bias, options.get("beta", 1)))
    return _multiplied(node, data, filters, result_of(node))


def _multiplied(node: Node, data: Operand, filters: Filters, result: Result) -> Value:
    context = data.codes.context
    lhs = data.codes.like(gemm_operand(context, node, data.codes.value, "transA"))
    filters = replace(
        filters,
        codes=gemm_operand(context, node, filters.codes, "transB"),
        scales=_times(context, filters.scales, node.attributes.get("alpha", 1)),
    )
    return layer(replace(data, codes=lhs), filters, result)


def _times(context: Context, value: Value, factor: float) -> Value:
    return value if factor == 1 else (Tensor(context, value).astype("float64") * factor).value


def qoperator(context: Context, node: Node) -> Value:
    """QLinearConv, QLinearMatMul, or a QGemm with a quantized result."""
    traits = traits_of(node.op_type)
    assert traits.weights is not None and traits.result_scale is not None
    data = Operand(Tensor(context, node[0]), _quantization(node, 1))
    weights, scale, zero_point = (node[traits.weights + offset] for offset in range(3))
    if len(scale.shape) > 1 or len(zero_point.shape) > 1:
        raise NeedsFloats("its weights have scales for each matrix")
    bias = None if traits.bias is None else node.optional(traits.bias)
    filters = Filters(weights, scale, zero_point, bias)
    if filters.bias and not all(dims.is_value(size, 1) for size in filters.bias.shape[:-1]):
        raise NeedsFloats("its bias differs from row to row")
    compute = _convolved if traits.family == "convolution" else _multiplied
    return compute(node, data, filters, Result.of(_quantization(node, traits.result_scale)))


def _quantization(node: Node, index: int) -> Quantization:
    scale, zero_point = node[index], node[index + 1]
    known = None
    if isinstance(scale, Constant) and isinstance(zero_point, Constant):
        known = quantization(scale.array, zero_point.array)
    if known is None:
        raise NeedsFloats("its activations' scales are not single constants")
    return known


@dataclass(frozen=True)
class _ShiftingLeft(Requantization):
    """What a shift lacks of 31 is shifted left first, in 32 bits that wrap around."""

    def of(self, x: Expr, multiplier: Expr, shift: Expr, offset: Expr | None = None) -> Expr:
        distance = tirx.max(31 - shift, 0).astype("uint32")
        raised = scalars.cast(scalars.cast(x, "uint32") << distance, "int32")
        return super().of(raised, multiplier, tirx.max(shift, 31), offset)


def _less_exponents(context: Context, shift: Value, factors: Value) -> Value:
    """The factors are powers of two, of which the highest is negative."""
    magnitudes = abs(Tensor(context, factors).astype("int64")).reshape(-1, 1)
    powers = Constant(2 ** np.arange(1, 32, dtype=np.int64))
    exponents = (~(magnitudes < powers)).astype("int32").reduce("Sum", [1], keep=False)
    return (Tensor(context, shift) - exponents).value


def requantized_product(context: Context, node: Node) -> Value:
    """`graph/integer_only/requantized_products.py` defines these nodes."""
    is_convolution, how = node.op_type == "RequantizedConv", requantization_of(node)
    zero_point = node.optional(3) or scalar(0, node[0].dtype)
    filter_zero_points = node.optional(4) or scalar(0, node[1].dtype)
    shift = node[6]
    if factors := node.optional(7):
        how, shift = _ShiftingLeft(**asdict(how)), _less_exponents(context, shift, factors)
    scaling = Scaling(node.optional(2) or scalar(0, "int32"), node[5], shift, None, how)

    def in_order(result: Value) -> Tensor:
        tensor = Tensor(context, result)
        return tensor.transpose(*channels_last(len(result.shape))) if is_convolution else tensor

    is_single = isinstance(zero_point, Constant) and zero_point.array.size == 1
    if isinstance(zero_point, Constant) and is_single:
        operands = Operands(node[0], zero_point.array.item(), node[1], filter_zero_points)
        if is_convolution:
            filters, window, groups = window_and_groups(context, node, node[1])
            operands = replace(operands, filters=filters, window=window, groups=groups)
        if how.rounding != "down" and suits_kernels(context, operands, scaling):
            return in_order(quantized_layer(context, operands, scaling)).value
    sides = (node[0], zero_point), (node[1], filter_zero_points)
    if is_convolution:
        sums = in_order(integer_convolution(context, node, *sides))
    else:
        sums = in_order(integer_matmul(context, *sides))
    return requantized(context, (sums + scaling.bias).value, node[5], shift, how)
