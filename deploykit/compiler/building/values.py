"""What an ONNX value can be while a graph is imported."""

import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tvm import relax

from deploykit.compiler.tir.dims import Dim, Shape, plain
from deploykit.data.tensors import Array

Order = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Constant:
    """Known at compile time."""

    array: Array

    @property
    def shape(self) -> Shape:
        return tuple(self.array.shape)

    @property
    def dtype(self) -> str:
        return self.array.dtype.name


@dataclass(frozen=True, eq=False)
class Symbolic:
    """A small integer tensor whose entries are dimensions, some known only at run time."""

    array: Array
    dtype: str = "int64"

    @property
    def shape(self) -> Shape:
        return tuple(self.array.shape)


@dataclass(frozen=True, eq=False)
class Weight:
    """A source weight, or something that the weight transform derives from those."""

    name: str
    shape: Shape
    dtype: str


@dataclass(frozen=True, eq=False)
class Computed:
    """Computed on the device. Memory axis `i` holds the ONNX value's axis `order[i]`.

    So a Transpose costs nothing until some kernel needs another order, and convolutions hand
    channels-last data to each other.
    """

    expr: relax.Expr
    order: Order
    deferred_nodes: tuple[str, ...] = field(default=())
    """Nodes that made no kernel. They are credited to whichever kernel reads this value."""
    known: Array | None = None
    """Of a shape that is only partly computed, each entry as a dimension, or None."""

    @functools.cached_property
    def shape(self) -> Shape:
        stored = self.expr.ty.shape.values
        return tuple(plain(stored[self.order.index(axis)]) for axis in range(len(self.order)))

    @property
    def dtype(self) -> str:
        return str(self.expr.ty.dtype.dtype)


@dataclass(frozen=True, eq=False)
class Listed:
    """A sequence whose length is known at compile time. With `is_absent`, an empty optional."""

    items: tuple["Value", ...]
    element_dtype: str
    is_absent: bool = False
    shape: Shape = ()
    dtype: str = "sequence"


@dataclass(frozen=True, eq=False)
class Ragged:
    """A sequence whose length is known only at run time. Its tensors all have one rank."""

    elements: "Value"
    """Those of all its tensors, in one vector."""
    shapes: "Value"
    """A row of int64 for each tensor: its number of elements, and then its shape."""
    common: tuple[Dim | None, ...]
    """For each axis, the size that all its tensors have, if that is known."""
    shape: Shape = ()
    dtype: str = "sequence"

    @property
    def element_dtype(self) -> str:
        return self.elements.dtype


Value = Constant | Symbolic | Weight | Computed | Listed | Ragged


def identity_order(rank: int) -> Order:
    return tuple(range(rank))


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def order_of(value: Value) -> Order:
    return value.order if isinstance(value, Computed) else identity_order(len(value.shape))


def in_memory_order(value: Computed) -> Computed:
    """The same tensor, with its axes numbered as they lie in memory."""
    return Computed(value.expr, identity_order(len(value.order)))


def scalar(number: Any, dtype: str) -> Constant:
    return Constant(np.array(number).astype(dtype))


def from_dims(entries: Any, dtype: str = "int64") -> Constant | Symbolic:
    """From a dimension, or a nested list or object array of them."""
    array = object_array(entries)
    array = object_array(np.frompyfunc(plain, 1, 1)(array))
    if all(isinstance(entry, int) for entry in array.flat):
        return Constant(array.astype(np.int64).astype(dtype))
    return Symbolic(array, dtype)


def object_array(entries: Any) -> Array:
    """Unlike numpy.array, does not take an expression for a sequence because it can be indexed."""
    if isinstance(entries, np.ndarray):
        return entries.astype(object)
    array = np.empty(len(entries) if isinstance(entries, list | tuple) else (), dtype=object)
    for index in np.ndindex(array.shape):
        array[index] = entries[index[0]] if index else entries
    return array


def known_entries(value: Value) -> Array:
    """Those of a small tensor, as dimensions or floats. None for one that only a run can tell."""
    if isinstance(value, Constant | Symbolic):
        return object_array(value.array)
    if isinstance(value, Computed) and value.known is not None:
        return value.known
    return np.full(value.shape, None, object)
