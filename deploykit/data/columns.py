"""Reads the arrays in a file one row at a time, so that none has to fit in memory."""

import json
import math
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, Protocol

import numpy as np

from deploykit.data.array_files import SAFETENSORS_TYPES
from deploykit.data.tensors import Array
from deploykit.errors import InputError
from deploykit.support.files import check_readable

UNNAMED = "arr_0"
"""What numpy.savez calls an array that was given no name. That of an .npy is called so too."""

MAX_ROW_BYTES = 2**31 - 1
_SKIP_BYTES = 2**20
_FAULTS = (
    *(ValueError, OSError, OverflowError, RuntimeError, SyntaxError, EOFError, TokenError),
    *(zipfile.BadZipFile, zlib.error),
)

_Open = Callable[[], AbstractContextManager[IO[bytes]]]


class Column(Protocol):
    """One array of a dataset. Its first axis counts the samples."""

    @property
    def dtype(self) -> np.dtype[Any]: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    def rows(self, numbers: Sequence[int]) -> Iterator[Array]:
        """`numbers` must ascend. A scalar is the same in every row."""


@dataclass(frozen=True)
class ArrayColumn:
    array: Array

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.array.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    def rows(self, numbers: Sequence[int]) -> Iterator[Array]:
        return (self.array[number, ...] if self.shape else self.array for number in numbers)


@dataclass(frozen=True)
class _StoredColumn:
    path: Path
    opened: _Open
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    is_column_major: bool = False

    def rows(self, numbers: Sequence[int]) -> Iterator[Array]:
        with _reading(self.path), self.opened() as file:
            if self.is_column_major or not self.shape:
                # Each of its rows is spread over the whole array.
                whole = self._read(file, self.offset, self.shape[::-1]).T
                yield from ArrayColumn(whole).rows(numbers)
                return
            size = math.prod(self.shape[1:]) * self.dtype.itemsize
            for number in numbers:
                yield self._read(file, self.offset + number * size, self.shape[1:])

    def _read(self, file: IO[bytes], start: int, shape: tuple[int, ...]) -> Array:
        size = math.prod(shape) * self.dtype.itemsize
        if size > MAX_ROW_BYTES:
            raise ValueError(f"{size:,} bytes must be read at once; the limit is {MAX_ROW_BYTES:,}")
        if isinstance(file, zipfile.ZipExtFile):
            # Its own seek reads 16 MB at a time.
            while file.tell() < start and file.read(min(start - file.tell(), _SKIP_BYTES)):
                pass
        else:
            file.seek(start)
        return np.frombuffer(file.read(size), self.dtype).reshape(shape)


def read_columns(path: Path) -> dict[str, Column]:
    """Describes each array in an .npy, .npz or .safetensors file, and reads none."""
    check_readable(path, "file of arrays")
    if path.suffix.lower() == ".safetensors":
        return _safetensors_columns(path)
    if path.suffix.lower() not in (".npy", ".npz"):
        raise InputError(
            f"{path}: unknown kind of dataset",
            "Use .npz, .npy, .safetensors, .csv or a folder with a file for each sample.",
        )
    with _reading(path):
        with path.open("rb") as file:
            is_archive = file.read(2) == b"PK"
        if not is_archive:
            return {UNNAMED: _numpy_column(path, lambda: path.open("rb"), path.stat().st_size)}
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
        return {
            member.filename.removesuffix(".npy"): _numpy_column(
                path, partial(_member, path, member.filename), member.file_size
            )
            for member in members
        }


@contextmanager
def _member(path: Path, name: str) -> Iterator[IO[bytes]]:
    with zipfile.ZipFile(path) as archive, archive.open(name) as member:
        yield member


def _numpy_column(path: Path, opened: _Open, size: int) -> Column:
    formats = np.lib.format
    with opened() as file:
        is_first_version = formats.read_magic(file) == (1, 0)
        read = formats.read_array_header_1_0 if is_first_version else formats.read_array_header_2_0
        shape, is_column_major, dtype = read(file)
        offset = file.tell()
    if dtype == np.dtype("V2"):
        dtype = np.dtype("bfloat16")
    # One of Python objects, such as file names, may be there as long as nobody asks for it.
    if not dtype.hasobject and (
        min(shape, default=0) < 0 or offset + math.prod(shape) * dtype.itemsize > size
    ):
        raise ValueError("it is truncated")
    return _StoredColumn(path, opened, offset, dtype, shape, is_column_major)


def _safetensors_columns(path: Path) -> dict[str, Column]:
    import safetensors

    # The library checks the header. Its own reader maps the file, which then counts as memory.
    try:
        with safetensors.safe_open(path, "numpy"), path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
        return {
            name: _StoredColumn(
                path,
                lambda: path.open("rb"),
                start + entry["data_offsets"][0],
                np.dtype(SAFETENSORS_TYPES[entry["dtype"]]),
                tuple(entry["shape"]),
            )
            for name, entry in header.items()
            if name != "__metadata__"
        }
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise InputError(f"{path}: not a readable safetensors file: {error}") from error


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except _FAULTS as error:
        raise InputError(f"{path}: not a readable file of arrays: {error}") from error
