"""Reads QuantizeLinear and DequantizeLinear nodes whose one scale and zero point are constants."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from deploykit.compiler.graph import editing
from deploykit.data.tensors import Array

TYPES = ("int8", "uint8", "int16", "uint16")
# Within these, float32 neither overflows nor loses a step.
_LEAST_SCALE, _GREATEST_SCALE = 2.0**-60, 2.0**60


@dataclass(frozen=True)
class Quantization:
    scale: float
    zero_point: int
    dtype: str

    @property
    def limits(self) -> tuple[int, int]:
        return int(np.iinfo(self.dtype).min), int(np.iinfo(self.dtype).max)

    @property
    def bits(self) -> int:
        return np.iinfo(self.dtype).bits

    def code_of(self, real: float) -> int:
        """As QuantizeLinear gives it."""
        with np.errstate(over="ignore"):
            steps = np.rint(np.float32(real) / np.float32(self.scale))
        return int(np.clip(float(steps) + self.zero_point, *self.limits))

    def operands(self, node: ir.Node) -> list[ir.Value]:
        """New constants for the scale and the zero point, before that node."""
        arrays = np.array(self.scale, np.float32), np.array(self.zero_point, self.dtype)
        return [editing.constant(node, array) for array in arrays]


def quantization(scale: Array, zero_point: Array) -> Quantization | None:
    if scale.size != 1 or zero_point.size != 1 or zero_point.dtype.name not in TYPES:
        return None
    if scale.dtype != np.float32 or not _LEAST_SCALE <= scale.item() <= _GREATEST_SCALE:
        return None
    return Quantization(scale.item(), zero_point.item(), zero_point.dtype.name)


def quantization_of(node: ir.Node) -> Quantization | None:
    """For a QuantizeLinear or a DequantizeLinear, whose real side is float32."""
    scale, given = editing.array_of(editing.operand(node, 1)), editing.operand(node, 2)
    zero_point = np.zeros((), _code_type(node)) if given is None else editing.array_of(given)
    real_type = "precision" if node.op_type == "QuantizeLinear" else "output_dtype"
    if editing.attribute(node, real_type, 0) not in (0, ir.DataType.FLOAT):
        return None
    return None if scale is None or zero_point is None else quantization(scale, zero_point)


def _code_type(node: ir.Node) -> np.dtype:
    """Of one with no zero point. It is bool where that is not known."""
    if node.op_type == "QuantizeLinear":
        return ir.DataType(editing.attribute(node, "output_dtype") or ir.DataType.UINT8).numpy()
    codes = editing.required(node, 0)
    if (maker := editing.maker_of(codes, "QuantizeLinear")) and (known := quantization_of(maker)):
        return np.dtype(known.dtype)
    return (codes.dtype or ir.DataType.BOOL).numpy()


def dequantized(value: ir.Value | None) -> tuple[ir.Value, Quantization] | None:
    """The integers that a value is made from."""
    node = editing.maker_of(value, "DequantizeLinear")
    known = quantization_of(node) if node else None
    return (editing.required(node, 0), known) if node and known else None


def quantizers(model: ir.Model) -> list[tuple[ir.Node, Quantization]]:
    nodes = (node for node in editing.nodes_of(model) if node.op_type == "QuantizeLinear")
    return [(node, known) for node in nodes if (known := quantization_of(node))]


def number_of(value: ir.Value | None) -> float | None:
    """A constant of one element, which may be dequantized or given another's type."""
    if cast := editing.maker_of(value, "CastLike"):
        return number_of(cast.inputs[0])
    if source := dequantized(value):
        code, known = number_of(source[0]), source[1]
        if code is None:
            return None
        return float(np.float32(code - known.zero_point) * np.float32(known.scale))
    array = editing.array_of(value)
    return float(array.item()) if array is not None and array.size == 1 else None
