"""A model from another format: its translation to ONNX, and its own runtime as the reference."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import onnx

from deploykit.data.quantization import Ends
from deploykit.data.state import Initial, State
from deploykit.data.tensors import Array, Tensors
from deploykit.frontend.runner import Runner

EXACT = "deploykit.exact"
"""Marks a node whose results are the same on every machine, to the bit."""
ROUNDS = "deploykit.rounds"
"""Marks a node that rounds its first operand to steps, so that its last bit can decide one."""
DETAIL = "deploykit.detail"
"""Marks a node that is only our way to compute an operator, and no branch or activation in it."""
SHIFTS_LEFT = "deploykit.shifts_left"
"""Marks a Mul by powers of two before a Requantize, whose shift is 31 wherever they are not 1."""
SHORTCUT = "deploykit.shortcut"
"""On an operator's last node, as JSON: one `operator` of the compiler's that gives the same bits,
with its `attributes` and `operands`. Each operand is a path: which input to follow at each node."""
USERS_OPERATOR = "deploykit.op_type"
"""The operator in the user's file that a node is part of."""

FORMAT = "deploykit.format"
"""In a model's metadata: the format that it was translated from."""
ALIASES = "deploykit.input_aliases"
"""In a model's metadata, as JSON: the input that each other name stands for."""
TENSOR_NAMES = "deploykit.tensor_names"
"""In a model's metadata, as JSON: the file's own name for each input's and output's tensor."""
SIGNATURE = "deploykit.signature"
"""In a model's metadata, as JSON: the key of the signature that was translated, or null."""
STATE = "deploykit.state"
"""In a model's metadata, as JSON: for each variable, its `name`, the initializer with its `initial`
value, and the value that holds its `final` one."""


class OwnRuntime(Runner, Protocol):
    """Runs the user's file, each time from its initial state."""

    notes: list[str]
    quantized_ends: Ends

    def values(self, inputs: Tensors) -> dict[str, Array]:
        """The results of the file's top-level operators, by their names in the translation."""

    def by_floats(self, name: str, inputs: Tensors) -> Array:
        """One of `values`, in its steps, as its operator's float kernel gives it."""

    def stream(
        self, samples: Iterable[Tensors], states: Sequence[State], initial: Initial
    ) -> Iterator[Tensors]:
        """The outputs of each step, with its variables and `states` carried from the one before."""


@dataclass(frozen=True)
class Translated:
    model: onnx.ModelProto
    runtime: OwnRuntime


def is_marked(node: onnx.NodeProto, mark: str) -> bool:
    return any(entry.key == mark for entry in node.metadata_props)


def mark_as_added(node: onnx.NodeProto) -> None:
    """For a node that deploykit added, and that reports do not count among the user's operators."""
    node.metadata_props.add(key=USERS_OPERATOR, value="variable")


def metadata_of(model: onnx.ModelProto) -> Mapping[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}
