"""A byte stream to a device, on which every wait has a deadline."""

import errno
import socket
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

from deploykit.device import liveness
from deploykit.errors import DeviceError

Address = tuple[str, int]

CONNECT_SECONDS = 10.0


class Stream(Protocol):
    """The part of a socket that an SSH channel has too."""

    def send(self, data: memoryview, /) -> int: ...

    def recv_into(self, buffer: memoryview, /) -> int: ...

    def settimeout(self, seconds: float, /) -> None: ...

    def shutdown(self, how: int, /) -> None: ...


class LinkError(DeviceError):
    """The peer left, fell silent or talked nonsense. The stream cannot be used again."""

    device_lost = True


class SilenceError(LinkError):
    """The deadline passed."""


def board_gone(peer: str, fell_silent: bool) -> LinkError:
    causes = "It may have reset, lost power or left the network."
    if fell_silent:
        seconds = liveness.longest_silence()
        return SilenceError(f"{peer} is gone: it gave no sign of life for {seconds:g} s", causes)
    return LinkError(f"{peer} is gone: the connection to it broke", causes)


class Link:
    def __init__(
        self, stream: Stream, peer: str, timeout: float, is_alive: Callable[[], bool] | None = None
    ) -> None:
        """`is_alive` is asked every few seconds of a wait."""
        self.stream = stream
        self.peer = peer
        self.timeout = timeout
        self.is_alive = is_alive
        self.loss: Callable[[], LinkError | None] = lambda: None
        """Once the stream has ended: the error, if the whole connection that carried it has."""

    def send(self, *parts: bytes | memoryview) -> None:
        with self._guarded():
            for unsent in (memoryview(part) for part in parts):
                while len(unsent):
                    unsent = unsent[self._progress(self._await(self.stream.send, unsent)) :]

    def receive_into(self, buffer: memoryview) -> None:
        with self._guarded():
            while len(buffer):
                buffer = buffer[self._progress(self._await(self.stream.recv_into, buffer)) :]

    def receive(self, size: int) -> bytes:
        buffer = bytearray(size)
        self.receive_into(memoryview(buffer))
        return bytes(buffer)

    def receive_until(self, ending: bytes | None, most: int) -> bytes:
        """Up to and including `ending`, and not a byte more. None reads to the stream's end."""
        content = bytearray()
        buffer = memoryview(bytearray(1 if ending else 2**16))
        with self._guarded():
            while not (ending and content.endswith(ending)):
                count = self._await(self.stream.recv_into, buffer)
                if not count and not ending:
                    break
                content += buffer[: self._progress(count)]
                if len(content) > most:
                    raise LinkError(f"{self.peer} sent unexpected text: {bytes(content[:80])!r}")
        return bytes(content)

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self.receive(struct.calcsize(layout)))

    def has_ended(self) -> bool:
        """Whether a peer that ought to be silent has hung up, or spoken."""
        self.stream.settimeout(0.001)
        try:
            self.stream.recv_into(memoryview(bytearray(1)))
        except TimeoutError:
            return False
        except OSError:
            pass
        return True

    @contextmanager
    def hurried(self, seconds: float = CONNECT_SECONDS) -> Iterator[None]:
        """Shortens the deadline, for steps that need not wait as long as a model may run."""
        usual = self.timeout
        self.timeout = min(usual, seconds)
        try:
            yield
        finally:
            self.timeout = usual

    def _await(self, transfer: Callable[[memoryview], int], buffer: memoryview) -> int:
        deadline = time.monotonic() + self.timeout
        while True:
            try:
                return transfer(buffer)
            except TimeoutError as error:
                # With that number it is not our deadline, but the kernel's keepalive.
                if error.errno == errno.ETIMEDOUT:
                    raise board_gone(self.peer, fell_silent=True) from error
                if not self.is_alive or time.monotonic() >= deadline:
                    raise
                if not self.is_alive():
                    raise board_gone(self.peer, fell_silent=True) from error

    def _progress(self, count: int) -> int:
        if not count:
            raise self.loss() or LinkError(f"{self.peer} closed the connection")
        return count

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            pulse = liveness.PULSE_SECONDS if self.is_alive else self.timeout
            self.stream.settimeout(min(self.timeout, pulse))
            yield
        except TimeoutError as error:
            raise SilenceError(
                f"{self.peer} did not answer within {self.timeout:g} s",
                "If it is only slow or busy, raise --timeout.",
            ) from error
        except (OSError, EOFError) as error:
            cause = getattr(error, "strerror", None) or str(error) or "it was closed"
            raise self.loss() or LinkError(f"the link to {self.peer} broke: {cause}") from error


@contextmanager
def connected(address: Address, peer: str, timeout: float) -> Iterator[Link]:
    try:
        stream = socket.create_connection(address, min(timeout, CONNECT_SECONDS))
    except (OSError, UnicodeError) as error:
        raise LinkError(f"cannot connect to {peer}: {error}") from error
    with stream:
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        liveness.keep_alive(stream)
        yield Link(stream, peer, timeout, partial(liveness.is_acknowledged, stream))
