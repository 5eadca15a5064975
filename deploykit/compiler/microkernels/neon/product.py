"""A run of tiles of a quantized product: the bias, the sums, their requantization and the stores.

A turn multiplies four bytes' worth of each row by one register of weights for each four columns.
The weights pass through a ring of registers, which is filled ahead of its use. So is each row's
register. The loop's last round is written apart, and so nothing is read past the operands' ends.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from deploykit.compiler.microkernels.neon.aarch64 import AArch64
from deploykit.compiler.microkernels.neon.assembler import LOWER, UPPER, Assembler
from deploykit.compiler.microkernels.neon.requantizing import Requantizer, store_row
from deploykit.compiler.microkernels.requantization import Requantization
from deploykit.compiler.tir.code import pieces

WEIGHTS, COLUMNS, OUTPUT, TERMS, SPILL, COUNT = (
    f"%[{name}]" for name in ("weights", "columns", "output", "terms", "spill", "count")
)
_ROUND = 16
"""Bytes of each row in one round of the loop."""
_TILE, _DEPTH, _SLOW, _END = range(1, 5)
_WEIGHTS_AHEAD = 512


class Steps(NamedTuple):
    """In bytes, from one tile of a run to the next."""

    rows: int = 0
    weights: int = 0
    columns: int = 0
    output: int = 0
    terms: int = 0


@dataclass(frozen=True)
class Run:
    """Its operands are `row0` and so on, and the names above.

    It stops at a tile whose panel is slow, and leaves that tile's sums at `spill`. After the place
    for those it stores how many tiles are unfinished. The next word is given to it: the distance
    from the last store of one row to the start of the next.
    """

    has_dot: bool
    mr: int
    nr: int
    depth: int
    """A multiple of 4."""
    count: int
    """Of a tile's columns, how many exist."""
    output_stride: int
    steps: Steps
    how: Requantization
    flag_offset: int
    """From a panel's columns to the word that says whether it is slow."""
    has_terms: bool = False
    """Whether each row has an int32 that is added to its sums."""
    zero_points_offset: int = 0
    """If the terms must first be multiplied by a number for each column, and subtracted."""
    prefetches_weights: bool = False
    rows_ahead: int = 0
    """How far ahead the rows are prefetched, if at all."""


def least_registers(has_dot: bool, mr: int, vectors: int) -> int:
    """The sums, the rows, two of weights, and either products in flight or room to requantize."""
    return mr * vectors + (max(mr + 2, 5) if has_dot else mr + 4)


def write_run(asm: Assembler, run: Run) -> None:
    (_Dots if run.has_dot else _Pairs)(asm, run).write()


class _Turn(NamedTuple):
    chunk: int
    """The bytes of each row that were loaded for it."""
    number: int
    """Of that chunk's turns."""


