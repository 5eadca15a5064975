"""A client for TVM's RPC protocol. Unlike the stock one, it has deadlines and copies in bulk."""

import functools
import re
import struct
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, TypeVar

import numpy as np

from deploykit.data.tensors import Array, raw_bytes
from deploykit.device import crashes
from deploykit.device.link import Link, LinkError, SilenceError
from deploykit.device.rpc.values import (
    CPU,
    DLDevice,
    Pointer,
    RemoteObject,
    RemoteTensor,
    TensorView,
    decode_values,
    encode_values,
    encode_view,
)
from deploykit.errors import DeviceError
from deploykit.support.progress import Advance

_PROTOCOL_VERSION = b"0.8.0"
_MAX_REPLY_BYTES = 2**30
# The server buffers a whole packet, so this bounds what a copy costs in the device's memory.
CHUNK_BYTES = 120 * 1024
# Requests sent ahead of their replies. Few enough that the replies never fill a pipe.
_MOST_UNANSWERED = 32
_TRACEBACK = re.compile(r"^Traceback.*\n?(?:  .*\n?)*", re.M)

Item = TypeVar("Item")
Reply = TypeVar("Reply")


class _Code(IntEnum):
    SHUTDOWN = 1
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


class CrashError(RemoteError):
    """The session's process died. The agent lives on, and can start another."""


@dataclass(frozen=True)
class Request:
    """One that is yet to be sent, and what reads its reply."""

    code: _Code
    body: bytes
    receive: Callable[[], Any]


