"""A client for TVM's RPC protocol. Unlike the stock one, it has deadlines and copies in bulk."""

import functools
import struct
from collections.abc import Callable, Iterator
from dataclasses import replace
from enum import IntEnum
from typing import Any

import numpy as np

from deploykit.device.link import Link, LinkError
from deploykit.device.rpc_values import (
    CPU,
    Pointer,
    RemoteObject,
    RemoteTensor,
    TensorView,
    decode_values,
    encode_values,
    encode_view,
)
from deploykit.errors import DeviceError
from deploykit.model.tensors import Array, raw_bytes
from deploykit.support.progress import Advance

_MAGIC = 0xFF271
_KEY_MISMATCH = _MAGIC + 2
_PROTOCOL_VERSION = b"0.8.0"
_MAX_KEY_BYTES = 4096
_MAX_REPLY_BYTES = 2**30
# The server buffers a whole packet, so this bounds what a copy costs in the device's memory.
_CHUNK_BYTES = 256 * 1024


class _Code(IntEnum):
    INIT = 2
    CALL = 3
    RETURN = 4
    EXCEPTION = 5
    COPY_FROM = 6
    COPY_TO = 7
    COPY_DATA = 8
    GET_FUNCTION = 9
    RELEASE = 10


class RemoteError(DeviceError):
    """The call failed on the device."""

    def __init__(self, peer: str, remote_message: str) -> None:
        lines = remote_message.strip().splitlines()
        cause = [line for line in lines if not line.startswith(("Traceback", "  File "))]
        super().__init__(f"{peer} failed: " + "\n".join(cause))


class RpcClient:
    def __init__(self, link: Link, key: str = "") -> None:
        self._link = link
        self._functions: dict[str, RemoteObject | None] = {}
        self._greet(f"client:{key}".encode())
        version = struct.pack("<Q", len(_PROTOCOL_VERSION)) + _PROTOCOL_VERSION
        self._request(_Code.INIT, version + encode_values([]))

    def has_function(self, name: str) -> bool:
        if name not in self._functions:
            (found,) = self._request(_Code.GET_FUNCTION, encode_values([name]))
            self._functions[name] = RemoteObject(found.address) if found and found.address else None
        return self._functions[name] is not None

    def call(self, function: str | RemoteObject, *arguments: object) -> Any:
        """Calls a function that the device returned, or a global one by name."""
        handle = function if isinstance(function, RemoteObject) else self._function(function)
        body = struct.pack("<Q", handle.address) + encode_values(arguments)
        match self._request(_Code.CALL, body):
            case [_, TensorView() as view, Pointer(address)]:
                return RemoteTensor(address, view)
            case [_, Pointer(address)]:
                return RemoteObject(address)
            case [_, value]:
                return value
        raise self._garbled()

    def method(self, module: RemoteObject, name: str) -> Callable[..., Any]:
        function = self.call("tvm.rpc.server.ModuleGetFunction", module, name, False)
        if function is None:
            raise DeviceError(f"the library on {self._link.peer} has no function '{name}'")
        return functools.partial(self.call, function)

    def release(self, remote: RemoteObject) -> None:
        self._request(_Code.RELEASE, encode_values([Pointer(remote.address)]))

    def put(self, array: Array, advance: Advance = lambda _: None) -> RemoteTensor:
        """Copies an array to the device, which swaps the bytes if it needs to."""
        shape = self.call("ffi.Shape", *array.shape)
        allocate = "runtime.TVMTensorAllocWithScope"
        tensor: RemoteTensor = self.call(allocate, shape, array.dtype, CPU, None)
        self.release(shape)
        for header, chunk in _chunks(tensor.view, raw_bytes(array)):
            self._request(_Code.COPY_TO, header, chunk)
            advance(len(chunk))
        return tensor

    def get(self, tensor: RemoteTensor) -> Array:
        array = np.empty(tensor.view.shape, tensor.view.dtype)
        for header, chunk in _chunks(tensor.view, raw_bytes(array)):
            self._send(_Code.COPY_FROM, header)
            if self._await(_Code.COPY_DATA) != len(chunk):
                raise self._garbled()
            self._link.receive_into(chunk)
        return array

    def _function(self, name: str) -> RemoteObject:
        if not self.has_function(name) or not (function := self._functions[name]):
            raise DeviceError(f"the runtime on {self._link.peer} has no function '{name}'")
        return function

    def _greet(self, key: bytes) -> None:
        self._link.send(struct.pack("<ii", _MAGIC, len(key)) + key)
        (answer,) = self._link.unpack("<i")
        if answer == _KEY_MISMATCH:
            raise LinkError(f"{self._link.peer} refused the key")
        if answer != _MAGIC or (size := self._link.unpack("<I")[0]) > _MAX_KEY_BYTES:
            raise LinkError(f"{self._link.peer} is not a TVM RPC server")
        self._link.receive(size)

    def _request(self, code: _Code, body: bytes, bulk: bytes | memoryview = b"") -> list[Any]:
        self._send(code, body, bulk)
        return self._receive_values(self._await(_Code.RETURN))

    def _send(self, code: _Code, body: bytes, bulk: bytes | memoryview = b"") -> None:
        header = struct.pack("<Qi", 4 + len(body) + len(bulk), code) + body
        self._link.send(*filter(len, (header, bulk)))

    def _await(self, expected: _Code) -> int:
        """Reads a reply's header, and returns the size of the rest."""
        size, code = self._link.unpack("<Qi")
        if not 4 <= size <= _MAX_REPLY_BYTES or code not in (expected, _Code.EXCEPTION):
            raise self._garbled()
        if code == _Code.EXCEPTION:
            raise RemoteError(self._link.peer, " ".join(map(str, self._receive_values(size - 4))))
        return int(size - 4)

    def _receive_values(self, size: int) -> list[Any]:
        try:
            return decode_values(self._link.receive(size))
        except (ValueError, struct.error) as error:
            raise self._garbled() from error

    def _garbled(self) -> LinkError:
        return LinkError(f"{self._link.peer} sent a reply that is not TVM RPC")


def _chunks(view: TensorView, content: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    """Each piece is described as a whole flat tensor, as a big-endian server insists."""
    for start in range(0, len(content), _CHUNK_BYTES):
        chunk = content[start : start + _CHUNK_BYTES]
        shape = (len(chunk) // view.dtype.itemsize,)
        piece = replace(view, shape=shape, byte_offset=view.byte_offset + start)
        yield encode_view(piece) + struct.pack("<Q", len(chunk)), chunk
