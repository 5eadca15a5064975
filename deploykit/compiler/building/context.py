"""What a converter is given."""

import functools
from collections.abc import Callable, Generator, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import onnx

from deploykit.compiler.building.backend import Backend
from deploykit.compiler.building.emitter import Emitter
from deploykit.compiler.building.values import Constant, Symbolic, Value, from_dims, object_array
from deploykit.compiler.tir.dims import Dim
from deploykit.compiler.tuning.choices import Choices
from deploykit.errors import Unsupported
from deploykit.frontend import graphs


class Context(Protocol):
    backend: Backend
    emit: Emitter
    choices: Choices
    """What tuning chose for the node at hand."""

    def once(self, convert: Callable[..., Value], *arguments: Hashable) -> Value:
        """`convert(self, *arguments)`, shared between all the nodes that ask for it."""

    def apply(self, op_type: str, *inputs: Value | None, **attributes: Any) -> Value:
        """Converts a node that the model does not contain, folding it if its inputs allow."""

    def limit_size(self, size: Dim, most: int) -> bool:
        """If `size` is a dimension of an input, has larger inputs refused, and returns True."""

    def convert_function(
        self, function: onnx.FunctionProto, inputs: Sequence[Value | None]
    ) -> list[Value]:
        """Converts the body in which ONNX defines an operator."""

    def convert_graph(self, graph: onnx.GraphProto, inputs: Sequence[Value] = ()) -> list[Value]:
        """Converts the body of a loop, which may read the values around it."""

    def is_one(self, size: Dim) -> bool:
        """Where only a run can tell, the node is converted twice, once for each answer."""

    def unrolling(self, iterations: int) -> Generator[int]:
        """Yields each iteration's number. Raises TooLongToUnroll once they prove too many."""

    def looping(self, iterations: int | None) -> AbstractContextManager[None]:
        """Around the body of a loop that is not unrolled. None if only a run can count them."""


@dataclass(frozen=True)
class Node:
    proto: onnx.NodeProto
    inputs: Sequence[Value | None]
    opset: int
    """In which to look up its schema."""

    @property
    def op_type(self) -> str:
        return self.proto.op_type

    @functools.cached_property
    def attributes(self) -> dict[str, Any]:
        return graphs.attributes(self.proto)

    @property
    def operands(self) -> list[Value]:
        """All the inputs, for an operator that has no optional ones."""
        return [self[index] for index in range(len(self.inputs))]

    def __getitem__(self, index: int) -> Value:
        if (value := self.optional(index)) is None:
            raise Unsupported(f"its input {index} is missing")
        return value

    def optional(self, index: int) -> Value | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def is_known(self, *indices: int) -> bool:
        """Whether those inputs are absent, or have values at compile time."""
        return all(isinstance(self.optional(i), Constant | Symbolic | None) for i in indices)

    def integers(self, index: int) -> list[Dim]:
        """The entries of a shape, a list of axes or the like. Empty if that input is absent."""
        value = self.optional(index)
        if value is None:
            return []
        if not isinstance(value, Constant | Symbolic):
            raise NeedsValue(f"its input {index} is not known until it runs")
        return list(object_array(value.array).flat)

    def integer(self, index: int, default: Dim | None = None) -> Dim:
        entries = self.integers(index) or ([] if default is None else [default])
        if len(entries) != 1:
            raise Unsupported(f"its input {index} must be one number")
        return entries[0]

    def axes(self, index: int, rank: int) -> list[int]:
        return [normalised_axis(axis, rank) for axis in self.integers(index)]

    def axis(self, default: int, rank: int) -> int:
        return normalised_axis(self.attributes.get("axis", default), rank)

    def real(self, name: str, default: float) -> float:
        """A float attribute. Its default is a float32 too, which shows in a float64 model."""
        return float(np.float32(self.attributes.get(name, default)))

    def choice(self, name: str, *choices: str) -> str:
        """An attribute that names one of `choices`, by default the first."""
        chosen: str = self.attributes.get(name, choices[0])
        if chosen not in choices:
            raise Unsupported(f"its '{name}' is '{chosen}', not one of {', '.join(choices)}")
        return chosen


class NeedsValue(Unsupported):
    """The node may compile once an input of the model is frozen."""


class NeedsFixedShape(Unsupported):
    """The node may compile once the symbolic dimensions of the model's inputs are fixed."""


class OverLimit(Unsupported):
    """The model asks for too much, whether or not a run would reach the node."""


class Retry(Exception):
    """No fault: whoever catches it converts the node in another way."""


class TooLongToUnroll(Retry):
    """A loop is to be left as a loop."""


Converter = Callable[[Context, Node], Value | Sequence[Value]]


def normalised_axis(axis: Dim, rank: int) -> int:
    if not isinstance(axis, int):
        raise NeedsFixedShape("an axis is computed from a symbolic dimension")
    if not -rank <= axis < rank:
        raise Unsupported(f"axis {axis} is out of range for {rank} dimensions")
    return axis % rank


def reshaped(context: Context, value: Value, shape: Sequence[Dim]) -> Value:
    if any(isinstance(dim, int) and dim == 0 for dim in shape):
        return context.apply("Reshape", value, from_dims(list(shape)), allowzero=1)
    return context.apply("Reshape", value, from_dims(list(shape)))


def along_axis(context: Context, vector: Value, axis: int, rank: int) -> Value:
    """A vector, shaped to broadcast along one of so many axes."""
    return reshaped(context, vector, [-1] + [1] * (rank - axis - 1))


def per_channel(context: Context, value: Value, rank: int) -> Value:
    return along_axis(context, value, 1, rank)


def cast(context: Context, value: Value, dtype: str) -> Value:
    if value.dtype == dtype:
        return value
    return context.apply("Cast", value, to=graphs.element_type(dtype))
