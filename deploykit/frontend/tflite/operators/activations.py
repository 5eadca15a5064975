"""Functions of one value, and conversions between types."""

import math
from collections.abc import Callable

import numpy as np

from deploykit.data.tensors import DLPACK_CODES, is_float
from deploykit.errors import Unsupported
from deploykit.frontend import graphs
from deploykit.frontend.tflite import fixed_point, floats
from deploykit.frontend.tflite.builder import Value
from deploykit.frontend.tflite.call import Call, Complex, Operand, Translator
from deploykit.frontend.tflite.fixed_point import ACTIVATION_RANGES, centred, rescale, rescale_to
from deploykit.frontend.tflite.tabulation import tabulated

_SAME_IN_ONNX = {
    "ABS": "Abs",
    "CEIL": "Ceil",
    "COS": "Cos",
    "ELU": "Elu",
    "EXP": "Exp",
    "FLOOR": "Floor",
    "HARD_SWISH": "HardSwish",
    "LOG": "Log",
    "LOGICAL_NOT": "Not",
    "LOGISTIC": "Sigmoid",
    "NEG": "Neg",
    "ROUND": "Round",
    "SIGN": "Sign",
    "SIN": "Sin",
    "SQRT": "Sqrt",
    "TANH": "Tanh",
}


def activated(x: Value, activation: str) -> Value:
    """A fused activation, on values that are not quantized."""
    if activation == "NONE":
        return x
    if activation == "TANH":
        return x.apply("Tanh")
    if activation not in ACTIVATION_RANGES:
        raise Unsupported(f"its fused activation {activation} is not supported")
    low, high = ACTIVATION_RANGES[activation]
    if high == math.inf:
        return x.apply("Relu") if x.dtype == "float32" else x.apply("Max", 0)
    return x.clip(low, high)


def clamped(x: Value, activation: str, may_be_infinite: bool = True) -> Value:
    """For the operators in which LiteRT can only clamp, and would ignore another activation.

    Where the activation sets no limit, the largest float is one.
    """
    if activation not in ACTIVATION_RANGES:
        raise Unsupported(f"its fused activation {activation} is not supported")
    if may_be_infinite and activation == "NONE":
        return floats.finite(x)
    if may_be_infinite and activation == "RELU" and is_float(x.dtype):
        x = x.clip(None, floats.largest(x.dtype))
    return activated(x, activation)


def _of_one_value(formula: Callable[[Call, Value], Value]) -> Translator:
    def translate(call: Call) -> Value:
        is_quantized = call.tensor(0).is_quantized and call[0].dtype != "int32"
        return tabulated(call) if is_quantized else formula(call, call[0])

    return translate


def _gelu(call: Call, x: Value) -> Value:
    return x.apply("Gelu", approximate="tanh" if call.options("Gelu").approximate else "none")


def _relu(call: Call) -> Value:
    source = call.tensor(0)
    if is_float(source.dtype):
        return activated(call[0], call.kind)
    if not source.is_quantized:
        return activated(call[0].cast("int64"), call.kind).cast(source.dtype)
    ratio = float(source.scale) / float(call.result.scale)
    return rescale_to(centred(call[0], source), ratio, call.result, call.kind)


def _leaky_relu(call: Call) -> Value:
    source, alpha = call.tensor(0), call.options("LeakyRelu").alpha
    if not source.is_quantized:
        return call[0].apply("LeakyRelu", alpha=alpha)
    if source.dtype != "int16":
        return tabulated(call)
    steps = centred(call[0], source)
    return _by_sign(call, steps, steps, abs(alpha), is_negated=alpha < 0)


def _prelu(call: Call) -> Value:
    source, slopes = call.tensor(0), call.tensor(1)
    if not source.is_quantized:
        if call[1].rank <= call[0].rank:
            return call[0].apply("PRelu", call[1])
        return (call[0] < 0).select(call[0] * call[1], call[0])
    steps = centred(call[0], source)
    return _by_sign(call, steps, steps * centred(call[1], slopes), float(slopes.scale))


def _by_sign(
    call: Call, steps: Value, if_negative: Value, factor: float, is_negated: bool = False
) -> Value:
    result, scale = call.result, float(call.tensor(0).scale)
    positive = rescale(steps, scale / float(result.scale))
    negative = rescale(if_negative, scale * factor / float(result.scale))
    chosen = (steps < 0).select(-negative if is_negated else negative, positive)
    return fixed_point.requantize(chosen, 1, 0, "up", result.dtype, result.zero_point)