class RpcClient:
    def __init__(self, link: Link) -> None:
        """`link` is past any handshake."""
        self._link = link
        self._functions: dict[str, RemoteObject | None] = {}
        version = struct.pack("<Q", len(_PROTOCOL_VERSION)) + _PROTOCOL_VERSION
        self._request(_Code.INIT, version + encode_values([]))

    def has_function(self, name: str) -> bool:
        if name not in self._functions:
            (found,) = self._request(_Code.GET_FUNCTION, encode_values([name]))
            self._functions[name] = RemoteObject(found.address) if found and found.address else None
        return self._functions[name] is not None

    def call(self, function: str | RemoteObject, *arguments: object) -> Any:
        """Calls a function that the device returned, or a global one by name."""
        return self.call_each(function, [arguments])[0]

    def call_each(
        self,
        function: str | RemoteObject,
        argument_lists: Iterable[Sequence[object]],
        done: Callable[[Sequence[Any]], None] = lambda _: None,
    ) -> list[Any]:
        """Many calls, without a round trip between them. Their results must be small."""
        handle = function if isinstance(function, RemoteObject) else self.function(function)

        def send(arguments: Sequence[object]) -> None:
            self._send(_Code.CALL, struct.pack("<Q", handle.address) + encode_values(arguments))

        def receive(arguments: Sequence[object]) -> object:
            result = self._receive_result()
            done(arguments)
            return result

        return self._pipelined(argument_lists, send, receive)

    def _receive_result(self) -> object:
        match self._receive_values(self._await(_Code.RETURN)):
            case [_, TensorView() as view, Pointer(address)]:
                return RemoteTensor(address, view)
            case [_, Pointer(address)]:
                return RemoteObject(address)
            case [_, result]:
                return result
        raise self._garbled()

    def exchange(self, requests: Sequence[Request]) -> list[Any]:
        """Sends small requests of any kinds together, and gives each one's result."""
        replies = []
        for start in range(0, len(requests), _MOST_UNANSWERED):
            batch = requests[start : start + _MOST_UNANSWERED]
            self._send_packets(b"".join(_header(r.code, len(r.body)) + r.body for r in batch))
            replies += self._pipelined(batch, lambda _: None, lambda request: request.receive())
        return replies

    def calling(self, function: RemoteObject, *arguments: object) -> Request:
        body = struct.pack("<Q", function.address) + encode_values(arguments)
        return Request(_Code.CALL, body, self._receive_result)

    def releasing(self, remote: RemoteObject) -> Request:
        return Request(_Code.RELEASE, encode_values([Pointer(remote.address)]), self._acknowledge)

    def writing(self, view: TensorView, array: Array) -> list[Request]:
        pieces = _chunks(view, raw_bytes(array))
        return [Request(_Code.COPY_TO, head + chunk, self._acknowledge) for head, chunk in pieces]

    def reading(self, view: TensorView, array: Array) -> list[Request]:
        """Their replies fill `array`."""
        return [
            Request(_Code.COPY_FROM, head, functools.partial(self._receive_data, chunk))
            for head, chunk in _chunks(view, raw_bytes(array))
        ]

    def _acknowledge(self) -> None:
        self._link.receive(self._await(_Code.RETURN))

    def _receive_data(self, buffer: memoryview) -> None:
        if self._await(_Code.COPY_DATA) != len(buffer):
            raise self._garbled()
        self._link.receive_into(buffer)

    def lookup(self, module: RemoteObject, name: str) -> RemoteObject:
        function = self.call("tvm.rpc.server.ModuleGetFunction", module, name, True)
        if not isinstance(function, RemoteObject):
            raise DeviceError(f"the library on {self._link.peer} has no function '{name}'")
        return function

    def method(self, module: RemoteObject, name: str) -> Callable[..., Any]:
        return functools.partial(self.call, self.lookup(module, name))

    def release(self, remote: RemoteObject) -> None:
        self._request(_Code.RELEASE, encode_values([Pointer(remote.address)]))

    def put(
        self, array: Array, advance: Advance = lambda _: None, device: DLDevice = CPU
    ) -> RemoteTensor:
        """Copies an array to the device, which swaps the bytes if it needs to."""
        tensor = self.allocate(array.shape, array.dtype, device)
        self.write(tensor.view, array, advance)
        return tensor

    def allocate(
        self, shape: Sequence[int], dtype: np.dtype[Any], device: DLDevice = CPU
    ) -> RemoteTensor:
        sizes = self.call("ffi.Shape", *shape)
        allocate = self.function("runtime.TVMTensorAllocWithScope")
        requests = [self.calling(allocate, sizes, dtype, device, None), self.releasing(sizes)]
        tensor: RemoteTensor = self.exchange(requests)[0]
        return tensor

    def write(self, view: TensorView, array: Array, advance: Advance = lambda _: None) -> None:
        def acknowledge(piece: tuple[bytes, memoryview]) -> None:
            self._receive_values(self._await(_Code.RETURN))
            advance(len(piece[1]))

        pieces = _chunks(view, raw_bytes(array))
        self._pipelined(pieces, lambda piece: self._send(_Code.COPY_TO, *piece), acknowledge)

    def get(self, tensor: RemoteTensor, advance: Advance = lambda _: None) -> Array:
        return self.read(tensor.view, advance)

    def read(self, view: TensorView, advance: Advance = lambda _: None) -> Array:
        def receive(piece: tuple[bytes, memoryview]) -> None:
            self._receive_data(piece[1])
            advance(len(piece[1]))

        array = np.empty(view.shape, view.dtype)
        pieces = _chunks(view, raw_bytes(array))
        self._pipelined(pieces, lambda piece: self._send(_Code.COPY_FROM, piece[0]), receive)
        return array

    def _pipelined(
        self, items: Iterable[Item], send: Callable[[Item], None], receive: Callable[[Item], Reply]
    ) -> list[Reply]:
        unanswered = deque[Item]()
        replies = []
        try:
            for item in items:
                send(item)
                unanswered.append(item)
                if len(unanswered) >= _MOST_UNANSWERED:
                    replies.append(receive(unanswered.popleft()))
            while unanswered:
                replies.append(receive(unanswered.popleft()))
        except RemoteError as error:
            # Unread replies would be taken for those of later calls.
            if not isinstance(error, CrashError):
                for item in unanswered:
                    with suppress(RemoteError):
                        receive(item)
            raise
        return replies

    def function(self, name: str) -> RemoteObject:
        if not self.has_function(name) or not (function := self._functions[name]):
            raise DeviceError(
                f"the runtime on {self._link.peer} has no function '{name}'",
                "Start this release's agent there." if name.startswith("deploykit.") else None,
            )
        return function

    def _request(self, code: _Code, body: bytes) -> list[Any]:
        self._send(code, body)
        return self._receive_values(self._await(_Code.RETURN))

    def _send(self, code: _Code, body: bytes, bulk: bytes | memoryview = b"") -> None:
        self._send_packets(_header(code, len(body) + len(bulk)) + body, bulk)

    def _send_packets(self, *parts: bytes | memoryview) -> None:
        try:
            self._link.send(*parts)
        except SilenceError:
            raise
        except LinkError:
            # If the session crashed, its last words are among the unread replies.
            with suppress(LinkError), self._link.hurried(1):
                while True:
                    self._link.receive(self._await(_Code.RETURN))
            raise

    def _await(self, expected: _Code) -> int:
        """Reads a reply's header, and returns the size of the rest."""
        size, code = self._link.unpack("<Qi")
        if code == _Code.SHUTDOWN:
            raise LinkError(f"{self._link.peer} ended the session")
        if not 4 <= size <= _MAX_REPLY_BYTES or code not in (expected, _Code.EXCEPTION):
            raise self._garbled()
        if code == _Code.EXCEPTION:
            raise self._failure(" ".join(map(str, self._receive_values(size - 4))))
        return int(size - 4)

    def _failure(self, message: str) -> RemoteError:
        first, _, printed = message.strip().partition("\n")
        if first.startswith("SessionCrash: "):
            cause = first.removeprefix("SessionCrash: ")
            text = f"the session on {self._link.peer} crashed: {cause}"
            text += f"\nIt printed: {printed}" if printed else ""
            crash = CrashError(text, crashes.hint_for(cause, printed))
            crash.device_lost = cause == "SIGKILL"
            return crash
        return RemoteError(f"{self._link.peer} failed: {_TRACEBACK.sub('', message).strip()}")

    def _receive_values(self, size: int) -> list[Any]:
        try:
            return decode_values(self._link.receive(size))
        except (ValueError, struct.error) as error:
            raise self._garbled() from error

    def _garbled(self) -> LinkError:
        return LinkError(f"{self._link.peer} sent a reply that is not TVM RPC")


def _header(code: _Code, size: int) -> bytes:
    return struct.pack("<Qi", 4 + size, code)


def _chunks(view: TensorView, content: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    """Each piece is described as a whole flat tensor, as a big-endian server insists."""
    for start in range(0, len(content), CHUNK_BYTES):
        chunk = content[start : start + CHUNK_BYTES]
        shape = (len(chunk) // view.dtype.itemsize,)
        piece = replace(view, shape=shape, byte_offset=view.byte_offset + start)
        yield encode_view(piece) + struct.pack("<Q", len(chunk)), chunk
