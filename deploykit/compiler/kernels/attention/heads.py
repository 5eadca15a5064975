"""Addresses queries, keys and values, which are [batch, head, token, width] in either layout."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import tirx

from deploykit.compiler.building.values import Computed, Value, in_memory_order, order_of
from deploykit.compiler.tir import dims, loops
from deploykit.compiler.tir.code import Code, index, size
from deploykit.compiler.tir.stages import Buffer, Expr

TOKENS_FIRST = (0, 2, 1, 3)
"""The order in which a projection leaves them."""


def as_stored(value: Value) -> tuple[Value, bool]:
    """What a kernel is to take, and whether its axes are then in the order TOKENS_FIRST."""
    if isinstance(value, Computed) and order_of(value) == TOKENS_FIRST:
        return in_memory_order(value), True
    return value, False


@dataclass(frozen=True)
class Heads:
    """Each axis has its own index, so a plan can give a cache more rows than it has tokens."""

    buffer: Buffer
    has_tokens_first: bool = False

    def extent(self, axis: int) -> dims.Dim:
        return dims.plain(self.buffer.shape[TOKENS_FIRST[axis] if self.has_tokens_first else axis])

    @property
    def shape(self) -> dims.Shape:
        """Fit for arithmetic with indices."""
        return tuple(size(self.extent(axis)) for axis in range(4))

    def load(self, batch: Expr, head: Expr, token: Expr, first: Expr, lanes: int = 1) -> Expr:
        outer = (batch, token, head) if self.has_tokens_first else (batch, head, token)
        last = index(first) if lanes == 1 else tirx.Ramp(index(first), index(1), lanes)
        return tirx.BufferLoad(self.buffer, [*map(index, outer), last])


def in_tasks(extents: Sequence[dims.Dim], work: dims.Dim, write: Callable[..., None]) -> loops.Stmt:
    """A nest that threads share. `write` takes a Code, and an index for each extent."""

    def task(indices: list[Expr]) -> loops.Stmt:
        code = Code()
        write(code, *(code.let(index(each)) for each in indices))
        return code.finish()

    return loops.tasks(extents, work, task)


def scratch(code: Code, count: dims.Dim, dtype: str = "float32") -> Buffer:
    """Aligned for whole vectors."""
    declaration, buffer = loops.scratch(dims.plain(count), dtype)
    code.add(declaration)
    return buffer
