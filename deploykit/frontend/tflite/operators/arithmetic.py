"""Operators on two operands that broadcast."""

import functools
import math
from dataclasses import asdict

import numpy as np

from deploykit.data.tensors import Array, is_float
from deploykit.frontend.tflite import fixed_point, floats, gemmlowp
from deploykit.frontend.tflite.builder import Value
from deploykit.frontend.tflite.call import Call, Complex, Operand, Translator
from deploykit.frontend.tflite.fixed_point import centred, rescale, rescale_to
from deploykit.frontend.tflite.operators.activations import clamped
from deploykit.frontend.weighted_sums import every_pair, fitted_sum, nearest_sum

_COMPARISONS = {
    "EQUAL": "Equal",
    "GREATER": "Greater",
    "GREATER_EQUAL": "GreaterOrEqual",
    "LESS": "Less",
    "LESS_EQUAL": "LessOrEqual",
    "NOT_EQUAL": "Equal",
}
_SAME_IN_ONNX = {"BITWISE_XOR": "BitwiseXor", "LOGICAL_AND": "And", "LOGICAL_OR": "Or"}


def _is_quantized(call: Call) -> bool:
    return call.tensor(0).is_quantized and call.tensor(0).dtype in ("int8", "uint8", "int16")


def widened(x: Value) -> Value:
    """ONNX Runtime has few kernels for narrow integers and booleans."""
    if x.dtype in ("bool", "int8", "uint8", "int16", "uint16"):
        return x.cast("int32")
    return x.cast("int64") if x.dtype == "uint32" else x


def _unquantized(call: Call, op_type: str) -> Value:
    """An integer wraps around before it meets the activation."""
    result = widened(call[0]).apply(op_type, widened(call[1])).cast(call[0].dtype)
    may_be_infinite = op_type == "Mul" or result.dtype == "float16" or not call.is_moderate
    return clamped(widened(result), call.activation, may_be_infinite).cast(result.dtype)


def _on_common_scale(call: Call, headroom_bits: int) -> tuple[Value, Value, float]:
    """Both operands as int32, and the scale that they then share."""
    common = 2 * max(float(call.tensor(index).scale) for index in (0, 1))
    a, b = (
        rescale(
            centred(call[i], call.tensor(i)) * 2**headroom_bits,
            float(call.tensor(i).scale) / common,
        )
        for i in (0, 1)
    )
    return a, b, common / 2**headroom_bits


def _add_or_subtract(call: Call) -> Value:
    name, result = call.kind.capitalize(), call.result
    if not _is_quantized(call):
        return _unquantized(call, name)
    exponents = [math.log2(tensor.scale) for tensor in (call.tensor(0), call.tensor(1), result)]
    are_powers_of_two = all(abs(exponent - round(exponent)) < 1e-3 for exponent in exponents)
    wants_shifts = getattr(call.operator.options, "potScaleInt16", False)
    if result.dtype == "int16" and are_powers_of_two and wants_shifts:
        a, b = (
            fixed_point.shift_right(call[i], max(0, round(exponents[2]) - round(exponents[i])))
            for i in (0, 1)
        )
        return (
            a.apply(name, b)
            .clip(*fixed_point.activation_limits(call.activation, result))
            .cast("int16")
        )
    if (quick := _add_in_32_bits(call)) is not None:
        return quick
    a, b, scale = _on_common_scale(call, 15 if result.dtype == "int16" else 20)
    return rescale_to(a.apply(name, b), scale / float(result.scale), result, call.activation)


