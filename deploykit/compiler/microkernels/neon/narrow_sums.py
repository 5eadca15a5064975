"""The Cortex-A53's tile, which adds four products in 16 bits before it widens them.

That is safe for a panel whose weights are bounded, as `frontend/bounded_sums.py` makes them. The
products in its list, at `excess`, are added up in memory by the integer pipeline, which would
otherwise be idle. A panel that is not bounded takes the usual loop.
"""

import itertools
from collections.abc import Iterator, Sequence

from deploykit.compiler.microkernels.neon.aarch64 import AArch64
from deploykit.compiler.microkernels.neon.assembler import LOWER, UPPER, Assembler
from deploykit.compiler.microkernels.neon.product import ROUND, Pairs, Product, Stage, Step
from deploykit.compiler.microkernels.neon.run import FIRST_FREE_LABEL, SPILL, Run
from deploykit.frontend.bounded_sums import LANE_SHIFT, STEP_SHIFT

MOST_ROWS = 4
_EXCESS = "%[excess]"
_UNBOUNDED, _SUMMED, _LISTED, _UNLISTED, _LAST = range(FIRST_FREE_LABEL + 1, FIRST_FREE_LABEL + 6)
_FIRST_ROW, _ENTRY = "x13", "x14"
_DECODED = (("x15", "x16", "x17"), ("x19", "x20", "x21"))
_TERMS = (("x22", "x23"), ("x24", "x25"))
_LARGEST_OFFSET = 4095
# Fewer do not repay the flash of a second loop.
_LEAST_ROUNDS_TO_SPLIT = 8


def registers_for(mr: int, vectors: int) -> int:
    """The sums, two turns of each row, its products, and the ring of weights."""
    return mr * (vectors + 2) + 4 + (8 if mr < 3 else 4)


def room_for(depth: int, nr: int) -> int:
    """So many entries take no longer than the vectors do, and suit nine in ten real panels."""
    return depth // ROUND * (nr // 2)


