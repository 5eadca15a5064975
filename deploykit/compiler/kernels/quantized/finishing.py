"""What a quantized layer does to a tile of bytes before it stores them: tables, and residual adds.

Each step reads the tile from the stack, and only the last writes to the output. So a tile that
overlaps its neighbour stores the same bytes again, whichever thread comes first.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from deploykit.compiler.microkernels.arithmetic import Arithmetic
from deploykit.compiler.microkernels.lookup import lookup_lanes, table_reader
from deploykit.compiler.microkernels.requantization import Requantization
from deploykit.compiler.tir import dims, loops
from deploykit.compiler.tir.code import Code, index, load, pieces, smaller
from deploykit.compiler.tir.stages import Buffer, Expr
from deploykit.frontend.weighted_sums import WeightedSum

_VECTOR_BYTES = 16


@dataclass(frozen=True)
class Destination:
    buffer: Buffer
    start: Expr
    stride: Expr
    """From one row to the next."""
    count: int
    """Of a tile's columns, how many exist."""

    def place(self, row: Expr) -> Expr:
        return self.start + row * self.stride


@dataclass(frozen=True)
class Table:
    """Its operand is the table, as `microkernels/lookup.py` has it, and then a zero.

    LLVM cannot see that zero, and so does not unroll a loop whose length it is added to.
    """

    dtype: str


@dataclass(frozen=True)
class Addition:
    """Its operand is the other term, which has the second multiplier."""

    weights: WeightedSum
    requantization: Requantization
    first_channel: int = 0
    """Of that operand, which may have more channels than the layer."""

    @property
    def dtype(self) -> str:
        return self.requantization.dtype

    def of(self, own: Expr, other: Expr) -> Expr:
        first, second = self.weights.multipliers
        total = own.astype("int32") * first + other.astype("int32") * second + self.weights.offset
        return self.requantization.shifted(total, self.weights.shift)


Step = Table | Addition


class Finishing(Protocol):
    def store(
        self, code: Code, arithmetic: Arithmetic, tile: Destination, rows: int, where: Destination
    ) -> None:
        """Takes a tile from the stack to that place in the output."""


@dataclass(frozen=True)
class Finish:
    steps: tuple[tuple[Step, Buffer], ...]
    """Each with its operand."""
    output: Buffer

    def store(
        self, code: Code, arithmetic: Arithmetic, tile: Destination, rows: int, where: Destination
    ) -> None:
        output = Destination(self.output, where.start, where.stride, where.count)
        lanes = lookup_lanes(arithmetic)
        for number, (step, operand) in enumerate(self.steps, 1):
            is_in_vectors = isinstance(step, Table) and 1 < lanes <= rows * tile.count
            is_stored = number == len(self.steps) and not is_in_vectors
            target = output if is_stored else tile_on_stack(code, rows, tile.count, step.dtype)
            if is_in_vectors:
                _look_up_vectors(
                    code, operand, tile.buffer, target.buffer, rows * tile.count, lanes
                )
            elif isinstance(step, Table):
                unseen = code.let(rows + load(operand, 256).astype("int32")) if rows > 1 else 1
                _each_element(code, unseen, 1, table_reader(code, operand, 1), target, tile)
            else:
                widest = _VECTOR_BYTES if arithmetic.lanes > 1 else 1
                other = _same_pixels(code, operand, step.first_channel, output)
                _each_element(code, rows, widest, step.of, target, tile, other)
            tile = target
        if tile is not output:
            _each_element(code, rows, _VECTOR_BYTES, lambda value: value, output, tile)


def tile_on_stack(code: Code, rows: int, columns: int, dtype: str) -> Destination:
    return Destination(code.array(rows * columns, dtype), 0, columns, columns)


def _look_up_vectors(
    code: Code, table: Buffer, source: Buffer, target: Buffer, length: int, lanes: int
) -> None:
    entries_of = table_reader(code, table, lanes)
    with code.loop(dims.ceil_div(length, lanes)) as vector:
        place = code.let(smaller(vector * lanes, length - lanes))
        code.store(target, place, entries_of(load(source, place, lanes)))


def _same_pixels(code: Code, other: Buffer, first_channel: int, tile: Destination) -> Destination:
    """Where a tile of the output is in another tensor."""
    own, channels = (int(buffer.shape[-1]) for buffer in (tile.buffer, other))
    if own == channels:
        return Destination(other, tile.start, tile.stride, tile.count)
    pixel = (index(tile.start).astype("uint32") // own).astype("int32")
    start = code.let(tile.start + pixel * (channels - own) + first_channel)
    return Destination(other, start, tile.stride // own * channels, tile.count)


def _each_element(
    code: Code,
    rows: Expr,
    widest: int,
    formula: Callable[..., Expr],
    target: Destination,
    *sources: Destination,
) -> None:
    def store(row: Expr, first: Expr, lane: Expr) -> loops.Stmt:
        element, column = Code(), first + index(lane)
        operands = (load(source.buffer, source.place(row) + column) for source in sources)
        element.store(target.buffer, target.place(row) + column, formula(*operands))
        return element.finish()

    with code.loop(rows) as row:
        if widest == 1:
            with code.loop(target.count) as column:
                code.add(store(row, column, 0))
            return
        for start, width in pieces(target.count, widest):
            code.add(loops.vector(width, functools.partial(store, row, start)))
