"""DequantizePacked, for GGUF's blocks of 32 weights, which stay packed on the device."""

from collections.abc import Callable, Sequence

import numpy as np

from deploykit.compiler.building.context import Context, Converter, Node
from deploykit.compiler.building.tensor import Tensor
from deploykit.compiler.building.values import Constant, Value, order_of
from deploykit.compiler.tir import dims
from deploykit.errors import Unsupported
from deploykit.frontend.graphs import dtype_name, element_type

_BLOCK = 32
_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# Twice the values of float4.
_DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def _bytes_at(blocks: Tensor, places: Sequence[int]) -> Tensor:
    return blocks.take(blocks.like(Constant(np.array(places, np.int64))), 1)


def _half(blocks: Tensor, start: int) -> Tensor:
    """It is little-endian, whatever the device is."""
    low, high = (_bytes_at(blocks, [start + k]).astype("uint16") for k in (0, 1))
    return (low + high * 256).apply("BitCast", to=element_type("float16")).astype("float32")


def _bit_fields(blocks: Tensor, places: Sequence[int], shifts: Sequence[int], mask: int) -> Tensor:
    amounts = Constant(np.array(shifts, np.uint8))
    shifted = _bytes_at(blocks, places).apply("BitShift", amounts, direction="RIGHT")
    return shifted.apply("BitwiseAnd", mask)


def _nibbles(blocks: Tensor, start: int) -> Tensor:
    """The low halves of 16 bytes, and then their high halves."""
    places = [start + k % 16 for k in range(_BLOCK)]
    return _bit_fields(blocks, places, [4 * (k // 16) for k in range(_BLOCK)], 15)


def _four_bits(blocks: Tensor, start: int) -> Tensor:
    return _nibbles(blocks, start).astype("float32")


def _five_bits(blocks: Tensor, start: int) -> Tensor:
    """Four bytes of fifth bits come before the nibbles."""
    places = [start + k // 8 for k in range(_BLOCK)]
    fifths = _bit_fields(blocks, places, [k % 8 for k in range(_BLOCK)], 1)
    return (_nibbles(blocks, start + 4) + fifths * 16).astype("float32")


def _looked_up(codes: Tensor, table: Sequence[float]) -> Tensor:
    return codes.like(Constant(np.array(table, np.float32))).take(codes.astype("int32"))


def _signed_bytes(blocks: Tensor, start: int) -> Tensor:
    codes = blocks.cut(1, start, start + _BLOCK)
    return codes.apply("BitCast", to=element_type("int8")).astype("float32")


def _mxfp4(blocks: Tensor) -> Tensor:
    scales = _looked_up(_bytes_at(blocks, [0]), [2.0 ** (code - 128) for code in range(256)])
    return _looked_up(_nibbles(blocks, 1), _DOUBLED) * scales


# The bytes in a block, and what makes [block, 32] of [block, byte].
_FORMATS: dict[str, tuple[int, Callable[[Tensor], Tensor]]] = {
    "gguf:q4_0": (18, lambda blocks: (_four_bits(blocks, 2) - 8) * _half(blocks, 0)),
    "gguf:q4_1": (20, lambda blocks: _four_bits(blocks, 4) * _half(blocks, 0) + _half(blocks, 2)),
    "gguf:q5_0": (22, lambda blocks: (_five_bits(blocks, 2) - 16) * _half(blocks, 0)),
    "gguf:q5_1": (24, lambda blocks: _five_bits(blocks, 4) * _half(blocks, 0) + _half(blocks, 2)),
    "gguf:q8_0": (34, lambda blocks: _signed_bytes(blocks, 2) * _half(blocks, 0)),
    "gguf:iq4_nl": (
        18,
        lambda blocks: _looked_up(_nibbles(blocks, 2), _NONLINEAR) * _half(blocks, 0),
    ),
    "gguf:mxfp4": (17, _mxfp4),
}


def _dequantize_packed(context: Context, node: Node) -> Value:
    name, shape = node.attributes.get("format"), node.attributes.get("shape", [])
    if name not in _FORMATS:
        raise Unsupported(f"its format '{name}' is supported only on weights")
    if not shape or shape[-1] % _BLOCK or min(shape) < 0 or node[0].dtype != "uint8":
        raise Unsupported(f"it takes bytes, and a shape that ends in a multiple of {_BLOCK}")
    dtype = dtype_name(node.attributes.get("output_dtype") or element_type("float32"))
    (size, decode), count = _FORMATS[name], dims.product(shape) // _BLOCK
    data = context.emit.assume_shape(node[0], (count * size,))
    if not count:
        return Constant(np.zeros(shape, dtype))
    # On the device, or the weight transform would unpack it.
    blocks = Tensor(context, context.emit.arranged(data, order_of(data))).reshape(count, size)
    return decode(blocks).astype(dtype).reshape(*shape).value


CONVERTERS: dict[str, Converter] = {"DequantizePacked": _dequantize_packed}
