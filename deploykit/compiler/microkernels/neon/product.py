"""A quantized product's tile. Its own operands are `row0` and so on, and any `terms`.

A turn multiplies four bytes' worth of each row by one register of weights for each four columns.
The weights pass through a ring of registers, which is filled ahead of its use. So is each row's
register. The loop's last round is written apart, and so nothing is read past the operands' ends.
"""

import itertools
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from deploykit.compiler.microkernels.neon.aarch64 import AArch64
from deploykit.compiler.microkernels.neon.assembler import LOWER, UPPER, Assembler
from deploykit.compiler.microkernels.neon.run import (
    COLUMNS,
    FIRST_FREE_LABEL,
    WEIGHTS,
    Run,
    Template,
)
from deploykit.compiler.tir.code import pieces

_TERMS = "%[terms]"
_ROUND = 16
"""Bytes of each row in one round of the loop."""
_DEPTH = FIRST_FREE_LABEL
_WEIGHTS_AHEAD = 512


@dataclass(frozen=True)
class Product:
    has_dot: bool
    depth: int
    """A multiple of 4."""
    row_stride: int
    has_terms: bool = False
    """Whether each row has an int32 that is added to its sums."""
    scales_terms: bool = False
    """Whether they are instead multiplied by the last of the columns' rows, and subtracted."""
    prefetches_weights: bool = False
    rows_ahead: int = 0
    """How far ahead the rows are prefetched, if at all."""


def least_registers(has_dot: bool, mr: int, vectors: int) -> int:
    """The sums, the rows, two of weights, and either products in flight or room to requantize."""
    return mr * vectors + (max(mr + 2, 5) if has_dot else mr + 4)


def product_template(asm: Assembler, run: Run, product: Product) -> Template:
    return (_Dots if product.has_dot else _Pairs)(asm, run, product)


class _Turn(NamedTuple):
    chunk: int
    """The bytes of each row that were loaded for it."""
    number: int
    """Of that chunk's turns."""


class _Product(Template):
    chunk: int
    """The most bytes of a row that are loaded at once."""
    least_products: int

    def __init__(self, asm: Assembler, run: Run, product: Product) -> None:
        super().__init__(asm, run)
        self.product = product
        self.pointers = [f"%[row{row}]" for row in range(run.mr)]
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

    def _accumulate(self) -> None:
        asm, depth = self.asm, self.product.depth
        rounds = max(0, depth // _ROUND - 1)
        one_round, last = self._turns(_ROUND), self._turns(depth - rounds * _ROUND)
        self._start_sums()
        for register in self.ring[: len(last) * self.vectors]:
            self._load_weights(register)
        for row, register in enumerate(self.rows):
            self._prepare(row, last[0], register, register)
        if rounds:
            asm.set(asm.scratch, rounds)
            with asm.loop(_DEPTH, asm.scratch):
                self._multiply_all(one_round, then=one_round)
        self._multiply_all(last, then=[])

    def _turns(self, depth: int) -> list[_Turn]:
        chunks = [size for _, size in pieces(depth, self.chunk)]
        return [_Turn(size, number) for size in chunks for number in range(size // 4)]

    def _start_sums(self) -> None:
        asm, product, terms = self.asm, self.product, self.next_rows
        self._load_bias()
        for register in terms if product.has_terms else ():
            asm.load_repeated(register, _TERMS)
        if product.has_terms and not product.scales_terms:
            for term, registers in zip(terms, self.sums, strict=True):
                for register, bias in zip(registers, self.sums[-1], strict=True):
                    asm.lanewise("add", 32, register, bias, term)
            return
        self._copy_bias()
        if product.scales_terms:
            asm.add(asm.scratch, COLUMNS, 4 * (self.run.column_rows - 1) * self.run.nr)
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
        if self.product.prefetches_weights and self.loaded % self.asm.line_bytes == 0:
            self.asm.prefetch(WEIGHTS, _WEIGHTS_AHEAD)
        self.asm.load(register, WEIGHTS, 8)
        self.loaded += 16

    def _prefetch_row(self, row: int) -> None:
        if self.product.rows_ahead:
            self.asm.prefetch(self.pointers[row], self.product.rows_ahead)

    def _move_on(self) -> None:
        asm, run, product = self.asm, self.run, self.product
        rows = 0 if run.along_rows else run.mr
        for pointer in self.pointers:
            asm.add(pointer, pointer, rows * product.row_stride - product.depth)
        if product.has_terms:
            asm.add(_TERMS, _TERMS, 4 * (rows - run.mr))
        if not run.along_rows:
            asm.add(WEIGHTS, WEIGHTS, -product.depth * run.nr)

    @abstractmethod
    def _needs_preparing(self, turn: _Turn) -> bool: ...

    @abstractmethod
    def _prepare(self, row: int, turn: _Turn, target: int, previous: int) -> None:
        """Puts a row's activations for that turn in `target`."""

    @abstractmethod
    def _multiply(self, sums: int, weights: int, activations: int, turn: _Turn) -> None: ...


class _Dots(_Product):
    """SDOT by lane. A load of eight bytes pairs with it even on the A55."""

    chunk, least_products = 8, 0

    def _needs_preparing(self, turn: _Turn) -> bool:
        return turn.number == 0

    def _prepare(self, row: int, turn: _Turn, target: int, previous: int) -> None:
        self.asm.load_bytes(target, self.pointers[row], turn.chunk)

    def _multiply(self, sums: int, weights: int, activations: int, turn: _Turn) -> None:
        assert isinstance(self.asm, AArch64)
        self.asm.dot(sums, weights, activations, turn.number)


class _Pairs(_Product):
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
