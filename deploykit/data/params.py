"""TVM's parameter file format, which is little-endian on every machine."""

import math
import struct
from pathlib import Path
from typing import Any

import numpy as np

from deploykit.data.plausibility import swapped
from deploykit.data.tensors import Array, Tensors, dlpack_type, numpy_type, raw_bytes
from deploykit.errors import InputError
from deploykit.support.files import check_readable

_LIST_MAGIC = 0xF7E58D4F05049CB7
_TENSOR_MAGIC = 0xDD5E40F096B4A13F
_TENSOR_HEADER = "QQiiiBBH"
_CPU = (1, 0)
_MAX_RANK = 64
MAX_TENSORS = 100_000
_MAX_NAME_BYTES = 2**16
# Older releases of TVM call it an unsigned integer of one bit, and give it a byte.
_OLD_BOOL = [1, 1, 1]


def write_params(path: Path, tensors: Tensors) -> None:
    with path.open("wb") as file:
        file.write(struct.pack("<QQQ", _LIST_MAGIC, 0, len(tensors)))
        for name in map(str.encode, tensors):
            file.write(struct.pack("<Q", len(name)) + name)
        file.write(struct.pack("<Q", len(tensors)))
        for array in tensors.values():
            header = (_TENSOR_MAGIC, 0, *_CPU, array.ndim, *dlpack_type(array.dtype))
            file.write(struct.pack(f"<{_TENSOR_HEADER}", *header))
            file.write(struct.pack(f"<{array.ndim + 1}q", *array.shape, array.nbytes))
            file.write(raw_bytes(array))


def read_params(path: Path) -> dict[str, Array]:
    """Maps the file; the arrays are read-only views of it."""
    check_readable(path, "parameter file")
    reader = _Reader(np.memmap(path, mode="r"))
    try:
        magic, _, count = reader.unpack("QQQ")
        if magic != _LIST_MAGIC:
            raise ValueError("it does not start as one")
        if count > MAX_TENSORS:
            raise ValueError(f"it states {count:,} tensors, and the limit is {MAX_TENSORS:,}")
        names = [_read_name(reader) for _ in range(count)]
        if reader.unpack("Q") != (count,) or len(set(names)) != count:
            raise ValueError("it does not have one name for each tensor")
        return {name: _read_tensor(reader) for name in names}
    except ValueError as error:
        raise InputError(f"{path}: not a valid TVM parameter file: {error}") from error


class _Reader:
    def __init__(self, content: Array) -> None:
        self._unread = np.asarray(content)
        # A runtime that was built not knowing that it is big-endian writes its own order.
        self.order = ">" if self._unread[:8].tobytes() == _LIST_MAGIC.to_bytes(8) else "<"

    def take(self, size: int) -> Array:
        if not 0 <= size <= len(self._unread):
            raise ValueError("it is truncated")
        taken, self._unread = self._unread[:size], self._unread[size:]
        return taken

    def unpack(self, fields: str) -> tuple[Any, ...]:
        return struct.unpack(
            self.order + fields, self.take(struct.calcsize(self.order + fields)).data
        )


def _read_name(reader: _Reader) -> str:
    (size,) = reader.unpack("Q")
    if size > _MAX_NAME_BYTES:
        raise ValueError("a name's length is damaged")
    return reader.take(size).tobytes().decode()


def _read_tensor(reader: _Reader) -> Array:
    magic, _, _, _, rank, *element = reader.unpack(_TENSOR_HEADER)
    if magic != _TENSOR_MAGIC or not 0 <= rank <= _MAX_RANK:
        raise ValueError("a tensor's header is damaged")
    dtype = np.dtype(bool) if element == _OLD_BOOL else numpy_type(*element)
    *shape, size = reader.unpack(f"{rank + 1}q")
    if min(shape, default=0) < 0 or size != math.prod(shape) * dtype.itemsize:
        raise ValueError("a tensor's size does not match its shape")
    array = reader.take(size).view(dtype).reshape(shape)
    return swapped(array) if reader.order == ">" else array
