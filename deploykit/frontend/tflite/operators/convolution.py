"""Convolutions: dense, depthwise and transposed, in two dimensions and in three."""

from dataclasses import dataclass, replace

import numpy as np

from deploykit.errors import Unsupported
from deploykit.frontend.tflite.builder import Value
from deploykit.frontend.tflite.call import Call, Translator
from deploykit.frontend.tflite.file import Tensor
from deploykit.frontend.tflite.fixed_point import rescale_to
from deploykit.frontend.tflite.operators import products
from deploykit.frontend.tflite.operators.activations import clamped
from deploykit.frontend.tflite.operators.windows import Window


@dataclass(frozen=True)
class _Convolution:
    call: Call
    source: Tensor
    filters: Value
    """In ONNX's order."""
    window: Window
    groups: int
    bias: Value | None
    is_asymmetric: bool
    """How LiteRT quantizes a float input, if the filters are quantized."""

    def of(self, x: Value) -> Value:
        if products.is_hybrid(x, self.filters):
            return self.finished(self._hybrid(x))
        if x.dtype == "float32":
            return self.finished(self.window.slide("Conv", x, self.filters, group=self.groups))
        if x.dtype not in ("int8", "uint8", "int16") or self.filters.dtype not in ("int8", "uint8"):
            raise self.call.unsupported_types()
        return self._quantized(x)

    def finished(self, sums: Value) -> Value:
        sums = sums + self.bias if self.bias else sums
        return clamped(sums, self.call.activation, may_be_infinite=not self.call.is_moderate)

    def _quantized(self, x: Value) -> Value:
        weights, result = self.call.tensor(1), self.call.result
        # LiteRT takes signed filters to be symmetric.
        is_unsigned = self.filters.dtype == "uint8"
        filters_zero = products.zero_point_of(self.filters, weights) if is_unsigned else None

        def product(part: Value, zero: Value | None) -> Value:
            operands = self.filters, zero, filters_zero
            return self.window.slide("ConvInteger", part, *operands, group=self.groups)

        sums = products.accumulated(
            product, x, self.source, products.accumulator_type(self.call, self.bias)
        )
        scales = products.channel_scales(weights, self.filters.fixed(0))
        ratio = float(self.source.scale) * scales.astype(np.float64) / float(result.scale)
        sums = sums + self.bias.cast(sums.dtype) if self.bias else sums
        return rescale_to(sums, ratio, result, self.call.activation)

    def _hybrid(self, x: Value) -> Value:
        filters, window = self.filters.cast("int8"), self.window
        if self.is_asymmetric:
            # Each sample has its own zero point, which a padding of real zeros becomes.
            x, window = window.padded(x), replace(window, is_padded=False)
        samples = products.quantize_dynamically(x, list(range(1, x.rank)), self.is_asymmetric)
        sums = window.slide("ConvInteger", samples.steps, filters, group=self.groups)
        filter_sums = filters.cast("int32").reduce("Sum", range(1, x.rank), keep=False)
        scales = products.channel_scales(self.call.tensor(1), filters.fixed(0))
        return samples.real(sums, filter_sums, scales)


def _spatial_sizes(filters: Value) -> list[int]:
    return [filters.fixed(axis) for axis in range(2, filters.rank)]


def _bias(call: Call, index: int) -> Value | None:
    return call[index] if call.has(index) and 0 not in call[index].shape else None


def _plain(call: Call, filters: Value, table: str, is_asymmetric: bool) -> Value:
    x = call[0]
    groups, left_over = divmod(x.fixed(-1), max(1, filters.fixed(1)))
    if left_over or not groups or filters.fixed(0) % groups or x.rank != filters.rank:
        raise Unsupported("its filters do not suit its input")
    window = Window.of(call.options(table), _spatial_sizes(filters))
    source, bias = call.tensor(0), _bias(call, 2)
    return _Convolution(call, source, filters, window, groups, bias, is_asymmetric).of(x)


def _conv_2d(call: Call) -> Value:
    call[0].refine((None, None, None, call[1].fixed(3)))
    is_per_channel = len(np.unique(call.tensor(1).scales)) > 1
    is_grouped = call[0].shape[-1] != call[1].fixed(3)
    return _plain(call, call[1].transpose(0, 3, 1, 2), "Conv2D", is_per_channel or is_grouped)


def _depthwise_conv_2d(call: Call) -> Value:
    if multiplier := call.options("DepthwiseConv2D").depthMultiplier:
        call[0].refine((None, None, None, call[1].fixed(3) // multiplier))
    return _plain(call, call[1].transpose(3, 0, 1, 2), "DepthwiseConv2D", True)


def _conv_3d(call: Call) -> Value:
    return _plain(call, call[1].transpose(4, 3, 0, 1, 2), "Conv3D", False)


def _transposed(call: Call) -> Value:
    """The gradient of a convolution whose input has the shape that the first operand gives."""
    x, rank = call[2], call[2].rank - 2
    if rank == 2:
        filters, options = call[1].transpose(0, 3, 1, 2), call.options("TransposeConv")
    else:
        filters, options = call[1].transpose(3, 4, 0, 1, 2), call.options("Conv3D")
    window = Window.of(options, _spatial_sizes(filters))
    unit = replace(window, strides=[1] * rank, is_padded=False)
    convolution = _Convolution(call, call.tensor(2), filters, unit, 1, _bias(call, 3), True)
    sizes = call.entries(0)[1:-1]
    # What to add to each side of all that the windows reach, or to cut off if it is negative.
    margins = []
    for axis, size in enumerate(sizes):
        reach = (x.size(axis + 1) - 1) * window.strides[axis] + window.span(axis)
        before = window.padding(axis, size)[0]
        margins.append((0 - before, size - reach + before))
    if x.dtype == filters.dtype == "float32":
        by_input = filters.transpose(1, 0, *range(2, rank + 2))
        return convolution.finished(window.spread(x, by_input, margins))
    # ONNX has no transposed convolution of integers, so zeros go between the elements.
    zero = call.tensor(2).zero_point if x.dtype != "float32" else 0
    widths = []
    for axis, (before, after) in enumerate(margins):
        x = _spread(x, axis + 1, window.strides[axis], zero)
        filters = filters.take(np.arange(window.kernel[axis])[::-1], axis + 2)
        widths.append(
            (before + (window.span(axis) - 1), after + (window.span(axis) - window.strides[axis]))
        )
    return replace(convolution, filters=filters).of(x.pad([(0, 0), *widths, (0, 0)], zero))


def _spread(x: Value, axis: int, stride: int, fill: int) -> Value:
    """Each element along the axis is followed by `stride - 1` of `fill`."""
    sizes = [x.size(each) * (stride if each == axis else 1) for each in range(x.rank)]
    widths = [(0, stride - 1 if each == axis + 1 else 0) for each in range(x.rank + 1)]
    return x.unsqueeze(axis + 1).pad(widths, fill).reshape(*sizes)


TRANSLATORS: dict[str, Translator] = {
    "CONV_2D": _conv_2d,
    "CONV_3D": _conv_3d,
    "CONV_3D_TRANSPOSE": _transposed,
    "DEPTHWISE_CONV_2D": _depthwise_conv_2d,
    "TRANSPOSE_CONV": _transposed,
}