def _quantize(call: Call) -> Value:
    source, result, x = call.tensor(0), call.result, call[0]
    if not result.is_quantized or not (source.is_quantized or x.dtype == "float32"):
        raise call.unsupported_types()
    if source.is_quantized:
        return rescale_to(centred(x, source), float(source.scale) / float(result.scale), result)
    zero_points = fixed_point.per_axis(result.zero_points, result, x)
    low, high = (limit - zero_points for limit in result.limits)
    scaled = x / fixed_point.per_axis(result.scales, result, x)
    steps = fixed_point.rounded(scaled, low, high, call.context.is_exact(source))
    codes = (steps + zero_points).cast(result.dtype)
    is_usual = result.scales.size == 1 and 2.0**-60 <= result.scale <= 2.0**60
    if result.dtype not in ("int8", "uint8") or not is_usual:
        return codes
    return call.builder.offer_shortcut(
        codes,
        "QuantizeFloats",
        [x],
        scale=float(result.scale),
        zero_point=result.zero_point,
        low=result.limits[0],
        high=result.limits[1],
        rounding="away",
        nan=result.zero_point,
        to=graphs.element_type(result.dtype),
    )


def _fake_quant(call: Call) -> Value:
    options = call.options("FakeQuant")
    if not (options.min <= 0 <= options.max > options.min and 1 <= options.numBits <= 16):
        raise Unsupported("its range must hold zero, in 1 to 16 bits")
    top = np.float32(2**options.numBits - 1)
    scale = (np.float32(options.max) - np.float32(options.min)) / top
    zero_point = np.float32(
        fixed_point.round_away(np.clip(-np.float32(options.min) / scale, 0, top))
    )
    low, high = -zero_point * scale, (top - zero_point) * scale
    scaled = (floats.without_nan(call[0], low).clip(low, high) - low) * (1 / scale)
    return fixed_point.rounded(scaled, 0, top, False).cast("float32") * scale + low


def _cast(call: Call) -> Operand:
    operand, dtype = call.operands[0], call.result.dtype
    if isinstance(operand, Complex) and dtype == "complex64":
        return operand
    x = operand.real if isinstance(operand, Complex) else call[0]
    if dtype == "complex64":
        return Complex(x.cast("float32"), call.builder.full(x.sizes(), x.like(0).cast("float32")))
    if dtype not in DLPACK_CODES:
        raise call.unsupported_types()
    if is_float(x.dtype) and "int" in dtype:
        return floats.saturated(x, dtype, call.result.limits)
    if call.result.is_packed:
        raise call.unsupported_types()
    return x.cast(dtype)


def _bit_cast(call: Call) -> Value:
    """Between widths, the first element holds the lowest bits, as it does for LiteRT."""
    x, dtype = call[0], call.result.dtype
    if "int" not in x.dtype or "int" not in dtype:
        raise call.unsupported_types()
    source_bits, bits = (8 * np.dtype(each).itemsize for each in (x.dtype, dtype))
    if source_bits == bits:
        return x.cast(dtype)
    unsigned = x.cast(f"uint{source_bits}").cast("uint64")
    shifts = np.arange(0, max(source_bits, bits), min(source_bits, bits))
    if source_bits > bits:
        return unsigned.unsqueeze(-1).apply("BitShift", shifts, direction="RIGHT").cast(dtype)
    moved = unsigned.apply("BitShift", shifts, direction="LEFT")
    total = moved.take(0, -1)
    for position in range(1, len(shifts)):
        total = total.apply("BitwiseOr", moved.take(position, -1))
    return total.cast(dtype)


TRANSLATORS: dict[str, Translator] = {
    **dict.fromkeys(
        _SAME_IN_ONNX, _of_one_value(lambda call, x: x.apply(_SAME_IN_ONNX[call.kind]))
    ),
    **dict.fromkeys(ACTIVATION_RANGES.keys() - {"NONE"}, _relu),
    "BITCAST": _bit_cast,
    "CAST": _cast,
    "DENSIFY": lambda call: call[0],
    "DEQUANTIZE": lambda call: fixed_point.dequantized(call[0], call.tensor(0)),
    "FAKE_QUANT": _fake_quant,
    "GELU": _of_one_value(_gelu),
    "LEAKY_RELU": _leaky_relu,
    "PRELU": _prelu,
    "QUANTIZE": _quantize,
    "RSQRT": _of_one_value(lambda call, x: x.apply("Sqrt").apply("Reciprocal")),
    "SQUARE": _of_one_value(lambda call, x: x * x),
}