class _Template:
    chunk: int
    """The most bytes of a row that are loaded at once."""
    least_products: int

    def __init__(self, asm: Assembler, run: Run) -> None:
        self.asm, self.run, self.vectors = asm, run, run.nr // 4
        self.pointers = [f"%[row{row}]" for row in range(run.mr)]
        self.sums = [range(row * self.vectors, (row + 1) * self.vectors) for row in range(run.mr)]
        self.others = range(run.mr * self.vectors, asm.registers)
        free = list(self.others)
        room = len(free) - run.mr - self.least_products
        lengths = (8, 6, 4, 3, 2) if run.mr < 3 else (4, 3, 2)
        length = next(n for n in lengths if n <= room and 4 * self.vectors % n == 0)
        self.ring = [free.pop() for _ in range(length)]
        self.rows = [free.pop() for _ in range(run.mr)]
        # With room for them, the next turn's activations are made while this one's are in use.
        self.next_rows = self.rows
        if len(free) >= run.mr + 2 * self.least_products:
            self.next_rows = [free.pop() for _ in range(run.mr)]
        self.spare = itertools.cycle(free)
        self.loaded = 0

    def write(self) -> None:
        asm, run = self.asm, self.run
        rounds = max(0, run.depth // _ROUND - 1)
        one_round, last = self._turns(_ROUND), self._turns(run.depth - rounds * _ROUND)
        with asm.loop(_TILE, COUNT):
            self._start_sums()
            for register in self.ring[: len(last) * self.vectors]:
                self._load_weights(register)
            for row in range(run.mr):
                self._prepare(row, last[0], self.rows[row], self.rows[row])
            if rounds:
                asm.set(asm.scratch, rounds)
                with asm.loop(_DEPTH, asm.scratch):
                    self._multiply_all(one_round, then=one_round)
            self._multiply_all(last, then=[])
            asm.load_word(asm.scratch, COLUMNS, run.flag_offset)
            asm.jump_unless_zero(asm.scratch, f"{_SLOW}f")
            self._requantize()
            self._move_on()
        asm.add(SPILL, SPILL, 4 * run.mr * run.nr)
        asm.jump(f"{_END}f")
        asm.label(_SLOW)
        for register in itertools.chain(*self.sums):
            asm.store(register, SPILL, 32)
        asm.label(_END)
        asm.store_word(COUNT, SPILL)

    def _turns(self, depth: int) -> list[_Turn]:
        chunks = [size for _, size in pieces(depth, self.chunk)]
        return [_Turn(size, number) for size in chunks for number in range(size // 4)]

    def _start_sums(self) -> None:
        asm, run = self.asm, self.run
        *later, first = self.sums
        asm.add(asm.scratch, COLUMNS, 0)
        for register in first:
            asm.load(register, asm.scratch, 32)
        terms = self.rows
        for register in terms if run.has_terms else ():
            asm.load_repeated(register, TERMS)
        adds = run.has_terms and not run.zero_points_offset
        for term, registers in zip(terms, [*later, first], strict=True):
            for register, bias in zip(registers, first, strict=True):
                if adds:
                    asm.lanewise("add", 32, register, bias, term)
                elif register != bias:
                    asm.move(register, bias)
        if run.zero_points_offset:
            asm.add(asm.scratch, COLUMNS, run.zero_points_offset)
            for vector, zero_points in zip(range(self.vectors), itertools.cycle(self.ring)):
                asm.load(zero_points, asm.scratch, 32)
                for term, registers in zip(terms, self.sums, strict=True):
                    asm.lanewise("mls", 32, registers[vector], zero_points, term)

    def _multiply_all(self, turns: Sequence[_Turn], then: Sequence[_Turn]) -> None:
        """`then` are the turns that follow, whose first operands it loads."""
        upcoming = [*turns[1:], *then]
        weights_left = (len(turns) + len(then)) * self.vectors - len(self.ring)
        ring = itertools.cycle(self.ring)
        for turn, following in itertools.zip_longest(turns, upcoming[: len(turns)]):
            changes = following is not None and self._needs_preparing(following)
            is_apart = self.next_rows is not self.rows
            for vector in range(self.vectors):
                weights = next(ring)
                for row in range(self.run.mr):
                    self._multiply(self.sums[row][vector], weights, self.rows[row], turn)
                    when = row * self.vectors // (2 * self.run.mr) if is_apart else self.vectors - 1
                    if changes and vector == when:
                        self._prepare(row, following, self.next_rows[row], self.rows[row])
                if weights_left > 0:
                    self._load_weights(weights)
                    weights_left -= 1
            if changes:
                self.rows, self.next_rows = self.next_rows, self.rows

    def _load_weights(self, register: int) -> None:
        if self.run.prefetches_weights and self.loaded % self.asm.line_bytes == 0:
            self.asm.prefetch(WEIGHTS, _WEIGHTS_AHEAD)
        self.asm.load(register, WEIGHTS, 8)
        self.loaded += 16

    def _prefetch_row(self, row: int) -> None:
        if self.run.rows_ahead:
            self.asm.prefetch(self.pointers[row], self.run.rows_ahead)

    def _requantize(self) -> None:
        asm, run = self.asm, self.run
        requantizer = Requantizer(asm, run.how)
        constants, others = (
            self.others[: requantizer.constants],
            self.others[requantizer.constants :],
        )
        asm.add(asm.scratch, COLUMNS, 4 * run.nr)
        steps = [
            (step, v)
            for step in (requantizer.multiply, requantizer.shift)
            for v in range(self.vectors)
        ]
        for register in others[: len(steps)]:
            asm.load(register, asm.scratch, 32)
        requantizer.fill_constants(constants)
        for number, ((step, vector), factors) in enumerate(zip(steps, itertools.cycle(others))):
            for registers in self.sums:
                step(registers[vector], factors)
            if number + len(others) < len(steps):
                asm.load(factors, asm.scratch, 32)
        asm.load_word(asm.scratch, SPILL, 4 * run.mr * run.nr + 4)
        for registers in self.sums:
            for first in range(0, self.vectors, 4):
                requantizer.narrow(registers[first : first + 4])
            store_row(asm, registers[::4], run.count, OUTPUT, asm.scratch, others[0])

    def _move_on(self) -> None:
        asm, run, steps = self.asm, self.run, self.run.steps
        for pointer in self.pointers:
            asm.add(pointer, pointer, steps.rows - run.depth)
        asm.add(WEIGHTS, WEIGHTS, steps.weights - run.depth * run.nr)
        asm.add(COLUMNS, COLUMNS, steps.columns)
        asm.add(OUTPUT, OUTPUT, steps.output - run.mr * run.output_stride)
        if run.has_terms:
            asm.add(TERMS, TERMS, steps.terms - 4 * run.mr)

    def _needs_preparing(self, turn: _Turn) -> bool:
        raise NotImplementedError

    def _prepare(self, row: int, turn: _Turn, target: int, previous: int) -> None:
        """Puts a row's activations for that turn in `target`."""
        raise NotImplementedError

    def _multiply(self, sums: int, weights: int, activations: int, turn: _Turn) -> None:
        raise NotImplementedError


class _Dots(_Template):
    """SDOT by lane. A load of eight bytes pairs with it even on the A55."""

    chunk, least_products = 8, 0

    def _needs_preparing(self, turn: _Turn) -> bool:
        return turn.number == 0

    def _prepare(self, row: int, turn: _Turn, target: int, previous: int) -> None:
        self.asm.load_bytes(target, self.pointers[row], turn.chunk)

    def _multiply(self, sums: int, weights: int, activations: int, turn: _Turn) -> None:
        assert isinstance(self.asm, AArch64)
        self.asm.dot(sums, weights, activations, turn.number)


class _Pairs(_Template):
    """Products of bytes, as `frontend/quantized_weights.py` lays them out in `pair_lanes`."""

    chunk, least_products = 16, 2

    def _needs_preparing(self, turn: _Turn) -> bool:
        return True

    def _prepare(self, row: int, turn: _Turn, target: int, previous: int) -> None:
        if turn.number:
            swaps_words = turn.chunk == self.chunk and turn.number % 2
            self.asm.swap_neighbours(target, previous, 32 if swaps_words else 16)
        elif turn.chunk == self.chunk:
            self._prefetch_row(row)
            self.asm.load(target, self.pointers[row], 8, inverts_upper=True)
        else:
            self.asm.load_bytes(target, self.pointers[row], turn.chunk)
            self.asm.spread(target, turn.chunk, next(self.spare))

    def _multiply(self, sums: int, weights: int, activations: int, turn: _Turn) -> None:
        products = next(self.spare)
        self.asm.multiply_long("smull", 8, products, weights, activations, LOWER)
        self.asm.multiply_long("smlsl", 8, products, weights, activations, UPPER)
        self.asm.add_pairs(sums, products)
