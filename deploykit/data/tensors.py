"""Descriptions of tensors, and the one in-memory form that arrays take."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Tensors = Mapping[str, Array]

NEAR_WHOLE = 2**-10
"""Added before an interpolated integer is truncated, so that rounding cannot cost it a step."""

# DLPack's type code for each dtype that a device can hold.
DLPACK_CODES = {
    **dict.fromkeys(("int8", "int16", "int32", "int64"), 0),
    **dict.fromkeys(("uint8", "uint16", "uint32", "uint64"), 1),
    **dict.fromkeys(("float16", "float32", "float64"), 2),
    "bfloat16": 4,
    "bool": 6,
}
_FLOAT8 = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
# With those that only files hold.
STORED_CODES = {
    **DLPACK_CODES,
    **dict.fromkeys(("complex64", "complex128"), 5),
    **{f"float8_{name}": code for code, name in enumerate(_FLOAT8, 7)},
}
# The width of each type that only weights, and values inside a graph, can have.
NARROW_BITS = {
    **dict.fromkeys(("int2", "uint2"), 2),
    **dict.fromkeys(("int4", "uint4", "float4_e2m1fn"), 4),
    **{f"float8_{name}": 8 for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")},
}


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: str
    shape: tuple[int | str, ...]
    """A string is a symbolic dimension."""

    def with_free_sizes(self) -> "TensorSpec":
        shape = tuple(f"{self.name}[{axis}]" for axis in range(len(self.shape)))
        return TensorSpec(self.name, self.dtype, shape)

    def with_sizes(self, sizes: Mapping[str, int]) -> "TensorSpec":
        shape = tuple(sizes.get(dim, dim) if isinstance(dim, str) else dim for dim in self.shape)
        return TensorSpec(self.name, self.dtype, shape)

    def __str__(self) -> str:
        return f"'{self.name}' ({self.dtype} {format_shape(self.shape)})"


@dataclass(frozen=True)
class Noise:
    """How far rounding alone moves a tensor's values."""

    rms: float
    largest: float


def format_shape(shape: Iterable[object]) -> str:
    return f"[{', '.join(map(str, shape))}]"


@functools.cache
def dtype_name(dtype: np.dtype[Any]) -> str:
    """NumPy takes as long to spell `dtype.name` as to add two small arrays."""
    return dtype.name


def is_float(dtype: str) -> bool:
    return "float" in dtype


def is_half(dtype: str) -> bool:
    return dtype in ("float16", "bfloat16")


def little_endian(array: Array) -> Array:
    """The same values, row-major and little-endian."""
    dtype = array.dtype.newbyteorder("<") if array.dtype.byteorder == ">" else array.dtype
    return np.asarray(array, dtype=dtype, order="C")


def raw_bytes(array: Array) -> memoryview:
    return little_endian(array).reshape(-1).view(np.uint8).data


@functools.cache
def dlpack_type(dtype: np.dtype[Any]) -> tuple[int, int, int]:
    """Code, bits and lanes."""
    return STORED_CODES[dtype.name], dtype.itemsize * 8, 1


@functools.cache
def numpy_type(code: int, bits: int, lanes: int) -> np.dtype[Any]:
    # It teaches NumPy the names of bfloat16 and float8. Importing it takes longer than all the rest
    # of a command that handles no tensors, and those that do also get it with ONNX.
    import ml_dtypes  # noqa: F401

    for name in STORED_CODES:
        if dlpack_type(np.dtype(name)) == (code, bits, lanes):
            found: np.dtype[Any] = np.dtype(name)
            return found
    raise ValueError(f"unknown element type (code {code}, {bits} bits, {lanes} lanes)")
