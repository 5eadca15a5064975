"""Reductions along axes, running sums, and the places of the largest values."""

import math

from deploykit.data.tensors import is_float
from deploykit.errors import Unsupported
from deploykit.frontend.tflite import fixed_point, floats, gemmlowp
from deploykit.frontend.tflite.builder import Value
from deploykit.frontend.tflite.call import Call, Translator, normalised_axis
from deploykit.frontend.tflite.operators.arithmetic import widened

_KINDS = {
    "MEAN": "Mean",
    "REDUCE_ALL": "Min",
    "REDUCE_ANY": "Max",
    "REDUCE_MAX": "Max",
    "REDUCE_MIN": "Min",
    "REDUCE_PROD": "Prod",
    "SUM": "Sum",
}


def _reduce(call: Call) -> Value:
    x, kind, keep = call[0], _KINDS[call.kind], call.options("Reducer").keepDims
    axes = sorted({normalised_axis(axis, x.rank) for axis in call.integers(1)} if x.rank else ())
    if call.tensor(0).is_quantized and kind in ("Mean", "Sum"):
        return _quantized_sum(call, axes, keep)
    if call.tensor(0).is_quantized and kind == "Prod":
        raise call.unsupported_types()
    if kind == "Mean" and not is_float(x.dtype):
        total = x.cast("int64").reduce("Sum", axes, keep)
        return (total / math.prod(map(x.size, axes))).cast(x.dtype)
    if kind in ("Max", "Min") and is_float(x.dtype):
        # LiteRT starts from the furthest finite float, and compares each element with what it has.
        start = floats.largest(x.dtype) * (-1 if kind == "Max" else 1)
        return floats.without_nan(x, start).reduce(kind, axes, keep).apply(kind, start)
    return widened(x).reduce(kind, axes, keep).cast(x.dtype)


def _quantized_sum(call: Call, axes: list[int], keep: bool) -> Value:
    source, result = call.tensor(0), call.result
    total = fixed_point.centred(call[0], source).reduce("Sum", axes, keep)
    multiplier, exponent = fixed_point.quantize_multiplier(
        float(source.scale) / float(result.scale)
    )
    if call.kind == "SUM":
        return fixed_point.multiply(total, multiplier, exponent, result.dtype, result.zero_point)
    # The multiplier is divided by the count, after it has been given as many more bits.
    count = total.like(math.prod(map(call[0].size, axes))).cast("int32").apply("Max", 1)
    extra = (gemmlowp.bit_length(count) - 1).apply("Min", 31 + int(exponent))
    share = gemmlowp.power_of_two(extra).cast("int64") * multiplier / count.cast("int64")
    raised = total * gemmlowp.power_of_two(int(exponent) - extra)
    shift = (extra - int(exponent)).apply("Max", 0) + 31
    return fixed_point.requantize(
        raised, share.cast("int32"), shift, "twice", result.dtype, result.zero_point
    )


def _arg_extreme(call: Call) -> Value:
    axis = normalised_axis(call.integers(1)[0], call[0].rank)
    op_type, last = ("ArgMax", -math.inf) if call.kind == "ARG_MAX" else ("ArgMin", math.inf)
    is_byte = call[0].dtype in ("int8", "uint8")
    x = floats.without_nan(call[0] if is_byte else widened(call[0]), last)
    return x.apply(op_type, axis=axis, keepdims=0).cast(call.result.dtype)


def _top_k(call: Call) -> list[Value]:
    count = call[1].cast("int64").reshape(1)
    x = widened(call[0])
    values, indices = call.builder.node("TopK", [floats.without_nan(x, -math.inf), count], 2)
    if is_float(x.dtype):
        # A NaN comes last, and is still a NaN.
        values = x.apply("GatherElements", indices, axis=-1)
    return [values.cast(call[0].dtype), indices.cast(call.operator.outputs[1].dtype)]


def _cumulative_sum(call: Call) -> Value:
    if call.tensor(0).is_quantized:
        raise Unsupported("LiteRT has no kernel for it on quantized values")
    options, axis = call.options("Cumsum"), call.builder.constant(call.integers(1)[0], "int64")
    flags = {"exclusive": int(options.exclusive), "reverse": int(options.reverse)}
    return call[0].apply("CumSum", axis, **flags)


TRANSLATORS: dict[str, Translator] = {
    **dict.fromkeys(_KINDS, _reduce),
    "ARG_MAX": _arg_extreme,
    "ARG_MIN": _arg_extreme,
    "CUMSUM": _cumulative_sum,
    "TOPK_V2": _top_k,
}
