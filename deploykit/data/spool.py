"""Arrays kept in a temporary file, so that more samples take no more memory."""

import os
import tempfile
import weakref
from typing import Any

import numpy as np

from deploykit.data.tensors import Tensors
from deploykit.errors import ToolError

_Place = tuple[int, np.dtype[Any], tuple[int, ...]]


class Spool:
    """Tensors by a sample's number."""

    def __init__(self, most_bytes: float = float("inf")) -> None:
        self._file = tempfile.TemporaryFile(prefix="deploykit-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._places: dict[int, dict[str, _Place]] = {}
        self._room = most_bytes

    def __contains__(self, number: int) -> bool:
        return number in self._places

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, number: int) -> Tensors:
        arrays = {}
        for name, (offset, dtype, shape) in self._places[number].items():
            arrays[name] = np.empty(shape, dtype)
            self._file.seek(offset)
            self._file.readinto(arrays[name].reshape(-1).view(np.uint8).data)
        return arrays

    def offer(self, number: int, arrays: Tensors) -> None:
        """Keeps them, unless it is full."""
        self._room -= sum(array.nbytes for array in arrays.values())
        if self._room < 0:
            return
        places = {}
        try:
            for name, array in arrays.items():
                places[name] = self._file.seek(0, os.SEEK_END), array.dtype, array.shape
                self._file.write(array.tobytes())
            self._file.flush()
        except OSError as error:
            raise ToolError(
                f"cannot write a temporary file: {error.strerror}",
                "Set TMPDIR to a folder with more room.",
            ) from error
        self._places[number] = places
