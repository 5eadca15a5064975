"""How arguments and results are laid out in TVM's RPC protocol."""

import io
import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np

from deploykit.data.tensors import dlpack_type, numpy_type


class Kind(IntEnum):
    """TVM FFI's type indices."""

    NONE = 0
    INT = 1
    BOOL = 2
    FLOAT = 3
    POINTER = 4
    DTYPE = 5
    DEVICE = 6
    TENSOR_VIEW = 7
    TEXT = 8
    BYTES = 9
    SMALL_TEXT = 11
    SMALL_BYTES = 12
    OWNED_TEXT = 65
    OWNED_BYTES = 66
    REMOTE_OBJECT = 115


@dataclass(frozen=True)
class DLDevice:
    """DLPack's name for where a tensor lives, within one machine."""

    device_type: int
    device_id: int

    @property
    def is_asynchronous(self) -> bool:
        """Whether a call returns once its work is queued, and not once it is done."""
        return self != CPU


CPU = DLDevice(1, 0)


@dataclass(frozen=True)
class Pointer:
    address: int


@dataclass(frozen=True)
class RemoteObject:
    """A reference that keeps an object alive on the device until it is released."""

    address: int


@dataclass(frozen=True)
class TensorView:
    """The VM copies an input that is passed so, and shares one that is passed by its handle."""

    data: int
    device: DLDevice
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    byte_offset: int = 0

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class RemoteTensor(RemoteObject):
    view: TensorView


def encode_values(values: Sequence[object]) -> bytes:
    return struct.pack("<i", len(values)) + b"".join(map(_encode, values))


def encode_view(view: TensorView) -> bytes:
    rank = len(view.shape)
    device = view.device
    head = (view.data, device.device_type, device.device_id, rank, *dlpack_type(view.dtype))
    return struct.pack(f"<QiiiBBH{rank}qQ", *head, *view.shape, view.byte_offset)


def decode_values(packet: bytes) -> list[Any]:
    """Raises ValueError or struct.error on a malformed packet."""
    stream = io.BytesIO(packet)
    return [_decode(stream) for _ in range(_unpack(stream, "<i")[0])]


def _encode(value: object) -> bytes:
    match value:
        case RemoteObject():
            return struct.pack("<iiQ", Kind.REMOTE_OBJECT, Kind.REMOTE_OBJECT, value.address)
        case TensorView():
            return struct.pack("<i", Kind.TENSOR_VIEW) + encode_view(value)
        case None:
            return struct.pack("<i", Kind.NONE)
        case bool():
            return struct.pack("<iq", Kind.BOOL, value)
        case int():
            return struct.pack("<iq", Kind.INT, value)
        case float():
            return struct.pack("<id", Kind.FLOAT, value)
        case str():
            return struct.pack("<iQ", Kind.TEXT, len(value.encode())) + value.encode()
        case bytes() | memoryview():
            return struct.pack("<iQ", Kind.BYTES, len(value)) + value
        case np.dtype():
            return struct.pack("<iBBH4x", Kind.DTYPE, *dlpack_type(value))
        case DLDevice():
            return struct.pack("<iii", Kind.DEVICE, value.device_type, value.device_id)
        case Pointer():
            return struct.pack("<iQ", Kind.POINTER, value.address)
    raise TypeError(f"cannot send a {type(value).__name__} over RPC")


def _decode(stream: io.BytesIO) -> object:
    kind = Kind(_unpack(stream, "<i")[0])
    if kind >= Kind.SMALL_TEXT:
        # An object states its kind a second time.
        kind = Kind(_unpack(stream, "<i")[0])
    match kind:
        case Kind.NONE:
            return None
        case Kind.INT:
            return _unpack(stream, "<q")[0]
        case Kind.BOOL:
            return bool(_unpack(stream, "<q")[0])
        case Kind.FLOAT:
            return _unpack(stream, "<d")[0]
        case Kind.POINTER:
            return Pointer(*_unpack(stream, "<Q"))
        case Kind.BYTES | Kind.OWNED_BYTES:
            return _sized(stream)
        case Kind.TEXT | Kind.OWNED_TEXT:
            return _sized(stream).decode(errors="replace")
        case Kind.TENSOR_VIEW:
            data, device_type, device_id, rank, *element = _unpack(stream, "<QiiiBBH")
            *shape, offset = _unpack(stream, f"<{rank}qQ")
            device = DLDevice(device_type, device_id)
            return TensorView(data, device, numpy_type(*element), tuple(shape), offset)
    raise ValueError(f"unexpected value of kind {kind.name}")


def _sized(stream: io.BytesIO) -> bytes:
    content: bytes = _unpack(stream, f"{_unpack(stream, '<Q')[0]}s")[0]
    return content


def _unpack(stream: io.BytesIO, layout: str) -> tuple[Any, ...]:
    return struct.unpack(layout, stream.read(struct.calcsize(layout)))
