"""The innermost loop of every tiled schedule: a tile of accumulators that stays in registers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from deploykit.compiler.tir import dims, loops
from deploykit.compiler.tir.stages import Buffer, Expr

Element = Callable[[int, Expr], Expr]
"""Takes a row of the tile and a column."""


@dataclass(frozen=True)
class RegisterTile:
    mr: int
    nr: int
    lanes: int
    dtype: str
    unroll: int
    word_bits: int

    @property
    def slots(self) -> list[tuple[int, int]]:
        """The row and first column of each register."""
        return [(r, first) for r in range(self.mr) for first in range(0, self.nr, self.lanes)]

    def fill(self, target: Buffer, value: Element, offset: Expr = 0) -> loops.Stmt:
        def slot(row: int, first: int) -> loops.Stmt:
            place = offset + row * self.nr + first
            return loops.vector(
                self.lanes, lambda j: loops.store(target, [place + j], value(row, first + j))
            )

        return loops.sequence(slot(*place) for place in self.slots)

    def read(self, source: Buffer, offset: Expr = 0) -> Element:
        return lambda row, column: loops.load(source, offset + row * self.nr + column)

    def held(
        self, sum_into: Callable[[Buffer], loops.Stmt], end: Callable[[Buffer], loops.Stmt]
    ) -> loops.Stmt:
        """`end` must copy the result out: a variable index would keep the tile in memory."""
        return loops.with_scratch(
            self.mr * self.nr, self.dtype, lambda each: loops.sequence([sum_into(each), end(each)])
        )

    def accumulate(
        self,
        registers: Buffer,
        start: Expr,
        extents: Sequence[dims.Dim],
        step: Callable[[list[Expr]], loops.Stmt],
    ) -> loops.Stmt:
        def innermost(outer: list[Expr]) -> loops.Stmt:
            counter = f"int{self.word_bits}"
            return loops.unrolled(extents[-1], self.unroll, lambda i: step([*outer, i]), counter)

        steps = loops.nest(extents[:-1], innermost)
        return loops.sequence([self.fill(registers, lambda *_: start), steps])


def prefetch_next(
    first: Expr, steps: int, nr: int, step: Expr, tile: Expr, tiles: int
) -> loops.Stmt:
    """While `tiles` tiles use the weights from `first` on, they fetch the next as many, evenly."""
    stride = min(max(1, -(-nr // tiles)), 16)
    distance = steps * nr + tile * (steps * stride) + step * stride
    return loops.prefetch(first, distance)
