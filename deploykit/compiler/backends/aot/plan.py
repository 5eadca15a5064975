"""A static plan: the steps of a run, and the place of each tensor. It holds nothing of TVM's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal

import numpy as np

from deploykit.data.state import GENERATOR
from deploykit.data.tensors import Array


class Status(IntEnum):
    """What the exported function returns."""

    OK = 0
    BAD_DATA = 1
    TOO_LARGE = 2


@dataclass(frozen=True)
class Variable:
    """A size that is known only during a run."""

    index: int

    def __str__(self) -> str:
        return f"SIZE({self.index})"


Size = int | Variable
"""As text, either is an expression of C."""

BlockKind = Literal[
    "workspace", "weight", "constant", "input", "output", "state", "tensor", "buffer"
]
"""The VM passes a tensor. A buffer is a part of the workspace that each run places anew."""


@dataclass(eq=False)
class Block:
    """Memory that one or more tensors view."""

    kind: BlockKind
    size: int
    index: int = 0
    """Among those of its kind."""
    made_by: str = ""
    """For reports: an ONNX value, or else the nodes that write it."""
    offset: int = 0
    """In the workspace."""
    rows: int = 1
    """If a loop collects rows in it, the most that there can be."""
    pitch: Size | None = None
    """Of a key-value cache, the tokens that each head has room for."""

    @property
    def is_callers(self) -> bool:
        """Such memory is aligned only for its elements."""
        return self.kind in ("input", "output", "state")


@dataclass(frozen=True)
class Operand:
    block: Block
    dtype: str
    shape: tuple[Size, ...]
    offset: int = 0
    """In bytes, within the block."""

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    @property
    def count(self) -> str:
        return " * ".join(map(str, self.shape)) or "1"


@dataclass(frozen=True, eq=False)
class KernelUse:
    """One call of a kernel, as the VM would make it."""

    name: str
    nodes: tuple[str, ...]
    arguments: tuple[Operand | Size, ...]
    """Its inputs, then any sizes, then its results."""
    result_count: int
    checks: tuple[str, ...]
    """What it would say if it failed."""

    @property
    def operands(self) -> list[Operand]:
        return [argument for argument in self.arguments if isinstance(argument, Operand)]

    @property
    def results(self) -> list[Operand]:
        return self.operands[-self.result_count :]


@dataclass(eq=False)
class Call:
    """Runs one stage of a kernel."""

    kernel: KernelUse
    stage: int
    is_last: bool
    arguments: list[Operand | Size]
    tasks: Size | None
    """The iterations that threads may share. None if it runs on one."""
    private: int = 0
    """Its last so many arguments are scratch, of which each thread needs its own."""
    may_overwrite: Sequence[tuple[int, int]] = ()
    """Positions of an input and of a result that can be one array."""
    needs_alignment: frozenset[int] = frozenset()
    """Positions of arrays that it reads in wider units than their elements."""
    in_place: list[tuple[int, int]] = field(default_factory=list)
    """Those of `may_overwrite` that are."""
    pitched: list[int] = field(default_factory=list)
    """Positions of key-value caches. Their pitches are the last arguments before the scratch."""
    unless: Variable | None = None
    """A run in which this is set skips it."""
    symbol: str = ""

    @property
    def overwritten_inputs(self) -> dict[int, Operand]:
        """By position, the kernel's inputs whose memory may be reused by the end of this stage."""
        overwritten = {source for source, _ in self.in_place}
        lasting = [each for i, each in enumerate(self.arguments) if i not in overwritten]
        blocks = {each.block for each in lasting if isinstance(each, Operand)}
        return {
            position: operand
            for position, operand in enumerate(self.kernel.arguments[: -self.kernel.result_count])
            if isinstance(operand, Operand)
            and operand.block.kind in ("workspace", "buffer")
            and operand.block not in blocks
        }


@dataclass(frozen=True)
class Copy:
    source: Operand
    target: Operand
    start: Size = 0
    """In elements of the target."""


