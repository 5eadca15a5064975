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
ROUND = 16
"""Bytes of each row in one round of the loop."""
_DEPTH = FIRST_FREE_LABEL


@dataclass(frozen=True)
class Product:
    depth: int
    """A multiple of 4."""
    row_stride: int
    has_terms: bool = False
    """Whether each row has an int32 that is added to its sums."""
    scales_terms: bool = False
    """Whether they are instead multiplied by the last of the columns' rows, and subtracted."""
    weights_ahead: int = 0
    rows_ahead: int = 0
    """How far ahead each is prefetched, if at all."""


def least_registers(has_dot: bool, mr: int, vectors: int) -> int:
    """The sums, the rows, two of weights, and either products in flight or room to requantize."""
    return mr * vectors + (max(mr + 2, 5) if has_dot else mr + 4)


class Stage(NamedTuple):
    """The turns for which each row's register stays the same."""

    chunk: int
    """The bytes of each row that were loaded for them."""
    turns: tuple[int, ...]
    """Of that chunk's."""


class Step(NamedTuple):
    """What is done with one register of weights."""

    stage: int
    turn: int
    vector: int


class ProductTemplate(Template):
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
        self.rows = [[free.pop() for _ in range(run.mr)]]
        # With room for them, the next stage's activations are made while this one's are in use.
        if len(free) >= run.mr + 2 * self.least_products:
            self.rows.append([free.pop() for _ in range(run.mr)])
        self.spare = itertools.cycle(free)
        self.loaded = 0

    @abstractmethod
    def _stages(self, depth: int) -> list[Stage]: ...

    @abstractmethod
    def _prepare(self, row: int, stage: Stage, target: int, previous: int) -> None:
        """Puts a row's activations for that stage in `target`."""

    @abstractmethod
    def _multiply(
        self, row: int, step: Step, stage: Stage, weights: int, activations: int
    ) -> None: ...

    def _steps(self, stages: Sequence[Stage]) -> list[Step]:
        """In the order of the packed weights."""
        return [
            Step(number, turn, vector)
            for number, stage in enumerate(stages)
            for turn in stage.turns
            for vector in range(self.vectors)
        ]

    def _accumulate(self) -> None:
        self._start()
        self._rounds()

    @property
    def _looped_rounds(self) -> int:
        return max(0, self.product.depth // ROUND - 1)

    def _start(self) -> None:
        self._start_sums()
        stages = self._stages(min(self.product.depth, ROUND))
        for register in self.ring[: len(self._steps(stages))]:
            self._load_weights(register)
        self._prefetch_rows()
        for stage, registers in zip(stages, self.rows, strict=False):
            for row, register in enumerate(registers):
                self._prepare(row, stage, register, self.rows[0][row])

    def _rounds(self) -> None:
        if self._looped_rounds:
            self.asm.set(self.asm.scratch, self._looped_rounds)
            self._loop()
        self._multiply_all(self._stages(self.product.depth - self._looped_rounds * ROUND), then=[])

    def _loop(self) -> None:
        """As many rounds as `scratch` says."""
        one_round = self._stages(ROUND)
        with self.asm.loop(_DEPTH, self.asm.scratch):
            self._multiply_all(one_round, then=one_round)

    def _start_sums(self) -> None:
        asm, product, terms = self.asm, self.product, self.rows[-1]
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

    def _multiply_all(self, stages: Sequence[Stage], then: Sequence[Stage]) -> None:
        """`then` are the stages that follow, whose first operands it loads."""
        steps, sets = self._steps(stages), len(self.rows)
        upcoming = [*stages, *then][sets:]
        loads = len(steps) + len(self._steps(then)) - len(self.ring)
        if then:
            self._prefetch_rows()
        last_steps = {step.stage: step for step in steps}
        for number, (step, weights) in enumerate(zip(steps, itertools.cycle(self.ring))):
            is_freed = step == last_steps[step.stage] and step.stage < len(upcoming)
            for row, register in enumerate(self.rows[step.stage % sets]):
                self._multiply(row, step, stages[step.stage], weights, register)
                if is_freed:
                    previous = self.rows[(step.stage - 1) % sets][row]
                    self._prepare(row, upcoming[step.stage], register, previous)
            if number < loads:
                self._load_weights(weights)

    def _load_weights(self, register: int) -> None:
        if self.product.weights_ahead and self.loaded % self.asm.line_bytes == 0:
            self.asm.prefetch(WEIGHTS, self.product.weights_ahead)
        self.asm.load(register, WEIGHTS, 8)
        self.loaded += 16

    def _prefetch_rows(self) -> None:
        """Short rows share lines of the cache."""
        every = max(1, self.asm.line_bytes // self.product.row_stride)
        for pointer in self.pointers[::every] if self.product.rows_ahead else ():
            self.asm.prefetch(pointer, self.product.rows_ahead)

    def _move_on(self) -> None:
        asm, run, product = self.asm, self.run, self.product
        rows = 0 if run.along_rows else run.mr
        for pointer in self.pointers:
            asm.add(pointer, pointer, rows * product.row_stride - product.depth)
        if product.has_terms:
            asm.add(_TERMS, _TERMS, 4 * (rows - run.mr))
        if not run.along_rows:
            asm.add(WEIGHTS, WEIGHTS, -product.depth * run.nr)


class Dots(ProductTemplate):
    """SDOT by lane. A load of eight bytes pairs with it even on the A55."""

    least_products = 0

    def _stages(self, depth: int) -> list[Stage]:
        return [Stage(size, tuple(range(size // 4))) for _, size in pieces(depth, 8)]

    def _prepare(self, row: int, stage: Stage, target: int, previous: int) -> None:
        self.asm.load_bytes(target, self.pointers[row], stage.chunk)

    def _multiply(self, row: int, step: Step, stage: Stage, weights: int, activations: int) -> None:
        assert isinstance(self.asm, AArch64)
        self.asm.dot(self.sums[row][step.vector], weights, activations, step.turn)


class Pairs(ProductTemplate):
    """Products of bytes, as `pair_lanes` in `frontend/quantized_weights.py` lays them out."""

    least_products = 2

    def _stages(self, depth: int) -> list[Stage]:
        chunks = [size for _, size in pieces(depth, ROUND)]
        return [Stage(size, (turn,)) for size in chunks for turn in range(size // 4)]

    def _prepare(self, row: int, stage: Stage, target: int, previous: int) -> None:
        (turn,) = stage.turns
        if turn:
            swaps_words = stage.chunk == ROUND and turn % 2
            self.asm.swap_neighbours(target, previous, 32 if swaps_words else 16)
        elif stage.chunk == ROUND:
            self.asm.load(target, self.pointers[row], 8, inverts_upper=True)
        else:
            self.asm.load_bytes(target, self.pointers[row], stage.chunk)
            self.asm.spread(target, stage.chunk, self._unused())

    def _unused(self) -> int:
        return next(self.spare)

    def _multiply(self, row: int, step: Step, stage: Stage, weights: int, activations: int) -> None:
        products = next(self.spare)
        self.asm.multiply_long("smull", 8, products, weights, activations, LOWER)
        self.asm.multiply_long("smlsl", 8, products, weights, activations, UPPER)
        self.asm.add_pairs(self.sums[row][step.vector], products)