class NarrowSums(Pairs):
    asm: AArch64

    def __init__(self, asm: Assembler, run: Run, product: Product) -> None:
        super().__init__(asm, run, product)
        self.asm.reserve([_FIRST_ROW, _ENTRY, *itertools.chain(*_DECODED, *_TERMS)])
        self.is_bounded = False
        self.products: dict[int, int] = {}
        """By row, the registers that hold two products and await two more."""
        self.put_off: dict[int, tuple[Stage, int, int]] = {}
        self.freed = 0
        self.listed: Iterator[None] = iter(())
        self.decoded, self.terms = itertools.cycle(_DECODED), itertools.cycle(_TERMS)

    def _steps(self, stages: Sequence[Stage]) -> list[Step]:
        """Two turns at a time, but for the tails."""

        def order(step: Step) -> tuple[int, ...]:
            is_whole = stages[step.stage].chunk == ROUND
            return step.stage - step.stage % 2 * is_whole, step.vector

        return sorted(super()._steps(stages), key=order)

    def lines(self) -> list[str]:
        self._clear_excess()
        return super().lines()

    def _requantize(self) -> None:
        """It leaves slots free for the stores that the next tile needs."""
        self._clear_excess()
        super()._requantize()

    def _clear_excess(self) -> None:
        for offset in range(0, 4 * self.run.mr * self.run.nr, 16):
            self.asm.emit(f"stp xzr, xzr, [{SPILL}, #{offset}]", "store")

    def _accumulate(self) -> None:
        asm = self.asm
        asm.add(_FIRST_ROW, self.pointers[0], 0)
        asm.add(_ENTRY, _EXCESS, 4)
        self._start()
        asm.load_word(asm.scratch, _EXCESS, 0)
        asm.jump_if(asm.scratch, "lt", f"{_UNBOUNDED}f")
        self.is_bounded = True
        self._rounds()
        asm.load_word(asm.scratch, _EXCESS, 0)
        asm.jump_if(asm.scratch, "eq", f"{_SUMMED}f")
        self._add_excess()
        asm.jump(f"{_SUMMED}f")
        asm.label(_UNBOUNDED)
        self.is_bounded = False
        self._rounds()
        asm.label(_SUMMED)

    def _loop(self) -> None:
        """A long one passes to rounds without entries where the list ends."""
        if not self.is_bounded or self._looped_rounds < _LEAST_ROUNDS_TO_SPLIT:
            super()._loop()
            return
        asm, one_round, entry = self.asm, self._stages(ROUND), _DECODED[0][0]
        with asm.loop(_LISTED, asm.scratch):
            if self.run.mr == 1:
                # Each list is then read once and only in part, which the core cannot follow.
                next_list = 4 + 4 * room_for(self.product.depth, self.run.nr)
                asm.prefetch(_ENTRY, min(next_list, _LARGEST_OFFSET))
            asm.load_word(entry, _ENTRY, 0)
            asm.jump_if(entry, "eq", f"{_UNLISTED}f")
            self._multiply_all(one_round, then=one_round)
        asm.jump(f"{_LAST}f")
        with asm.loop(_UNLISTED, asm.scratch):
            super()._multiply_all(one_round, then=one_round)
        asm.label(_LAST)

    def _multiply_all(self, stages: Sequence[Stage], then: Sequence[Stage]) -> None:
        if self.is_bounded:
            self.listed = self._add_listed(room_for(ROUND, self.run.nr))
        super()._multiply_all(stages, then)
        for _ in self.listed:
            pass

    def _multiply(self, row: int, step: Step, stage: Stage, weights: int, activations: int) -> None:
        if not self.is_bounded or stage.chunk < ROUND:
            super()._multiply(row, step, stage, weights, activations)
            return
        asm, is_first = self.asm, step.turn % 2 == 0
        if is_first:
            self.products[row] = next(self.spare)
        products = self.products[row]
        asm.multiply_long(
            "smull" if is_first else "smlal", 8, products, weights, activations, LOWER
        )
        asm.multiply_long("smlsl", 8, products, weights, activations, UPPER)
        if is_first:
            next(self.listed, None)
            return
        asm.add_pairs(self.sums[row][step.vector], self.products.pop(row))
        self.freed = products
        if row in self.put_off:
            super()._prepare(row, *self.put_off.pop(row))

    def _prepare(self, row: int, stage: Stage, target: int, previous: int) -> None:
        """A tail needs a spare register, of which there is none until the products are widened."""
        if stage.chunk < ROUND and row in self.products:
            self.put_off[row] = stage, target, previous
        else:
            super()._prepare(row, stage, target, previous)

    def _unused(self) -> int:
        return self.freed if self.products else next(self.spare)

    def _add_listed(self, entries: int) -> Iterator[None]:
        """Pauses after each row of each entry, so that the vectors' work can come between."""
        asm, stride = self.asm, self.product.row_stride
        for _ in range(entries):
            weight, source, target = next(self.decoded)
            entry = asm.word(weight)
            asm.emit(f"ldr {entry}, [{_ENTRY}], #4", "scalar load", [weight], pointer=_ENTRY)
            text = f"add {source}, {_FIRST_ROW}, {weight}, lsr #{STEP_SHIFT}"
            asm.emit(text, "shifted", [source], [_FIRST_ROW, weight])
            text = f"ubfx {target}, {weight}, #{LANE_SHIFT}, #{STEP_SHIFT - LANE_SHIFT}"
            asm.emit(text, "scalar", [target], [weight])
            asm.emit(f"add {target}, {SPILL}, {target}, lsl #2", "shifted", [target], [target])
            asm.emit(f"sxtb {entry}, {entry}", "scalar", [weight], [weight])
            offset = 0
            for row in range(self.run.mr):
                if offset > _LARGEST_OFFSET:
                    asm.add(source, source, offset)
                    offset = 0
                self._add_product(weight, source, offset, target, row)
                offset += stride
                yield

    def _add_product(self, weight: str, source: str, offset: int, target: str, row: int) -> None:
        """Two entries may have the same lane, so each row of the memory counts as a register."""
        asm, memory = self.asm, f"row {row} of the excess"
        byte, total = next(self.terms)
        sums, place = asm.word(total), f"[{target}, #{4 * row * self.run.nr}]"
        asm.emit(f"ldrsb {asm.word(byte)}, [{source}, #{offset}]", "scalar load", [byte], [source])
        asm.emit(f"ldr {sums}, {place}", "scalar load", [total], [target, memory])
        text = f"madd {sums}, {asm.word(byte)}, {asm.word(weight)}, {sums}"
        asm.emit(text, "scalar multiply", [total], [byte, weight], accumulator=total)
        asm.emit(f"str {sums}, {place}", "store", [memory], [target], accumulator=total)

    def _add_excess(self) -> None:
        asm, sums = self.asm, list(itertools.chain(*self.sums))
        asm.add(asm.scratch, SPILL, 0)
        ring = self.others[: len(sums)]
        for register in ring:
            asm.load(register, asm.scratch, 32)
        for number, (total, register) in enumerate(zip(sums, itertools.cycle(ring))):
            asm.lanewise("add", 32, total, total, register)
            if number + len(ring) < len(sums):
                asm.load(register, asm.scratch, 32)

    def _move_on(self) -> None:
        super()._move_on()
        if self.run.along_rows:
            self.asm.add(_EXCESS, _EXCESS, 4 + 4 * room_for(self.product.depth, self.run.nr))
