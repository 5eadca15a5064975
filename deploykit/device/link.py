"""A byte stream to a device, on which every wait has a deadline."""

import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from deploykit.errors import DeviceError

Address = tuple[str, int]

CONNECT_SECONDS = 10.0


class LinkError(DeviceError):
    """The peer left, fell silent or talked nonsense. The stream cannot be used again."""


class Link:
    def __init__(self, stream: socket.socket, peer: str, timeout: float) -> None:
        self._stream = stream
        self.peer = peer
        self.timeout = timeout

    def send(self, *parts: bytes | memoryview) -> None:
        with self._guarded():
            for part in parts:
                self._stream.sendall(part)

    def receive_into(self, buffer: memoryview) -> None:
        with self._guarded():
            while len(buffer):
                count = self._stream.recv_into(buffer)
                if not count:
                    raise LinkError(f"{self.peer} closed the connection")
                buffer = buffer[count:]

    def receive(self, size: int) -> bytes:
        buffer = bytearray(size)
        self.receive_into(memoryview(buffer))
        return bytes(buffer)

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self.receive(struct.calcsize(layout)))

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            self._stream.settimeout(self.timeout)
            yield
        except TimeoutError as error:
            raise LinkError(
                f"{self.peer} did not answer within {self.timeout:g} s",
                "If it is only slow, raise --timeout.",
            ) from error
        except OSError as error:
            raise LinkError(f"the link to {self.peer} broke: {error.strerror}") from error


@contextmanager
def connected(address: Address, peer: str, timeout: float) -> Iterator[Link]:
    try:
        stream = socket.create_connection(address, min(timeout, CONNECT_SECONDS))
    except (OSError, UnicodeError) as error:
        raise LinkError(f"cannot connect to {peer}: {error}") from error
    with stream:
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        yield Link(stream, peer, timeout)