def _add_in_32_bits(call: Call) -> Value | None:
    """LiteRT rounds five times. Mostly one rounding gives the same, for every pair of bytes."""
    tensors, result = [call.tensor(0), call.tensor(1)], call.result
    if any(tensor.dtype == "int16" for tensor in (*tensors, result)):
        return None
    scales = [float(tensor.scale) for tensor in tensors]
    signs = [1, -1 if call.kind == "SUB" else 1]
    common, pairs = 2 * max(scales), every_pair([tensor.dtype for tensor in tensors])
    last_ratio = common / 2**20 / float(result.scale)
    ratios = [sign * scale / float(result.scale) for sign, scale in zip(signs, scales, strict=True)]
    nearest = nearest_sum(ratios, [tensor.zero_point for tensor in tensors])
    if nearest is None or last_ratio >= 0.5:
        return None
    a, b = (
        sign * _rescaled((codes - tensor.zero_point) << 20, scale / common)
        for sign, codes, tensor, scale in zip(signs, pairs, tensors, scales, strict=True)
    )
    limits = fixed_point.activation_limits(call.activation, result)
    low, high = (limit - result.zero_point for limit in limits)
    expected = _rescaled(a + b, last_ratio).clip(low, high)
    rounding: fixed_point.Rounding = "down"
    if (plan := fitted_sum(nearest, pairs, (expected, expected), (low, high))) is None:
        plan, rounding = nearest, "away"
        sums = pairs[0] * plan.multipliers[0] + pairs[1] * plan.multipliers[1] + plan.offset
        if not np.array_equal(gemmlowp.rounding_shift(sums, plan.shift).clip(low, high), expected):
            return None
    first, second = (call[i].cast("int32") * plan.multipliers[i] for i in (0, 1))
    total = first + second + plan.offset
    value = fixed_point.requantize(
        total, 1, plan.shift, rounding, result.dtype, result.zero_point, limits
    )
    how = call.builder.body.nodes[-1].attributes
    return call.builder.offer_shortcut(value, "WeightedSum", call.values, **how, **asdict(plan))


def _rescaled(x: Array, ratio: float) -> Array:
    """As `rescale` computes it, for a ratio below 1."""
    multiplier, exponent = fixed_point.quantize_multiplier(ratio)
    return gemmlowp.rounding_shift(gemmlowp.FixedPoint(32).product(x, multiplier), int(-exponent))


def _multiply(call: Call) -> Operand:
    a, b = call.operands
    if isinstance(a, Complex) and isinstance(b, Complex):
        real = a.real * b.real - a.imaginary * b.imaginary
        return Complex(real, a.real * b.imaginary + a.imaginary * b.real)
    if not _is_quantized(call):
        return _unquantized(call, "Mul")
    first, second = call.tensor(0), call.tensor(1)
    product = centred(call[0], first) * centred(call[1], second)
    if first.dtype == "int16" != call.result.dtype:
        return _narrowed_product(call, product)
    ratio = float(first.scale) * float(second.scale) / float(call.result.scale)
    return rescale_to(product, ratio, call.result, call.activation)


def _narrowed_product(call: Call, product: Value) -> Value:
    """Whatever the scales say, LiteRT takes the operands and the result to lie from -1 to 1."""
    result = call.result
    limits = fixed_point.activation_limits(call.activation, result)
    high_half = fixed_point.requantize(product, 1, 15, "up", limits=fixed_point.limits_of("int16"))
    return fixed_point.requantize(high_half, 1, 8, "away", result.dtype, result.zero_point, limits)


def _quotient(a: Value, b: Value) -> Value:
    """Of integers, rounded towards zero. The lowest over -1 is the highest."""
    if a.dtype.startswith("u") or (b.array is not None and not (b.array == -1).any()):
        return (widened(a) / widened(b)).cast(a.dtype)
    lowest = fixed_point.limits_of(a.dtype)[0]
    dividend, divisor = widened(a), widened(b)
    safe = dividend.replaced(divisor.equals(-1) & (dividend < lowest + 1), lowest + 1)
    return (safe / divisor).cast(a.dtype)


def _divide(call: Call) -> Value:
    if not _is_quantized(call):
        quotient = call[0] / call[1] if is_float(call[0].dtype) else _quotient(call[0], call[1])
        return clamped(quotient, call.activation)
    first, second, result = call.tensor(0), call.tensor(1), call.result
    dividend, divisor = centred(call[0], first), centred(call[1], second)
    dividend = (divisor < 0).select(-dividend, dividend)
    inverse, divisor_bits = gemmlowp.reciprocal(divisor.apply("Abs"))
    headroom = 31 - gemmlowp.bit_length((dividend < 0).select(-1 - dividend, dividend))
    # Only -1 and 0 have 31 bits of it, and for those half the factor is applied twice.
    doubled = (headroom > 30).cast("int32") + 1
    quotient = fixed_point.high_product(
        dividend * gemmlowp.power_of_two(headroom) * doubled, inverse
    )
    ratio = float(first.scale) / (float(second.scale) * float(result.scale))
    multiplier, exponent = fixed_point.quantize_multiplier(ratio)
    shift = (headroom + divisor_bits + (30 - int(exponent))).clip(31, 62)
    limits = fixed_point.activation_limits(call.activation, result)
    return fixed_point.requantize(
        quotient, multiplier, shift, "twice", result.dtype, result.zero_point, limits
    )


