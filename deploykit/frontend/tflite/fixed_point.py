"""Rescales integers as LiteRT does: by a 31-bit multiplier and a shift."""

import math
from typing import Literal

import numpy as np

from deploykit.data.tensors import Array
from deploykit.errors import Unsupported
from deploykit.frontend import graphs, own_operators, translated
from deploykit.frontend.tflite.builder import Value
from deploykit.frontend.tflite.file import Tensor
from deploykit.frontend.tflite.inference import broadcast

Rounding = Literal["down", "up", "away", "twice"]
Limits = tuple[int, int]

ACTIVATION_RANGES = {
    "NONE": (-math.inf, math.inf),
    "RELU": (0.0, math.inf),
    "RELU6": (0.0, 6.0),
    "RELU_0_TO_1": (0.0, 1.0),
    "RELU_N1_TO_1": (-1.0, 1.0),
}


def limits_of(dtype: str) -> Limits:
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)


def round_away(values: object) -> Array:
    """As C's round does."""
    wide = np.asarray(values, np.float64)
    whole = np.trunc(wide)
    return np.asarray(whole + np.sign(wide) * (np.abs(wide - whole) >= 0.5))


def activation_limits(activation: str, result: Tensor) -> Limits:
    """The quantized values that a fused activation lets through."""
    if activation not in ACTIVATION_RANGES:
        raise Unsupported(f"its fused activation {activation} is not supported")
    low, high = (
        result.zero_point + round_away(np.float32(bound) / result.scale)
        if math.isfinite(bound)
        else bound
        for bound in ACTIVATION_RANGES[activation]
    )
    least, most = result.limits
    return int(max(least, low)), int(min(most, high))


def quantize_multiplier(real: object) -> tuple[Array, Array]:
    """A multiplier and an exponent, such that `real` is about multiplier * 2**(exponent - 31)."""
    if not np.isfinite(reals := np.asarray(real, np.float64)).all():
        raise Unsupported("its scales are not finite")
    fraction, exponent = np.frexp(reals)
    multiplier = round_away(fraction * 2**31).astype(np.int64)
    carried = multiplier == 2**31
    multiplier, exponent = np.where(carried, 2**30, multiplier), exponent + carried
    vanishes = exponent < -31
    return np.where(vanishes, 0, multiplier), np.where(vanishes, 0, exponent).astype(np.int64)


def requantize(
    x: Value,
    multiplier: object,
    shift: object,
    rounding: Rounding,
    dtype: str = "int32",
    zero_point: int = 0,
    limits: Limits | None = None,
) -> Value:
    """deploykit's own operator Requantize."""
    builder = x.builder
    operands = [
        each if isinstance(each, Value) else builder.constant(_collapsed(each), "int32")
        for each in (x, multiplier, shift)
    ]
    low, high = limits or limits_of(dtype)
    attributes = {"rounding": rounding, "zero_point": zero_point, "low": low, "high": high}
    result = builder.unknown(dtype, broadcast(*(operand.shape for operand in operands)))
    attributes["to"] = graphs.element_type(dtype)
    builder.append("Requantize", operands, [result], attributes, own_operators.DOMAIN)
    return result


def _collapsed(numbers: object) -> Array:
    """One number, if all are the same."""
    array = np.asarray(numbers)
    return np.asarray(array.flat[0]) if (array == array.flat[0]).all() else array


def multiply(
    x: Value,
    multiplier: Array,
    exponent: Array,
    dtype: str = "int32",
    zero_point: int = 0,
    limits: Limits | None = None,
) -> Value:
    """LiteRT's MultiplyByQuantizedMultiplier, which has a coarser multiplier for an int64."""
    if x.dtype == "int64":
        if (exponent > 15).any():
            raise Unsupported("the scale of its result is too small for those of its inputs")
        reduced = np.minimum((multiplier + 2**15) >> 16, 2**15 - 1)
        return requantize(x, reduced, 15 - exponent, "up", dtype, zero_point, limits)
    if (exponent > 0).any():
        # A tensor that calibration never saw move gets a scale near 1e-35. LiteRT then shifts by
        # more than 31 bits, which x86 and AArch64 take modulo 32.
        factors = (1 << np.maximum(exponent, 0) % 32).astype(np.int32)
        x = x.cast("int32") * _collapsed(factors)
        if x.array is None:
            x.builder.body.nodes[-1].metadata[translated.SHIFTS_LEFT] = ""
    return requantize(
        x, multiplier, 31 - np.minimum(exponent, 0), "twice", dtype, zero_point, limits
    )


def rescale(x: Value, real: object) -> Value:
    """`x * real`, as int32."""
    return multiply(x, *quantize_multiplier(real))


def rescale_to(x: Value, real: object, result: Tensor, activation: str = "NONE") -> Value:
    """`x * real`, as the quantized `result`."""
    limits = activation_limits(activation, result)
    return multiply(x, *quantize_multiplier(real), result.dtype, result.zero_point, limits)


def high_product(a: Value, b: object) -> Value:
    """The product of two numbers with 31 fractional bits."""
    return requantize(a, b, 31, "up")


def shift_right(x: Value, bits: object) -> Value:
    """With ties rounded away from zero."""
    return requantize(x, 1, bits, "away")


def lookup(x: Value, table: Array, first: int) -> Value:
    """deploykit's own operator Lookup."""
    if x.array is not None:
        return x.builder.constant(table[x.array.astype(np.int64) - first])
    result = x.builder.unknown(table.dtype.name, x.dims)
    operands = [x, x.builder.constant(table)]
    x.builder.append("Lookup", operands, [result], {"first": first}, own_operators.DOMAIN)
    return result


def every_value(dtype: str) -> Array:
    low, high = limits_of(dtype)
    return np.arange(low, high + 1)


def centred(x: Value, tensor: Tensor) -> Value:
    """Less its zero point, as int32."""
    return x.cast("int32") - tensor.zero_point


def per_axis(numbers: Array, tensor: Tensor, x: Value) -> Array:
    """A tensor's scales or zero points, shaped to broadcast against its value."""
    if numbers.size <= 1:
        return np.asarray(numbers.sum())
    axis = tensor.quantized_axis if x.rank > 1 else 0
    if not 0 <= axis < x.rank or x.shape[axis] not in (numbers.size, None):
        raise Unsupported(f"the scales of '{tensor.name}' do not fit its shape")
    return numbers.reshape([-1] + [1] * (x.rank - axis - 1))


def dequantized(x: Value, tensor: Tensor) -> Value:
    if not tensor.is_quantized:
        return x.cast("float32")
    steps = x.cast("int32")
    if tensor.zero_points.any():
        steps = steps - per_axis(tensor.zero_points, tensor, x)
    return steps.cast("float32") * per_axis(tensor.scales, tensor, x)


def rounded(x: Value, low: object, high: object, is_exact: bool) -> Value:
    """A float as int32, with ties away from zero. `is_exact` if it is the same on every machine."""
    clipped = x.apply("Max", low)
    if not is_exact and clipped.array is None:
        x.builder.body.nodes[-1].metadata[translated.ROUNDS] = ""
    clipped = clipped.apply("Min", high)
    # With 0.5 itself, the sum would round the number just below it up to 1.
    nearly_half = np.nextafter(np.array(0.5, x.dtype), np.array(0, x.dtype))
    signed_half = clipped.apply("Sign").apply("Mul", nearly_half)
    return (clipped + signed_half).cast("int32")