@dataclass(frozen=True)
class SetSize:
    """Computes a size, and ends the run if it is out of range. A limit of None cannot be passed."""

    variable: Variable
    value: str
    least: int | None = None
    most: int | None = None


@dataclass(frozen=True)
class ReadSize:
    """As `SetSize`, from a vector of int64."""

    variable: Variable
    vector: Operand
    position: int
    most: int


@dataclass(frozen=True)
class Require:
    """Ends the run unless two sizes are equal."""

    found: str
    needed: str
    may_be_unset: bool = False
    """Whether -1 will do as well."""

    @property
    def condition(self) -> str:
        equal = f"{self.found} == {self.needed}"
        return f"{self.found} == -1 || {equal}" if self.may_be_unset else equal


@dataclass(frozen=True)
class TellSize:
    """Writes a size where the caller will find it."""

    place: str
    size: Size


@dataclass(frozen=True)
class Control:
    kind: Literal["if", "else", "while", "end"]
    condition: Operand | None = None


Step = Call | Copy | SetSize | ReadSize | Require | TellSize | Control


@dataclass(frozen=True)
class Port:
    """An input, an output or a state of the exported function."""

    role: Literal["input", "output", "state"]
    number: int
    name: str
    """The model's own. A state has its input's."""
    dtype: str
    max_shape: tuple[int, ...]
    count: int
    """The elements that it needs room for."""
    varies: bool
    """Whether a shape is passed beside it."""
    output_name: str = ""
    """Of a state."""
    initial_shape: tuple[int, ...] = ()
    """Of a state. With -1, the first run takes that size from the inputs."""
    pitch: int = 0
    """Of a key-value cache that grows in place, the tokens that each head has room for."""

    @property
    def identifier(self) -> str:
        return f"{self.role}{self.number}"

    @property
    def is_generator(self) -> bool:
        return self.name == GENERATOR


@dataclass(frozen=True)
class Peak:
    """The moment at which the workspace is fullest."""

    nodes: tuple[str, ...] = ()
    """Those being computed."""
    alive: tuple[tuple[str, int], ...] = ()
    """What each tensor is, and its bytes, largest first."""


@dataclass
class Plan:
    alignment: int
    steps: list[Step] = field(default_factory=list)
    inputs: list[Port] = field(default_factory=list)
    outputs: list[Port] = field(default_factory=list)
    states: list[Port] = field(default_factory=list)
    tensors: list[Operand] = field(default_factory=list)
    """In place of ports, if the VM runs it."""
    buffer_count: int = 0
    constants: list[Array] = field(default_factory=list)
    variable_count: int = 0
    arena_bytes: int = 0
    """Of the workspace, from its first aligned byte."""
    thread_bytes: int = 0
    """What each further thread adds."""
    peak: Peak = Peak()

    @property
    def workspace_bytes(self) -> int:
        return self.arena_bytes + self.alignment - 1

    @property
    def ports(self) -> list[Port]:
        return [*self.inputs, *self.outputs, *self.states]

    @property
    def takes_state(self) -> bool:
        """Whether callers pass one. The library itself keeps a lone generator of random numbers."""
        return not all(port.is_generator for port in self.states)

    @property
    def calls(self) -> list[Call]:
        return [step for step in self.steps if isinstance(step, Call)]

    def aligned(self, size: int) -> int:
        return -(-size // self.alignment) * self.alignment


def operands_of(step: Step) -> Iterator[Operand]:
    """Those that must be alive during it."""
    if isinstance(step, Call):
        yield from (argument for argument in step.arguments if isinstance(argument, Operand))
        if step.is_last:
            # An observer reads them once the kernel has finished.
            yield from step.kernel.results
    elif isinstance(step, Copy):
        yield from (step.source, step.target)
    elif isinstance(step, ReadSize):
        yield step.vector
    elif isinstance(step, Control) and step.condition:
        yield step.condition