def _squared_difference(call: Call) -> Value:
    if not _is_quantized(call):
        difference = call[0] - call[1]
        return difference * difference
    if call.result.dtype != "int8":
        raise call.unsupported_types()
    a, b, scale = _on_common_scale(call, 7)
    difference = a - b
    return rescale_to(
        difference * difference, scale * scale / float(call.result.scale), call.result
    )


def _extreme(call: Call) -> Value:
    """LiteRT compares quantized values as they are stored. For a NaN it gives the second."""
    a, b = widened(call[0]), widened(call[1])
    name, harmless = ("Max", -math.inf) if call.kind == "MAXIMUM" else ("Min", math.inf)
    return floats.without_nan(a, harmless).apply(name, b).cast(call[0].dtype)


def _compare(call: Call) -> Value:
    if _is_quantized(call) and call[0].dtype == "int16":
        a, b, _ = _on_common_scale(call, 14)
    elif _is_quantized(call):
        a, b = (
            rescale(centred(call[i], call.tensor(i)) * 256, call.tensor(i).scale) for i in (0, 1)
        )
    else:
        a, b = widened(call[0]), widened(call[1])
    result = a.apply(_COMPARISONS[call.kind], b)
    return result.apply("Not") if call.kind == "NOT_EQUAL" else result


def _floored_remainder(a: Value, b: Value) -> Value:
    if not is_float(a.dtype):
        return a.apply("Mod", b)
    remainder = a.apply("Mod", b, fmod=1)
    return (remainder.apply("Sign") * b.apply("Sign") < 0).select(remainder + b, remainder)


def _floor_divide(call: Call) -> Value:
    a, b = widened(call[0]), widened(call[1])
    if is_float(a.dtype):
        # LiteRT divides in float64, where a quotient just below a whole number stays below it.
        return (a.cast("float64") / b.cast("float64")).apply("Floor").cast(a.dtype)
    wide, divisor = a.cast("int64"), b.cast("int64")
    quotient = (wide - wide % divisor) / divisor
    if call[0].dtype in ("int8", "int16"):
        quotient = quotient.apply("Min", call.result.limits[1])
    return quotient.cast(call[0].dtype)


def _floor_modulo(call: Call) -> Value:
    return _floored_remainder(widened(call[0]), widened(call[1])).cast(call[0].dtype)


def _atan2(call: Call) -> Value:
    y, x = call[0], call[1]
    # A reciprocal tells -0 from 0.
    is_left, is_below = ((side + side.apply("Reciprocal")) < 0 for side in (x, y))
    # Two infinities lie on a diagonal.
    slope = abs(y).equals(abs(x)).select(y.apply("Sign") * x.apply("Sign"), y / x)
    angle = y.equals(0).select(y * x.apply("Sign"), slope).apply("Atan")
    return is_left.select(angle + is_below.select(y.like(-np.pi), np.pi), angle)


def _right_shift(call: Call) -> Value:
    x = call[0].cast("int64")
    amount = call[1].cast("int64").clip(0, 8 * np.dtype(call[0].dtype).itemsize - 1)
    divisor = fixed_point.lookup(amount, 1 << np.arange(32, dtype=np.int64), 0)
    return ((x - x.apply("Mod", divisor)) / divisor).cast(call[0].dtype)


def _select(call: Call) -> Value:
    condition, a, b = call.values
    if call.kind == "SELECT" and condition.rank == 1:
        condition = condition.unsqueeze(*range(1, a.rank))
    return condition.select(widened(a), widened(b)).cast(a.dtype)


TRANSLATORS: dict[str, Translator] = {
    **dict.fromkeys(_COMPARISONS, _compare),
    **dict.fromkeys(_SAME_IN_ONNX, lambda call: call[0].apply(_SAME_IN_ONNX[call.kind], call[1])),
    "ADD": _add_or_subtract,
    "ADD_N": lambda call: floats.finite(functools.reduce(Value.__add__, call.values)),
    "ATAN2": _atan2,
    "DIV": _divide,
    "FLOOR_DIV": _floor_divide,
    "FLOOR_MOD": _floor_modulo,
    "MAXIMUM": _extreme,
    "MINIMUM": _extreme,
    "MUL": _multiply,
    "POW": lambda call: call[0].apply("Pow", call[1]),
    "RIGHT_SHIFT": _right_shift,
    "SELECT": _select,
    "SELECT_V2": _select,
    "SQUARED_DIFFERENCE": _squared_difference,
    "SUB": _add_or_subtract,
}
