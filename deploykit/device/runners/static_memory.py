"""Copies arrays to and from the memory of a static runner, in its own byte order."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from deploykit.data.plausibility import swapped
from deploykit.data.tensors import Array, little_endian, raw_bytes
from deploykit.device.connection import Connection
from deploykit.device.rpc.client import Request

_PIECE_BYTES = 2**16


class RunnerMemory:
    """A place is a function of the runner's, and the arguments that come before an offset."""

    def __init__(self, session: Connection) -> None:
        self._client = session.client
        architecture = session.facts.architecture
        assert architecture
        self._swaps = architecture.byte_order == "big"
        self._word = np.dtype(f"int{architecture.bits}")

    def request(self, name: str, *arguments: object) -> Request:
        return self._client.calling(self._client.function(f"deploykit.aot.{name}"), *arguments)

    def call(self, name: str, *arguments: object) -> Any:
        return self._client.exchange([self.request(name, *arguments)])[0]

    def writing(self, place: Sequence[Any], array: Array, offset: int = 0) -> Iterator[Request]:
        array = little_endian(array)
        content = raw_bytes(swapped(array) if self._swaps else array)
        for start in range(0, len(content), _PIECE_BYTES):
            yield self.request(*place, offset + start, content[start : start + _PIECE_BYTES])

    def reading(self, place: Sequence[Any], size: int, offset: int = 0) -> list[Request]:
        starts = range(0, size, _PIECE_BYTES)
        return [self.request(*place, offset + s, min(_PIECE_BYTES, size - s)) for s in starts]

    def array(self, pieces: Sequence[bytes], dtype: Any, shape: Sequence[int] = (-1,)) -> Array:
        flat = np.frombuffer(bytearray().join(pieces), dtype)
        return (swapped(flat) if self._swaps else flat).reshape(shape)

    def frame(self) -> list[int]:
        """That of the paused run or, if there is none, of the last one that was traced."""
        words: list[int] = self.array([self.call("take_frame")], self._word).tolist()
        return words
