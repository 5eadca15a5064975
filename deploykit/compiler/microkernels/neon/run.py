"""What the templates share: a run of tiles, each of which is summed, requantized and stored."""

import itertools
from abc import ABC, abstractmethod
from dataclasses import dataclass

from deploykit.compiler.microkernels.neon.assembler import Assembler
from deploykit.compiler.microkernels.neon.requantizing import Requantizer, store_row
from deploykit.compiler.microkernels.requantization import Requantization

WEIGHTS, COLUMNS, OUTPUT, SPILL, COUNT = (
    f"%[{name}]" for name in ("weights", "columns", "output", "spill", "count")
)
_TILE, _SLOW, _END = range(1, 4)
FIRST_FREE_LABEL = 4


@dataclass(frozen=True)
class Run:
    """It stops at a tile whose panel is slow, and leaves that tile's sums at `spill`.

    After the place for those it stores how many tiles are unfinished. The next word is given to
    it: the distance from the last store of one row to the start of the next.
    """

    mr: int
    nr: int
    count: int
    """Of a tile's columns, how many exist."""
    how: Requantization
    column_rows: int
    output_stride: int
    along_rows: bool
    """Whether each tile has the next panel and the same rows, or the reverse."""
    output_ahead: int = 0
    """How far ahead the output is prefetched, if at all."""


class Template(ABC):
    def __init__(self, asm: Assembler, run: Run) -> None:
        self.asm, self.run, self.vectors = asm, run, run.nr // 4
        self.sums = [range(row * self.vectors, (row + 1) * self.vectors) for row in range(run.mr)]
        self.others = range(run.mr * self.vectors, asm.registers)

    @abstractmethod
    def _accumulate(self) -> None:
        """Leaves one tile's sums, with its bias, in their registers."""

    @abstractmethod
    def _move_on(self) -> None:
        """Moves the weights, and its own operands, to the next tile."""

    def lines(self) -> list[str]:
        asm, run = self.asm, self.run
        flag_offset = 4 * run.column_rows * run.nr
        if run.how.keeps_sums:
            self._accumulate()
            return self._leave_unfinished()
        with asm.loop(_TILE, COUNT):
            self._accumulate()
            asm.load_word(asm.scratch, COLUMNS, flag_offset)
            asm.jump_if(asm.scratch, "ne", f"{_SLOW}f")
            self._requantize()
            self._move_on()
            if run.along_rows:
                asm.add(COLUMNS, COLUMNS, flag_offset + 4)
                asm.add(OUTPUT, OUTPUT, run.nr - run.mr * run.output_stride)
        asm.add(SPILL, SPILL, 4 * run.mr * run.nr)
        asm.jump(f"{_END}f")
        asm.label(_SLOW)
        return self._leave_unfinished()

    def _leave_unfinished(self) -> list[str]:
        asm = self.asm
        for register in itertools.chain(*self.sums):
            asm.store(register, SPILL, 32)
        asm.label(_END)
        asm.store_word(COUNT, SPILL)
        return asm.finish()

    def _load_bias(self) -> None:
        """Into the last row's registers."""
        self.asm.add(self.asm.scratch, COLUMNS, 0)
        for register in self.sums[-1]:
            self.asm.load(register, self.asm.scratch, 32)

    def _copy_bias(self) -> None:
        for registers in self.sums[:-1]:
            for register, bias in zip(registers, self.sums[-1], strict=True):
                self.asm.move(register, bias)

    def _requantize(self) -> None:
        asm, run = self.asm, self.run
        requantizer = Requantizer(asm, run.how)
        ring = self.others[requantizer.constants :]
        steps = list(
            itertools.product((requantizer.multiply, requantizer.shift), range(self.vectors))
        )
        asm.add(asm.scratch, COLUMNS, 4 * run.nr)
        for register in ring[: len(steps)]:
            asm.load(register, asm.scratch, 32)
        requantizer.fill_constants(self.others[: requantizer.constants])
        for number, ((step, vector), factors) in enumerate(zip(steps, itertools.cycle(ring))):
            for registers in self.sums:
                step(registers[vector], factors)
            if number + len(ring) < len(steps):
                asm.load(factors, asm.scratch, 32)
        asm.load_word(asm.scratch, SPILL, 4 * run.mr * run.nr + 4)
        for registers in self.sums:
            for first in range(0, self.vectors, 4):
                requantizer.narrow(registers[first : first + 4])
            if run.output_ahead:
                asm.prefetch(OUTPUT, run.output_ahead)
            store_row(asm, registers[::4], run.count, OUTPUT, asm.scratch, ring[0])
