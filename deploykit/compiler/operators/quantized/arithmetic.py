"""Quantized operators that work element by element."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from deploykit.compiler.building.context import Context, Node
from deploykit.compiler.building.tensor import Tensor
from deploykit.compiler.building.values import Value, scalar
from deploykit.compiler.operators.fixed_point import requantized
from deploykit.compiler.operators.quantized.fused import (
    NeedsFloats,
    Operand,
    Result,
    operands_of,
    result_of,
)
from deploykit.compiler.operators.quantized.steps import added
from deploykit.frontend.weighted_sums import WeightedSum, every_pair, fitted_sum, nearest_sum

# So near a tie, relative to the result, a sum may round either way. In float32 it does too.
_TIE_WIDTH = 2.0**-17
# Of a multiplier, so that two products with 17-bit operands fit an int64.
_WIDE_BITS = 44


def rescale(context: Context, node: Node) -> Value:
    (x,) = operands_of(context, node)
    return result_of(node).scaled(x.centred, x.scale, x.quantization.bits)


def add(context: Context, node: Node) -> Value:
    operands, result = operands_of(context, node), result_of(node)
    signs = 1, -1 if node.attributes["operator"] == "Sub" else 1
    ratios = [sign * x.scale / result.scale for sign, x in zip(signs, operands, strict=True)]
    how = result.requantization
    if found := _in_32_bits(operands, ratios, result):
        plan, rounding = found
        return added(context, node, plan, replace(how, rounding=rounding))
    shift = min(_WIDE_BITS - math.frexp(max(map(abs, ratios)))[1], 62)
    if shift < 24:
        raise NeedsFloats("the scale of its result is too small for those of its inputs")
    multipliers = [round(math.ldexp(ratio, shift)) for ratio in ratios]
    a, b = (x.centred.astype("int64") * m for x, m in zip(operands, multipliers, strict=True))
    return requantized(context, (a + b).value, scalar(1, "int32"), scalar(shift, "int32"), how)


def _in_32_bits(
    operands: Sequence[Operand], ratios: Sequence[float], result: Result
) -> tuple[WeightedSum, str] | None:
    """With how it is rounded."""
    zero_points = [x.quantization.zero_point for x in operands]
    nearest = nearest_sum(ratios, zero_points)
    if nearest is None or any(x.quantization.bits > 8 for x in operands):
        return None
    if list(nearest.multipliers) == [math.ldexp(ratio, nearest.shift) for ratio in ratios]:
        return nearest, "even"
    pairs, how = every_pair([x.codes.dtype for x in operands]), result.requantization
    exact = (pairs[0] - zero_points[0]) * ratios[0] + (pairs[1] - zero_points[1]) * ratios[1]
    limits = how.low - how.zero_point, how.high - how.zero_point
    least, greatest = (
        np.rint(exact + sign * np.abs(exact) * _TIE_WIDTH).clip(*limits).astype(np.int64)
        for sign in (-1, 1)
    )
    fitted = fitted_sum(nearest, pairs, (least, greatest), limits)
    return (fitted, "down") if fitted else None


def multiply(context: Context, node: Node) -> Value:
    a, b = operands_of(context, node)
    return _product(a, b, result_of(node)).value


def _product(a: Operand, b: Operand, result: Result) -> Tensor:
    bits = a.quantization.bits + b.quantization.bits
    left, right = (x.centred.astype("int32" if bits < 32 else "int64") for x in (a, b))
    return left.like(result.scaled(left * right, a.scale * b.scale, bits))


def prelu(context: Context, node: Node) -> Value:
    (x, slope), result = operands_of(context, node), result_of(node)
    unchanged = x.codes.like(result.scaled(x.centred, x.scale, x.quantization.bits))
    return unchanged.replaced(x.centred < 0, _product(x, slope, result)).value
