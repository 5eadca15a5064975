"""Turns a tensor's stored bytes into an array, whether they are plain, packed or sparse."""

import math
from typing import Any

import numpy as np

from deploykit.data.tensors import DLPACK_CODES, Array

MAX_DENSE_ELEMENTS = 2**28
"""Of a sparse tensor, once its zeros are written out."""

PACKED_BITS = {"int2": 2, "int4": 4, "uint4": 4}

_DENSE_AXIS = 0


def stored_array(buffer: Any, dtype: str, shape: tuple[int, ...], sparsity: Any) -> Array | None:
    """None if it holds nothing that is a number. Raises ValueError if it is damaged."""
    if dtype not in (*DLPACK_CODES, *PACKED_BITS, "complex64"):
        return None
    if buffer is None or not len(buffer):
        return None
    if min(shape, default=0) < 0:
        raise ValueError("it has a negative size")
    if dtype in PACKED_BITS:
        values = _unpacked(np.asarray(buffer, np.uint8), dtype)
        values = values if sparsity else values[: math.prod(shape)]
    elif dtype == "bool":
        values = np.asarray(buffer) != 0
    else:
        values = np.frombuffer(np.asarray(buffer, np.uint8).tobytes(), dtype)
    return _dense(values, shape, sparsity) if sparsity else values.reshape(shape)


def held_as(dtype: str) -> str:
    """An element of a packed type is given a byte."""
    if dtype not in PACKED_BITS:
        return dtype
    return "uint8" if dtype.startswith("u") else "int8"


def _unpacked(packed: Array, dtype: str) -> Array:
    """The first element is in the lowest bits."""
    bits = PACKED_BITS[dtype]
    at_top = packed[:, None] << np.arange(8 - bits, -1, -bits, dtype=np.uint8)
    return np.asarray(at_top.view(held_as(dtype)) >> (8 - bits)).ravel()


def _dense(values: Array, shape: tuple[int, ...], sparsity: Any) -> Array:
    """Each level of the traversal is dense, or compressed as a CSR matrix's rows are."""
    levels, order = sparsity.dimMetadata, list(sparsity.traversalOrder)
    sizes = [*shape, *(level.denseSize for level in levels if level.format == _DENSE_AXIS)]
    if max(math.prod(shape), *sizes) > MAX_DENSE_ELEMENTS:
        raise ValueError(f"it stands for more than {MAX_DENSE_ELEMENTS:,} elements")
    count, coordinates = 1, list[Array]()
    for level in levels:
        if level.format == _DENSE_AXIS:
            if count * level.denseSize > MAX_DENSE_ELEMENTS:
                raise ValueError("its levels do not fit its shape")
            parents, own = np.divmod(np.arange(count * level.denseSize), level.denseSize)
        else:
            own = np.asarray(level.arrayIndices.values, np.int64)
            lengths = np.diff(np.asarray(level.arraySegments.values, np.int64))
            if lengths.sum() != own.size:
                raise ValueError("its segments do not fit its indices")
            parents = np.repeat(np.arange(count), lengths.astype(np.int64))
        coordinates = [*(outer[parents] for outer in coordinates), own]
        count = own.size
    by_axis = dict(zip(order, coordinates, strict=True))
    index = [by_axis[axis] for axis in range(len(shape))]
    blocked_axes = () if sparsity.blockMap is None else sparsity.blockMap
    for block, axis in enumerate(blocked_axes, len(shape)):
        index[axis] = index[axis] * levels[order.index(block)].denseSize + by_axis[block]
    dense = np.zeros(shape, values.dtype)
    dense[tuple(index)] = values[:count]
    return dense
