"""What an operator's translator is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from deploykit.data.tensors import Array
from deploykit.errors import Unsupported
from deploykit.frontend.tflite.builder import Builder, Value
from deploykit.frontend.tflite.file import File, Operator, Tensor
from deploykit.frontend.tflite.schema import name_of, schema


@dataclass(frozen=True)
class Complex:
    real: Value
    imaginary: Value


@dataclass(frozen=True)
class Handle:
    """Names a resource variable."""

    name: str


Operand = Value | Complex | Handle


class Context(Protocol):
    file: File
    builder: Builder
    state: dict[Handle | Tensor, Value]
    """The present value of each variable."""
    tables: dict[Operator, Array | None]
    """Those that LiteRT has computed. None where that failed, for this operator or another."""

    def call(self, subgraph: int, arguments: Sequence[Operand]) -> list[Operand]:
        """Translates a subgraph into the builder's present body."""

    def declare(self, variable: Handle | Tensor, initial: Array) -> None: ...

    def initial(self, variable: Handle | Tensor) -> Value: ...

    def is_exact(self, tensor: Tensor) -> bool:
        """Whether it is the same on every machine, to the bit."""

    def is_moderate(self, tensor: Tensor) -> bool:
        """Whether it comes from a layer, by no operator that makes infinities of usual values."""

    def maker(self, tensor: Tensor) -> "Call | None":
        """The operator of which it is a result."""


@dataclass(frozen=True)
class Call:
    context: Context
    operator: Operator
    operands: Sequence[Operand | None]

    @property
    def kind(self) -> str:
        return self.operator.kind

    @property
    def builder(self) -> Builder:
        return self.context.builder

    @property
    def result(self) -> Tensor:
        """What the file says of the first output."""
        return self.operator.outputs[0]

    @property
    def values(self) -> list[Value]:
        return [self[index] for index in range(len(self.operands))]

    def has(self, index: int) -> bool:
        return index < len(self.operands) and self.operands[index] is not None

    def __getitem__(self, index: int) -> Value:
        if not self.has(index):
            raise Unsupported(f"its input {index} is missing")
        if not isinstance(operand := self.operands[index], Value):
            raise Unsupported(f"its input {index} is of type {self.tensor(index).dtype}")
        return operand

    def tensor(self, index: int) -> Tensor:
        """What the file says of an input."""
        if not self.has(index) or (tensor := self.operator.inputs[index]) is None:
            raise Unsupported(f"its input {index} is missing")
        return tensor

    def array(self, index: int) -> Array:
        """An input that the translation depends on."""
        if (array := self[index].array) is None:
            hint = "If that comes from an input of the model, use --const or --shape."
            raise Unsupported(f"its input {index} is not known until it runs", hint)
        return array

    def integers(self, index: int) -> list[int]:
        return [int(entry) for entry in self.array(index).flat]

    def entries(self, index: int) -> list[int | Value]:
        """Of a short list, such as a shape: a number for each that is known, else a scalar."""
        if self[index].array is not None:
            return list(self.integers(index))
        flat = self[index].cast("int64").reshape(-1)
        scalars = [flat.take(position) for position in range(flat.fixed(0))]
        return [scalar if scalar.array is None else int(scalar.array) for scalar in scalars]

    def options(self, table: str) -> Any:
        """The schema's record of that name, with its defaults if the file has none."""
        record = getattr(schema(), f"{table}OptionsT")
        return self.operator.options if isinstance(self.operator.options, record) else record()

    @property
    def activation(self) -> str:
        number = getattr(self.operator.options, "fusedActivationFunction", 0)
        return name_of("ActivationFunctionType", number)

    @property
    def is_moderate(self) -> bool:
        return all(self.context.is_moderate(tensor) for tensor in self.operator.inputs if tensor)

    def unsupported_types(self) -> Unsupported:
        types = ", ".join(dict.fromkeys(t.stored_type for t in self.operator.inputs if t))
        return Unsupported(f"it is not supported from {types} to {self.result.stored_type}")


Translator = Callable[[Call], Operand | Sequence[Operand]]


def normalised_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Unsupported(f"axis {axis} is out of range for {rank} dimensions")
    return axis % rank
