"""What a converter is given."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import onnx

from deploykit.compiler.dims import Dim
from deploykit.compiler.emitter import Emitter
from deploykit.compiler.target import Cpu
from deploykit.compiler.values import Constant, Symbolic, Value, from_dims, object_array


class Context(Protocol):
    cpu: Cpu
    emit: Emitter
    opset: int
    max_sizes: dict[str, int]
    dequantized: dict[str, "Node"]
    """The DequantizeLinear node that made a value, by the value's name."""

    def once(self, convert: Callable[..., Value], *arguments: Hashable) -> Value:
        """`convert(self, *arguments)`, shared between all the nodes that ask for it."""

    def apply(self, op_type: str, *inputs: Value, **attributes: Any) -> Value:
        """Converts a node that the model does not contain, folding it if its inputs allow."""

    def convert_nodes(
        self, nodes: Sequence[onnx.NodeProto], scope: dict[str, Value | None]
    ) -> None:
        """Converts the body of a function, and adds what it makes to `scope`."""

    def convert_graph(
        self, graph: onnx.GraphProto, inputs: Sequence[Value] = ()
    ) -> list[Value]: ...


@dataclass(frozen=True)
class Node:
    proto: onnx.NodeProto
    inputs: Sequence[Value | None]
    attributes: dict[str, Any]

    def __getitem__(self, index: int) -> Value:
        if (value := self.optional(index)) is None:
            raise ValueError(f"its input {index} is missing")
        return value

    def optional(self, index: int) -> Value | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def integers(self, index: int, attribute: str | None = None) -> list[Dim] | None:
        """An input that older operator sets passed as an attribute. None if both are absent."""
        if attribute in self.attributes:
            return list(self.attributes[attribute])
        value = self.optional(index)
        if value is None:
            return None
        if not isinstance(value, Constant | Symbolic):
            raise NotKnownYet
        return list(object_array(value.array).flat)

    def axis(self, default: int, rank: int) -> int:
        return normalised_axis(self.attributes.get("axis", default), rank)


class NotKnownYet(Exception):
    """Our converter needs a value that only the device will know. TVM's may manage without."""


class NeedsValue(ValueError):
    """The node may compile once an input of the model is frozen."""


Converter = Callable[[Context, Node], Value | Sequence[Value]]


def normalised_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for {rank} dimensions")
    return axis % rank


def reshaped(context: Context, value: Value, shape: Sequence[Dim]) -> Value:
    return context.apply("Reshape", value, from_dims(list(shape)))


def per_channel(context: Context, value: Value, rank: int) -> Value:
    """A vector, shaped to broadcast along axis 1."""
    return reshaped(context, value, [-1] + [1] * (rank - 2))
