"""What the recurrent kernels of floats and of bytes share."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from tvm import tirx

from deploykit.compiler.building.context import Context
from deploykit.compiler.building.values import Value
from deploykit.compiler.kernels.family import Routine, Work, tagged
from deploykit.compiler.kernels.recurrent.cell import Cell
from deploykit.compiler.target import Cpu
from deploykit.compiler.tir import dims, loops
from deploykit.compiler.tir.loops import load
from deploykit.compiler.tir.stages import Buffer, Expr

INITIAL_STATES = ("initial_hidden", "initial_cell")


@dataclass(frozen=True)
class Buffers:
    inputs: Mapping[str, Buffer]
    """`given` is [step, sequence, direction and column]: the inputs' share of every gate."""
    outputs: Buffer
    last_states: Sequence[Buffer]

    @property
    def steps(self) -> dims.Dim:
        return dims.plain(self.outputs.shape[0])

    @property
    def batch(self) -> dims.Dim:
        return dims.plain(self.outputs.shape[2])

    def length(self, sequence: Expr) -> dims.Dim:
        return load(self.inputs["lengths"], sequence) if "lengths" in self.inputs else self.steps

    def initial(self, state: int, *index: Expr) -> Expr:
        if INITIAL_STATES[state] not in self.inputs:
            return tirx.const(0, self.outputs.dtype)
        return load(self.inputs[INITIAL_STATES[state]], *index)


@dataclass(frozen=True)
class RecurrentLayer(Routine):
    name: ClassVar[str] = "recurrent"
    has_functions: ClassVar[bool] = True
    cells: tuple[Cell, ...]
    """One for each direction."""
    operands: tuple[str, ...]
    """The names of its inputs. One that the model leaves out is not among them."""
    lanes: int

    @abstractmethod
    def loops_over(self, buffers: Buffers, cpu: Cpu) -> loops.Stmt: ...

    def write(self, buffers: Sequence[Buffer], cpu: Cpu) -> loops.Stmt:
        named = self._named(buffers)
        return loops.sequence([self._check_lengths(named), self.loops_over(named, cpu)])

    def work(self, buffers: Sequence[Buffer]) -> Work:
        named = self._named(buffers)
        return sum(2 * cell.size * cell.width for cell in self.cells), [named.steps, named.batch]

    def emit(self, context: Context, operands: Mapping[str, Value]) -> list[Value]:
        """Gives every step's hidden state, and then the last states."""
        cell, directions, given = self.cells[0], len(self.cells), operands["given"]
        steps, batch, _ = given.shape
        shapes = [[steps, directions, batch, cell.size]]
        shapes += [[directions, batch, cell.size]] * cell.state_count

        def unscheduled(*buffers: Buffer) -> loops.Stmt:
            return context.backend.finish_routine(
                self.portable().write(buffers, context.backend.cpu)
            )

        return context.emit.routine(
            cell.kind.lower(),
            unscheduled,
            [operands[name] for name in self.operands],
            [(shape, given.dtype) for shape in shapes],
            tagged(self, {}),
        )

    def _named(self, buffers: Sequence[Buffer]) -> Buffers:
        outputs, *last_states = buffers[len(self.operands) :]
        return Buffers(dict(zip(self.operands, buffers, strict=False)), outputs, last_states)

    def _check_lengths(self, buffers: Buffers) -> loops.Stmt:
        def check(sequence: Expr) -> loops.Stmt:
            length = buffers.length(sequence)
            message = f"a sequence length of {self.cells[0].kind} is out of range"
            fits = tirx.all(length >= 0, length <= buffers.steps)
            return loops.require(fits, "IndexError", message)

        if "lengths" not in buffers.inputs:
            return loops.sequence([])
        return loops.loop(buffers.batch, check)
