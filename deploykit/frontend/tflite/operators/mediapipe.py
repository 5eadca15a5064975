"""MediaPipe's custom operators, whose options are the bytes of a C structure."""

import itertools
import math
import struct

import numpy as np

from deploykit.errors import Unsupported
from deploykit.frontend.tflite import floats
from deploykit.frontend.tflite.builder import Value
from deploykit.frontend.tflite.call import Call, Translator
from deploykit.frontend.tflite.operators.activations import clamped
from deploykit.frontend.tflite.operators.windows import Window
from deploykit.frontend.tflite.schema import name_of

INDEX_EXCESS = 0.1
"""An index is a float, with this added so that no rounding takes it below its whole number."""

_SAME, _VALID = 1, 2
_LARGEST_WINDOW = 1024


def transposed_window(options: bytes, kernel: list[int]) -> Window:
    """From TfLiteTransposeConvParams."""
    padding, stride_width, stride_height = _fields(options, 3)
    return _window(padding, kernel, [stride_height, stride_width])


def pool_window(options: bytes) -> tuple[Window, int]:
    """From TfLitePoolParams, with the number of its fused activation."""
    padding, stride_width, stride_height, width, height, activation = _fields(options, 6)
    if width * height > _LARGEST_WINDOW:
        raise Unsupported(f"its window has more than {_LARGEST_WINDOW:,} elements")
    return _window(padding, [height, width], [stride_height, stride_width]), activation


def _fields(options: bytes, count: int) -> tuple[int, ...]:
    if len(options) < 4 * count:
        raise Unsupported("its options are damaged or incomplete")
    return struct.unpack_from(f"<{count}i", options)


def _window(padding: int, kernel: list[int], strides: list[int]) -> Window:
    if padding not in (_SAME, _VALID) or min(*kernel, *strides) < 1:
        raise Unsupported("it needs SAME or VALID padding, and a positive window and strides")
    return Window(kernel, strides, [1, 1], padding == _SAME)


def _image(call: Call, index: int) -> Value:
    if call[index].dtype != "float32" or call[index].rank != 4:
        raise Unsupported(f"its input {index} must be a float32 with 4 axes")
    return call[index]


def _transposed_convolution(call: Call) -> Value:
    x, filters = _image(call, 0), _image(call, 1)
    window = transposed_window(call.operator.options, [filters.fixed(1), filters.fixed(2)])
    # What it cuts off is what a convolution of its input would pad, unlike in TRANSPOSE_CONV.
    margins = [(0 - before, 0 - after) for before, after in window.paddings(x)]
    return window.spread(x, filters.transpose(3, 0, 1, 2), margins) + call[2]


def _max_pool_with_indices(call: Call) -> list[Value]:
    """An index counts along the rows of its window."""
    window, activation = pool_window(call.operator.options)
    lowest = -floats.largest("float32")
    x = floats.without_nan(_image(call, 0), lowest)
    largest = window.slide("MaxPool", x)
    padded, elements = window.padded(x, -math.inf), []
    for offsets in itertools.product(*map(range, window.kernel)):
        element = padded
        for axis, (start, stride) in enumerate(zip(offsets, window.strides, strict=True), 1):
            end = (largest.size(axis) - 1) * stride + start + 1
            element = element.cut(axis, start, end, stride)
        elements.append(element.unsqueeze(4))
    indices = call.builder.concat(elements, 4).apply("ArgMax", axis=4, keepdims=0)
    result = clamped(largest, name_of("ActivationFunctionType", activation))
    return [result, indices.cast("float32") + INDEX_EXCESS]


def _max_unpool(call: Call) -> Value:
    x, indices = _image(call, 0), _image(call, 1)
    window, _ = pool_window(call.operator.options)
    if window.strides != window.kernel:
        raise Unsupported("its strides must be those of its window")
    rows, columns = window.kernel
    places = np.arange(rows * columns).reshape(rows, 1, columns, 1)
    is_largest = indices.cast("int32").unsqueeze(2, 4).equals(places)
    blocks = is_largest.select(x.unsqueeze(2, 4), 0)
    return blocks.reshape(x.size(0), x.size(1) * rows, x.size(2) * columns, x.size(3))


TRANSLATORS: dict[str, Translator] = {
    "Convolution2DTransposeBias": _transposed_convolution,
    "MaxPoolingWithArgmax2D": _max_pool_with_indices,
    "MaxUnpooling2D": _max_unpool,
}
