"""A float tile's inner loop as assembly, software-pipelined. `RegisterTile` is its portable twin.

The whole run is written out, with each load between the last use of its register and the next.
Iterations that come out alike are then rolled into a loop.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tvm import tirx

from deploykit.compiler.kernels.gemm.instructions import (
    ROW_BYTES,
    VECTOR_BYTES,
    Instructions,
    Load,
    Slot,
)
from deploykit.compiler.kernels.gemm.interleaving import interleaved
from deploykit.compiler.tir import loops
from deploykit.compiler.tir.assembly import assembly
from deploykit.compiler.tir.code import Code
from deploykit.compiler.tir.stages import Buffer, Expr

MOST_OUTER_LOOPS = 2
"""Each takes a general register."""
_STEPS_PER_ITERATION = 4
# In bytes. The least covers memory's latency, and the most leaves room in the first-level cache.
_LEAST_AHEAD, _MOST_AHEAD = 768, 2048
_ALONG_A_ROW = 128
_NEXT = "%[next]"


@dataclass(frozen=True)
class PipelinedLoop:
    """Distances are in elements."""

    instructions: Instructions
    mr: int
    vectors: int
    """More than a panel has are taken from several."""
    nr: int
    """From one step's weights to the next's."""
    run: int
    """Steps whose inputs are neighbours in memory."""
    outer: tuple[tuple[int, int], ...] = ()
    """For each loop around the run: its extent, and the distance between its inputs."""
    prefetches_weights: bool = False
    rows_ahead: int = 0
    """From an input to the one that a later tile reads in its place. 0 prefetches none."""
    tiles: int = 1
    """How many use these weights in turn. They fetch the next as many from memory, evenly."""

    def sum_into(
        self, tile: Buffer, rows: Sequence[Expr], weights: Expr, turn: Expr, *later_panels: Expr
    ) -> loops.Stmt:
        """The operands are the loads of the first step. `turn` counts the `tiles`."""
        panels = weights, *later_panels
        name, code, depths = self.instructions.name, Code(), range(len(self.outer) + 1)
        operands = {f"row{i}": tirx.address_of(row) for i, row in enumerate(rows)}
        operands |= {f"weights{i}": tirx.address_of(panel) for i, panel in enumerate(panels)}
        if self._shares_fetching:
            *panel, lane = weights.indices
            size = self._steps * self.nr
            share = lane + size + turn * (size // self.tiles)
            operands["next"] = tirx.address_of(loops.load(weights.source, *panel, share))
        operands |= {f"count{depth}": tirx.const(0, self.instructions.word) for depth in depths}
        lanes = VECTOR_BYTES // self.instructions.itemsize
        outputs = {name(total): f"{self.instructions.dtype}x{lanes}" for total in self._totals}
        clobbers = [self.instructions.temporary, *map(name, range(self._totals[0]))]
        totals = assembly(code, _lines_of(self), operands, clobbers, outputs=outputs)
        for number, total in enumerate(totals):
            code.store(tile, number * lanes, total)
        return code.finish()

    @property
    def _steps(self) -> int:
        return self.run * math.prod(extent for extent, _ in self.outer)

    @property
    def _shares_fetching(self) -> bool:
        return self.prefetches_weights and self.tiles > 1

    @property
    def _totals(self) -> range:
        first = self._weights(2, 0)
        return range(first, first + self.mr * self.vectors)

    def _weights(self, parity: int, vector: int) -> int:
        """The rows' registers come first, since only the lower ones can be taken by lane."""
        return self.instructions.vectors_for_rows(self.mr) + parity * self.vectors + vector

    def lines(self) -> list[str]:
        lines, passed = self._run(), self.run
        for depth, (extent, distance) in enumerate(reversed(self.outer), 1):
            onward = self._moved(self._rows, distance - passed)
            lines, passed = self._repeated([*lines, *onward], extent, depth), extent * distance
        return [*map(self.instructions.zero, self._totals), *lines]

    @property
    def _rows(self) -> list[str]:
        return [f"%[row{row}]" for row in range(self.mr)]

    @property
    def _panels(self) -> list[str]:
        """For each vector, the pointer to its weights."""
        per_panel = self.nr * self.instructions.itemsize // VECTOR_BYTES
        return [f"%[weights{vector // per_panel}]" for vector in range(self.vectors)]

    def _moved(self, pointers: Sequence[str], elements: int) -> list[str]:
        temporary, operation = self.instructions.temporary, "add" if elements > 0 else "sub"
        lines = self.instructions.set(temporary, abs(elements) * self.instructions.itemsize)
        return lines + [f"{operation} {each}, {each}, {temporary}" for each in pointers]

    def _repeated(self, lines: Sequence[str], times: int, depth: int) -> list[str]:
        if times == 1:
            return list(lines)
        count, label = f"%[count{depth}]", depth + 1
        start = [*self.instructions.set(count, times), f"{label}:"]
        return [*start, *lines, f"subs {count}, {count}, #1", f"bne {label}b"]

    def _run(self) -> list[str]:
        loads = sorted(self._loads(), key=lambda load: load.latest)
        slots = self._with_gaps_skipped(self.instructions.slots(loads))
        length = _STEPS_PER_ITERATION * len(self._totals)
        iterations = interleaved(list(self._products()), slots, length, list(self._prefetches()))
        alike = ((lines, len(list(same))) for lines, same in itertools.groupby(iterations))
        return [line for lines, times in alike for line in self._repeated(lines, times, 0)]

    def _with_gaps_skipped(self, slots: Sequence[Slot]) -> Sequence[Slot]:
        """A tile that is narrower than its panel passes over the rest of each step's weights."""
        gap = self.nr * self.instructions.itemsize - self.vectors * VECTOR_BYTES
        if gap <= 0:
            return slots
        weights = self._panels[0]
        readers = [i for i, slot in enumerate(slots) if any(weights in x for x in slot.lines)]
        per_step, skip = len(readers) // self.run, f"add {weights}, {weights}, #{gap}"
        lasts = set(readers[per_step - 1 :: per_step])
        return [
            slot._replace(lines=[*slot.lines, skip]) if position in lasts else slot
            for position, slot in enumerate(slots)
        ]

    def _chunks(self) -> Iterator[range]:
        """The steps that one load of each row serves. Nothing past the run's end is read."""
        most = ROW_BYTES // self.instructions.itemsize
        whole = self.run - self.run % most
        yield from (range(first, first + most) for first in range(0, whole, most))
        yield from (range(step, step + 1) for step in range(whole, self.run))

    def _products(self) -> Iterator[str]:
        for chunk in self._chunks():
            for step, row, vector in itertools.product(chunk, range(self.mr), range(self.vectors)):
                total = self._totals[row * self.vectors + vector]
                weights = self._weights(step % 2, vector)
                yield self.instructions.multiply_add(total, weights, row, step - chunk.start)

    def _loads(self) -> Iterator[Load]:
        together, itemsize = self.instructions.rows_per_register, self.instructions.itemsize

        def time(step: int, row: int, vector: int) -> int:
            return (step * self.mr + row) * self.vectors + vector

        def load(register: int, pointers: list[str], size: int, last: int, first: int) -> Load:
            """`last` is the last use of what the register holds, and `first` that of this."""
            return Load(
                register, pointers, size, last + 1, max(last + 1, first - self.instructions.lead)
            )

        panels = self._panels
        for chunk in self._chunks():
            for step, vector in itertools.product(chunk, range(self.vectors)):
                uses = time(step - 2, self.mr - 1, vector), time(step, 0, vector)
                yield load(self._weights(step % 2, vector), [panels[vector]], VECTOR_BYTES, *uses)
            for register, row in enumerate(range(0, self.mr, together)):
                pointers = self._rows[row : row + together]
                last = time(chunk.start - 1, row + len(pointers) - 1, self.vectors - 1)
                first = time(chunk.start, row, 0)
                yield load(register, pointers, len(chunk) * itemsize, last, first)

    def _prefetches(self) -> Iterator[str]:
        """Those of one iteration."""
        instructions = self.instructions
        if self.prefetches_weights:
            used = _STEPS_PER_ITERATION * self.nr * instructions.itemsize
            ahead = max(self._steps * self.nr * instructions.itemsize, _LEAST_AHEAD)
            ahead = min(ahead, _MOST_AHEAD, instructions.furthest_prefetch - used)
            for offset in range(0, used, instructions.line_bytes):
                for panel in dict.fromkeys(self._panels):
                    yield instructions.prefetch(panel, ahead + offset)
            if self._shares_fetching:
                share = 4 * -(-used // (4 * self.tiles))
                for offset in range(0, share, instructions.line_bytes):
                    yield instructions.prefetch(_NEXT, offset, level=2)
                yield f"add {_NEXT}, {_NEXT}, #{share}"
        if self.rows_ahead:
            distance = -(-self.rows_ahead * instructions.itemsize // 8) * 8
            if distance > instructions.furthest_prefetch:
                distance = _ALONG_A_ROW
            yield from (instructions.prefetch(row, distance) for row in self._rows)


@functools.lru_cache(256)
def _lines_of(loop: PipelinedLoop) -> list[str]:
    return loop.lines()
