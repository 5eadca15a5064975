"""The sliding windows of convolutions and pools, over tensors with channels last."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from deploykit.errors import Unsupported
from deploykit.frontend.tflite.builder import Value
from deploykit.frontend.tflite.schema import name_of

Widths = tuple[int | Value, int | Value]


@dataclass(frozen=True)
class Window:
    kernel: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    is_padded: bool
    """TensorFlow's SAME: a result for each stride that starts within the input."""

    @staticmethod
    def of(options: Any, kernel: Sequence[int]) -> "Window":
        letters = "DHW"[-len(kernel) :]
        strides = [getattr(options, f"stride{letter}") for letter in letters]
        dilations = [getattr(options, f"dilation{letter}Factor", 1) for letter in letters]
        if min(*kernel, *strides, *dilations) < 1:
            raise Unsupported("its window, strides and dilations must be positive")
        return Window(kernel, strides, dilations, name_of("Padding", options.padding) == "SAME")

    def span(self, axis: int) -> int:
        return (self.kernel[axis] - 1) * self.dilations[axis] + 1

    def padding(self, axis: int, size: int | Value) -> Widths:
        span, stride = self.span(axis), self.strides[axis]
        if not self.is_padded:
            return 0, 0
        total: int | Value = span - 1
        if stride > 1:
            total = (size + (stride - 1)) // stride * stride + (span - stride) - size
            total = max(total, 0) if isinstance(total, int) else total.apply("Max", 0)
        return total // 2, total - total // 2

    def paddings(self, x: Value) -> list[Widths]:
        return [self.padding(axis, x.size(axis + 1)) for axis in range(len(self.kernel))]

    def padded(self, x: Value, fill: object = 0) -> Value:
        return x.pad([(0, 0), *self.paddings(x), (0, 0)], fill)

    def slide(self, op_type: str, x: Value, *operands: Value | None, **attributes: Any) -> Value:
        """Applies one of ONNX's convolutions or pools, which take channels first."""
        rank, paddings = len(self.kernel), self.paddings(x)
        pads = [pair[side] for side in (0, 1) for pair in paddings]
        if all(isinstance(width, int) for width in pads):
            attributes["pads"] = pads
        else:
            attributes["auto_pad"] = "SAME_UPPER"
        if max(self.dilations) > 1:
            attributes["dilations"] = self.dilations
        result = x.transpose(0, rank + 1, *range(1, rank + 1)).apply(
            op_type, *operands, kernel_shape=self.kernel, strides=self.strides, **attributes
        )
        return result.transpose(0, *range(2, rank + 2), 1)

    def spread(self, x: Value, filters: Value, margins: Sequence[Widths]) -> Value:
        """ONNX's ConvTranspose. `margins` are added to all that it reaches, or cut if negative."""
        rank = len(self.kernel)
        sums = x.transpose(0, rank + 1, *range(1, rank + 1)).apply(
            "ConvTranspose", filters, strides=self.strides, dilations=self.dilations
        )
        return sums.transpose(0, *range(2, rank + 2), 1).pad([(0, 0), *margins, (0, 0)])
