"""A table of bytes that no layer applies, on a CPU that looks up a vector at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from deploykit.compiler.building.context import Context
from deploykit.compiler.building.values import Computed, Value, in_memory_order
from deploykit.compiler.kernels.family import Routine, Work, tagged
from deploykit.compiler.microkernels.lookup import lookup_lanes, table_reader
from deploykit.compiler.target import Cpu
from deploykit.compiler.tir import dims, loops
from deploykit.compiler.tir.code import Code, index, load, size, smaller
from deploykit.compiler.tir.stages import Buffer, Expr

_VECTORS_PER_TASK = 128
# With fewer, a kernel of its own costs more than a loop among other operators.
_LEAST_BYTES = 1024


@dataclass(frozen=True)
class VectorLookup(Routine):
    """Its buffers are the bytes, the table and the output."""

    name: ClassVar[str] = "table"
    lanes: int

    def write(self, buffers: Sequence[Buffer], cpu: Cpu) -> loops.Stmt:
        source, table, output = buffers
        length = dims.product(map(dims.plain, output.shape))
        piece = _VECTORS_PER_TASK * self.lanes

        def task(place: list[Expr]) -> loops.Stmt:
            code = Code()
            first = code.let(index(place[0]) * piece)
            count = code.let(smaller(piece, size(length) - first))
            entries_of = table_reader(code, table, self.lanes)
            with code.loop(count // self.lanes) as vector:
                at = first + vector * self.lanes
                code.store(output, at, entries_of(load(source, at, self.lanes)))
            if not dims.is_value(dims.plain(length % self.lanes), 0):
                with code.loop(count % self.lanes) as back:
                    at = first + count - 1 - back
                    code.store(output, at, table_reader(code, table, 1)(load(source, at)))
            return code.finish()

        return loops.tasks([dims.ceil_div(length, piece)], dims.plain(2 * length), task)

    def work(self, buffers: Sequence[Buffer]) -> Work:
        return 0, []

    def portable(self) -> Self:
        return replace(self, lanes=1)


def lookup_in_vectors(context: Context, codes: Computed, table: Value) -> Value | None:
    """None where that would gain nothing."""
    rows = context.backend.microkernels
    lanes = lookup_lanes(rows[0].arithmetic) if rows else 1
    if lanes == 1 or dims.provably(dims.product(codes.shape) < _LEAST_BYTES):
        return None
    source = in_memory_order(codes)
    (result,) = context.emit.routine(
        "lookup",
        Routine.unscheduled,
        [source, table],
        [(source.shape, table.dtype)],
        notes=tagged(VectorLookup(lanes), {}),
    )
    assert isinstance(result, Computed)
    return replace(result, order=codes.order)
