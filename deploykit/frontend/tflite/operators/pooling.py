"""Pools over two dimensions."""

import math

import numpy as np

from deploykit.frontend.tflite import fixed_point, floats
from deploykit.frontend.tflite.builder import Value
from deploykit.frontend.tflite.call import Call, Translator
from deploykit.frontend.tflite.operators import products
from deploykit.frontend.tflite.operators.activations import clamped
from deploykit.frontend.tflite.operators.windows import Window

_SPATIAL_AXES = (1, 2)


def _window(call: Call) -> Window:
    options = call.options("Pool2D")
    return Window.of(options, [options.filterHeight, options.filterWidth])


def _activated(call: Call, x: Value) -> Value:
    if not call.result.is_quantized:
        return clamped(x, call.activation, not call.is_moderate).cast(call.result.dtype)
    limits = fixed_point.activation_limits(call.activation, call.result)
    if limits != fixed_point.limits_of(call.result.dtype):
        x = x.cast("int32").clip(*limits)
    return x.cast(call.result.dtype)


def _max_pool(call: Call) -> Value:
    # ONNX pools no int16, and a float32 holds every one.
    x = call[0].cast("float32") if call[0].dtype == "int16" else call[0]
    if not call.is_moderate:
        x = floats.without_nan(x, -floats.largest(x.dtype))
    return _activated(call, _window(call).slide("MaxPool", x))


def _average_pool(call: Call) -> Value:
    """The padding is not counted. Quantized values are averaged as they are stored."""
    x, window = call[0], _window(call)
    if x.dtype == "float32":
        return _activated(call, window.slide("AveragePool", x))
    sums, counts = _sums(x, window), _counts(x, window)
    half = counts / 2
    return _activated(call, (sums + (sums > 0).select(half, -half)) / counts)


def _sums(x: Value, window: Window) -> Value:
    if list(x.shape[1:3]) == list(window.kernel) and window.paddings(x) == [(0, 0)] * 2:
        return x.cast("int32").reduce("Sum", _SPATIAL_AXES)
    channels = x.fixed(3)
    ones = np.ones((channels, 1, *window.kernel), "uint8" if x.dtype == "uint8" else "int8")

    def summed(part: Value) -> Value:
        return window.slide("ConvInteger", part, x.builder.constant(ones), group=channels)

    return products.by_bytes(summed, x, "int32") if x.dtype == "int16" else summed(x)


def _counts(x: Value, window: Window) -> Value:
    """How many elements of the input are in each window."""
    builder, paddings = x.builder, window.paddings(x)
    if paddings == [(0, 0)] * 2:
        return builder.constant(math.prod(window.kernel), "int32")
    lengths = []
    for axis, (before, _) in enumerate(paddings):
        size, stride = x.size(axis + 1), window.strides[axis]
        starts = builder.arange((size + (stride - 1)) // stride) * stride - before
        ends = (starts + window.kernel[axis]).apply("Min", size)
        lengths.append((ends - starts.apply("Max", 0)).cast("int32"))
    return lengths[0].reshape(-1, 1, 1) * lengths[1].reshape(-1, 1)


def _l2_pool(call: Call) -> Value:
    return _activated(call, _window(call).slide("AveragePool", call[0] * call[0]).apply("Sqrt"))


TRANSLATORS: dict[str, Translator] = {
    "AVERAGE_POOL_2D": _average_pool,
    "L2_POOL_2D": _l2_pool,
    "MAX_POOL_2D": _max_pool,
}
