"""Fully connected layers, and products of matrices."""

import math

import numpy as np

from deploykit.data.tensors import Array
from deploykit.errors import Unsupported
from deploykit.frontend.tflite import fixed_point
from deploykit.frontend.tflite.builder import Value
from deploykit.frontend.tflite.call import Call, Translator
from deploykit.frontend.tflite.file import Tensor
from deploykit.frontend.tflite.operators import products
from deploykit.frontend.tflite.operators.activations import activated, clamped


def _fully_connected(call: Call) -> Value:
    x, weights, options = call[0], call[1], call.options("FullyConnected")
    if options.weightsFormat or weights.rank != 2:
        raise Unsupported("its weights are not a plain matrix")
    if not options.keepNumDims:
        x = _as_rows(x, weights.fixed(1))
    bias = call[2] if call.has(2) and 0 not in call[2].shape else None
    if x.dtype == "float32":
        sums = products.linear(x, weights, call.tensor(1), options.asymmetricQuantizeInputs)
        sums = sums + bias if bias else sums
        if products.is_hybrid(x, weights):
            return activated(sums, call.activation)
        return clamped(sums, call.activation, may_be_infinite=not call.is_moderate)
    source, result = call.tensor(0), call.result
    wide = products.accumulator_type(call, bias)
    sums = products.integer_linear(x, source, weights, call.tensor(1), wide)
    sums = sums + bias.cast(sums.dtype) if bias else sums
    scales = products.channel_scales(call.tensor(1), weights.fixed(0)).astype(np.float64)
    ratios = float(source.scale) * scales / float(result.scale)
    if call.tensor(1).is_sparse or weights.dtype == "int16":
        return fixed_point.rescale_to(sums, ratios, result, call.activation)
    return _scaled_as_by_float64(sums, ratios, result, call.activation)


def _as_rows(x: Value, depth: int) -> Value:
    if x.rank == 2 and x.shape[1] == depth:
        return x
    if (
        x.rank > 1
        and None not in x.shape[1:]
        and math.prod(map(x.fixed, range(1, x.rank))) == depth
    ):
        return x.reshape(x.size(0), depth)
    return x.reshape(-1, depth)


def _scaled_as_by_float64(sums: Value, ratios: Array, result: Tensor, activation: str) -> Value:
    """This kernel of LiteRT rounds a float64 product. For bytes, a multiplier can do the same."""
    limits = fixed_point.activation_limits(activation, result)
    low, high = (limit - result.zero_point for limit in limits)
    if result.dtype in ("int8", "uint8") and sums.dtype == "int32":
        found = [_equal_multiplier(float(ratio), max(-low, high)) for ratio in ratios.flat]
        if None not in found:
            multipliers, shifts = np.array(found).T
            return fixed_point.requantize(
                sums, multipliers, shifts, "away", result.dtype, result.zero_point, limits
            )
    steps = fixed_point.rounded(sums.cast("float64") * ratios, low, high, is_exact=True)
    return (steps + result.zero_point).cast(result.dtype)


def _equal_multiplier(ratio: float, largest: int) -> tuple[int, int] | None:
    """A multiplier and a shift that give round(sum * ratio) for every int32, up to `largest`.

    Both functions rise with the sum and are odd, so it is enough that they agree around each step.
    """
    if ratio < 2.0**-32:
        return 0, 31
    if ratio >= 2.0**20:
        return None
    steps = np.floor((np.arange(largest + 1) + 0.5) / ratio)
    sums = np.clip(steps[:, None] + [-1, 0, 1, 2], 0, 2**31).astype(np.int64)
    expected = np.minimum(fixed_point.round_away(sums * ratio), largest)
    fraction, exponent = math.frexp(ratio)
    nearest, shift = round(fraction * 2**31), 31 - exponent
    for multiplier in (nearest, nearest + 1, nearest - 1):
        actual = np.minimum((sums * multiplier + (1 << shift >> 1)) >> shift, largest)
        if multiplier < 2**31 and np.array_equal(actual, expected):
            return multiplier, shift
    return None


def _batch_matmul(call: Call) -> Value:
    options = call.options("BatchMatMul")
    a, b = _swapped_if(options.adjX, call[0]), _swapped_if(options.adjY, call[1])
    first, second, result = call.tensor(0), call.tensor(1), call.result
    if a.dtype == b.dtype == "float32":
        return a @ b
    if result.dtype == "int32":
        if any(tensor.is_quantized and tensor.zero_point for tensor in (first, second)):
            raise Unsupported("with an int32 result, its operands' zero points must be 0")
        return a.apply("MatMulInteger", b)
    scales = _column_scales(second, b, options.adjY)
    if products.is_hybrid(a, b):
        rows = products.quantize_dynamically(a, [-1], options.asymmetricQuantizeInputs)
        sums = rows.steps.apply("MatMulInteger", b)
        return rows.real(sums, b.cast("int32").reduce("Sum", [-2]), scales)
    ratios = float(first.scale) * scales.astype(np.float64) / float(result.scale)
    sums = products.integer_product(a, first, b, second, "int64")
    return fixed_point.rescale_to(sums, ratios, result)


def _column_scales(tensor: Tensor, matrix: Value, is_adjoint: bool) -> Array:
    if tensor.scales.size > 1 and tensor.quantized_axis == matrix.rank - 1 - is_adjoint:
        return products.channel_scales(tensor, matrix.fixed(-1))
    return np.asarray(tensor.scale)


def _swapped_if(is_adjoint: bool, x: Value) -> Value:
    return x.transpose(*range(x.rank - 2), x.rank - 1, x.rank - 2) if is_adjoint else x


TRANSLATORS: dict[str, Translator] = {
    "BATCH_MATMUL": _batch_matmul,
    "FULLY_CONNECTED": _fully_connected,
}
