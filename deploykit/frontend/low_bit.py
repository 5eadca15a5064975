"""MatMulNBits: when it rounds its input to bytes, and the step that packs its weights."""

import numpy as np
import onnx

from deploykit.data.tensors import Array
from deploykit.frontend.quantized_weights import panel_columns

BYTES_LEVEL = 4
"""The `accuracy_level` that asks for int8 activations."""
LARGEST_STEP = 127
"""What the largest magnitude in a block of activations becomes."""
LEAST_MAGNITUDE = 2.0**-100
"""It is added to each block's largest magnitude, so that nothing is divided by zero."""
ROUNDER = 1.5 * 2**23
"""Added to a small float32, it leaves the nearest integer in the lowest bits, with ties to even."""


def rounds_by_block(node: onnx.NodeProto) -> bool:
    return node.op_type == "MatMulNBits" and any(
        item.name == "accuracy_level" and item.i == BYTES_LEVEL for item in node.attribute
    )


def pack_codes(
    codes: Array, bits: int, width: int, kr: int, field_bits: int, word: str, is_signed: int
) -> list[Array]:
    """From [column, byte] to [panel, word]. Bundles store calls of it.

    A panel is [group, column, kr] of fields, and a field holds that place's code of several steps,
    the first in its lowest bits. So a shift and a mask give one step of all columns.
    """
    if is_signed:
        codes = codes ^ np.uint8(sum(1 << top for top in range(bits - 1, 8, bits)))
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    field = np.dtype(f"<u{field_bits // 8}")
    places = np.arange(0, field_bits, bits, dtype=field)[:, np.newaxis]
    panels = []
    for columns in panel_columns(len(codes), width, 1):
        unpacked = (codes[columns, :, np.newaxis] >> shifts) & np.uint8(2**bits - 1)
        steps = unpacked.reshape(width, -1, len(places), kr).astype(field)
        panels.append((steps << places).sum(2, dtype=field).swapaxes(0, 1).ravel())
    return [np.stack(panels).view(np.dtype(word).newbyteorder("<"))]
