"""What convolutions and matmuls share: sums of integer products, and dynamic-range quantization."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from deploykit.data.tensors import Array
from deploykit.errors import Unsupported
from deploykit.frontend.tflite import fixed_point
from deploykit.frontend.tflite.builder import Value
from deploykit.frontend.tflite.call import Call
from deploykit.frontend.tflite.file import Tensor
from deploykit.frontend.tflite.schema import name_of

ByteProduct = Callable[[Value, Value | None], Value]
"""From bytes and their zero point to sums of int32."""


def zero_point_of(x: Value, tensor: Tensor) -> Value | None:
    """As an operand of ConvInteger or MatMulInteger."""
    if (tensor.zero_points != tensor.zero_point).any():
        raise Unsupported(f"'{tensor.name}' has a zero point for each channel")
    low, high = fixed_point.limits_of(x.dtype)
    if not low <= tensor.zero_point <= high:
        raise Unsupported(f"the zero point of '{tensor.name}' is not an {x.dtype}")
    return x.like(tensor.zero_point) if tensor.zero_point else None


def accumulated(product: ByteProduct, x: Value, tensor: Tensor, wide: str = "int64") -> Value:
    """An int16 is multiplied a byte at a time, and summed as `wide`."""
    if x.dtype != "int16":
        return product(x, zero_point_of(x, tensor))
    if tensor.zero_point:
        raise Unsupported(f"'{tensor.name}' is an int16 with a zero point")
    return by_bytes(lambda part: product(part, None), x, wide)


def by_bytes(linear_map: Callable[[Value], Value], x: Value, wide: str) -> Value:
    """Applies a map that takes only bytes to an int16."""
    whole = x.cast("int32")
    low = whole.apply("BitwiseAnd", 255)
    high = ((whole - low) / 256).cast("int8")
    return linear_map(high).cast(wide) * 256 + linear_map(low.cast("uint8")).cast(wide)


def accumulator_type(call: Call, bias: Value | None) -> str:
    """For int16 activations."""
    declared = name_of("TensorType", getattr(call.operator.options, "quantizedBiasType", 0))
    is_narrow = bias.dtype == "int32" if bias else declared == "INT32"
    return "int32" if is_narrow else "int64"


def channel_scales(weights: Tensor, count: int) -> Array:
    if weights.scales.size not in (1, count):
        raise Unsupported(f"'{weights.name}' needs 1 or {count} scales")
    return weights.scales if weights.scales.size > 1 else np.asarray(weights.scales[0])


def is_hybrid(x: Value, weights: Value) -> bool:
    return x.dtype == "float32" and weights.dtype in ("int8", "uint8")


@dataclass(frozen=True)
class DynamicallyQuantized:
    """Floats as int8, with a scale and a zero point for each row."""

    steps: Value
    scale: Value
    zero_point: Value | None

    def real(self, sums: Value, weight_sums: Value, weight_scales: Array) -> Value:
        """From the sums of products of `steps`, and those of the weights alone."""
        if self.zero_point:
            sums = sums - self.zero_point * weight_sums
        return sums.cast("float32") * (self.scale * weight_scales)


def quantize_dynamically(x: Value, axes: list[int], is_asymmetric: bool) -> DynamicallyQuantized:
    """A row runs along `axes`."""
    if not is_asymmetric:
        largest = x.apply("Abs").reduce("Max", axes)
        largest = largest + largest.equals(0).cast("float32")
        steps = fixed_point.rounded(x * (127 / largest), -127, 127, False)
        return DynamicallyQuantized(steps.cast("int8"), largest / 127, None)
    low = x.reduce("Min", axes).apply("Min", 0).cast("float64")
    high = x.reduce("Max", axes).apply("Max", 0).cast("float64")
    width = high - low
    scale = (width + width.equals(0).cast("float64")) / 255
    # A symmetric range puts it on a tie, so it matters from which end LiteRT counts.
    below, above = -low / scale, high / scale
    unrounded = (128 + below < 127 + above).select(below - 128, 127 - above)
    zero_point = fixed_point.rounded(unrounded, -128, 127, False)
    scale = scale.cast("float32")
    steps = fixed_point.rounded(zero_point.cast("float32") + x * (1 / scale), -128, 127, False)
    return DynamicallyQuantized(steps.cast("int8"), scale, zero_point)


def linear(x: Value, weights: Value, tensor: Tensor, is_asymmetric: bool) -> Value:
    """Floats times the transpose of a matrix, which may be quantized."""
    if not is_hybrid(x, weights):
        return x.apply("MatMul", weights.transpose(1, 0))
    # Early converters called signed weights uint8.
    matrix = weights.cast("int8").transpose(1, 0)
    rows = quantize_dynamically(x, [-1], is_asymmetric)
    sums = rows.steps.apply("MatMulInteger", matrix)
    weight_sums = matrix.cast("int32").reduce("Sum", [0], keep=False)
    return rows.real(sums, weight_sums, channel_scales(tensor, matrix.fixed(1)))


def integer_linear(
    x: Value, source: Tensor, weights: Value, tensor: Tensor, wide: str = "int64"
) -> Value:
    """Integers times the transpose of a matrix, each less its zero point."""
    return integer_product(x, source, weights.transpose(1, 0), tensor, wide)


def integer_product(a: Value, first: Tensor, b: Value, second: Tensor, wide: str) -> Value:
    """Of matrices, each less its zero point. LiteRT takes those of channels to be 0."""
    if b.dtype == "int16":
        left, right = fixed_point.centred(a, first), fixed_point.centred(b, second)
        return left.cast("int64") @ right.cast("int64")
    b_zero = zero_point_of(b, second) if second.scales.size <= 1 else None
    return accumulated(lambda x, zero: x.apply("MatMulInteger", b, zero, b_zero), a, first, wide)
