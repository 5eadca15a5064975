"""Softmax, and the other operators that normalise along the last axis."""

from collections.abc import Callable

import numpy as np

from deploykit.data.tensors import Array
from deploykit.errors import Unsupported
from deploykit.frontend import graphs
from deploykit.frontend.tflite import fixed_point, gemmlowp
from deploykit.frontend.tflite.builder import Value
from deploykit.frontend.tflite.call import Call, Translator
from deploykit.frontend.tflite.fixed_point import lookup, requantize, round_away
from deploykit.frontend.tflite.gemmlowp import SUM_BITS

# Of the scaled differences from a row's largest value, and of the sum of their exponentials.
_DIFFERENCE_BITS = 5
_INT32 = gemmlowp.FixedPoint(32)


def _softmax(call: Call) -> Value:
    beta = call.options("Softmax").beta
    if not call.tensor(0).is_quantized:
        return (call[0] if beta == 1 else call[0] * beta).apply("Softmax", axis=-1)
    return (
        _softmax_of_int16(call, beta) if call[0].dtype == "int16" else _softmax_of_bytes(call, beta)
    )


def _below_largest(x: Value) -> Value:
    wide = x.cast("int32")
    return wide.reduce("Max", [-1]) - wide


def _scaled_differences(ratio: float) -> tuple[Array, Array]:
    """For each distance below the largest byte: its real value, and whether that is in range."""
    fraction_bits = 31 - _DIFFERENCE_BITS
    multiplier, exponent = fixed_point.quantize_multiplier(min(ratio * 2**fraction_bits, 2**31 - 1))
    if exponent < 0:
        raise Unsupported("the scale of its input is too small")
    distances = np.arange(256)
    counts = distances <= ((2**_DIFFERENCE_BITS - 1) << fraction_bits) >> exponent
    return _INT32.product(-(distances * counts) << exponent, multiplier), counts


def _exponentials(scaled: Array, counts: Array) -> Array:
    return np.asarray(_INT32.exp(scaled, _DIFFERENCE_BITS) * counts, np.int32)


def _softmax_of_bytes(call: Call, beta: float) -> Value:
    table = _exponentials(*_scaled_differences(beta * float(call.tensor(0).scale)))
    exponentials = lookup(_below_largest(call[0]), table, 0)
    stored_table = call.builder.body.nodes[-1].inputs[-1] if exponentials.array is None else None
    total = fixed_point.shift_right(exponentials, SUM_BITS).reduce("Sum", [-1])
    inverse, length = gemmlowp.reciprocal(total)
    dtype = call.result.dtype
    shift = length + (30 + SUM_BITS - 8 * np.dtype(dtype).itemsize)
    # Beyond 62 bits every result is the lowest, and LiteRT aborts.
    inverse = (shift > 62).select(0, inverse)
    lowest = fixed_point.limits_of(dtype)[0]
    result = requantize(exponentials, inverse, shift.apply("Min", 62), "twice", dtype, lowest)
    # The sum of a longer row may overflow.
    if stored_table is None or not 0 < (call[0].shape[-1] or 0) < 2**SUM_BITS:
        return result
    operands, to = [call[0], stored_table], graphs.element_type(dtype)
    return call.builder.offer_shortcut(result, "SoftmaxOfBytes", operands, to=to)


def _softmax_of_int16(call: Call, beta: float) -> Value:
    ratio = float(call.tensor(0).scale) * beta / (10 / 65535)
    scaled = fixed_point.rescale(-_below_largest(call[0]), ratio)
    exponentials = _interpolated(scaled + 32767, _table(np.exp, 10 / 65535, 32767))
    total = exponentials.reduce("Sum", [-1])
    length = gemmlowp.bit_length(total)
    normal = requantize(total, gemmlowp.power_of_two(31 - length), 14, "up")
    inverse = _interpolated(normal - 3 * 2**15, _table(lambda x: 1 / (1 + x), 1 / 65535, -32768))
    return requantize(exponentials, inverse, length - 1, "up", "int16", limits=(0, 32767))


def _table(function: Callable[[Array], Array], scale: float, zero_point: int) -> Array:
    """513 points of a function from int16 to -1..1, each moved to halve the error between two."""
    low, high = (scale * (end - zero_point) for end in (-32768, 32767))
    points = low + np.arange(513) * ((high - low) / 512)
    values, at_middles = (function(x) * 32768 for x in (points, points[:-1] + (high - low) / 1024))
    samples = round_away(values)
    errors = round_away((values[1:] + samples[:-1]) / 2) - round_away(at_middles)
    entries = samples - np.append(round_away(errors / 2), 0)
    return np.asarray(entries.clip(-32768, 32767), np.int32)


def _interpolated(x: Value, table: Array) -> Value:
    position = x.clip(-32768, 32767) + 32768
    index = position / 128
    rise = requantize(lookup(index, np.diff(table), 0), position - index * 128, 7, "up")
    return lookup(index, table[:-1], 0) + rise


def _log_softmax(call: Call) -> Value:
    if not call.tensor(0).is_quantized:
        return call[0].apply("LogSoftmax", axis=-1)
    if (dtype := call.result.dtype) not in ("int8", "uint8"):
        raise call.unsupported_types()
    distances = _below_largest(call[0])
    scaled, counts = _scaled_differences(float(call.tensor(0).scale))
    exponentials = lookup(distances, _exponentials(scaled, counts), 0)
    total = fixed_point.shift_right(exponentials, SUM_BITS).reduce("Sum", [-1])
    # The results are in sixteenths, and so end at -16.
    floor = -16 << (31 - _DIFFERENCE_BITS)
    table = np.where(counts, np.maximum(scaled, floor), floor).astype(np.int32)
    logarithms = lookup(distances, table, 0) - gemmlowp.logarithm(total, SUM_BITS)
    highest = fixed_point.limits_of(dtype)[1]
    return requantize(logarithms, 1, 31 - _DIFFERENCE_BITS - 4, "away", dtype, highest)


def _l2_normalization(call: Call) -> Value:
    if not call.tensor(0).is_quantized:
        x = call[0]
        return x / (x * x).reduce("Sum", [-1]).apply("Sqrt").apply("Max", 1e-6)
    steps, dtype = fixed_point.centred(call[0], call.tensor(0)), call.result.dtype
    square = (steps * steps).reduce("Sum", [-1])
    # The results are in 128ths, which the two kernels arrive at with different roundings.
    if dtype == "uint8":
        return requantize(gemmlowp.times_inverse_root(steps * 128, square), 1, 0, "up", dtype, 128)
    return requantize(gemmlowp.times_inverse_root(steps, square, 7), 1, 0, "up", dtype)


def _local_response_normalization(call: Call) -> Value:
    options = call.options("LocalResponseNormalization")
    size = 2 * options.radius + 1
    attributes = {"alpha": options.alpha * size, "beta": options.beta, "bias": options.bias}
    normalised = call[0].transpose(0, 3, 1, 2).apply("LRN", size=size, **attributes)
    return normalised.transpose(0, 2, 3, 1)


TRANSLATORS: dict[str, Translator] = {
    "L2_NORMALIZATION": _l2_normalization,
    "LOCAL_RESPONSE_NORMALIZATION": _local_response_normalization,
    "LOG_SOFTMAX": _log_softmax,
    "SOFTMAX": _softmax,
}
