"""Requantizes a tile of sums from its registers, and stores the bytes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import tirx

from deploykit.compiler.kernels.quantized.finishing import Destination as Destination
from deploykit.compiler.kernels.quantized.finishing import tile_on_stack
from deploykit.compiler.kernels.quantized.layer import MULTIPLIER, OFFSET, SHIFT, Layer
from deploykit.compiler.microkernels.arithmetic import Arithmetic
from deploykit.compiler.tir import dims, loops
from deploykit.compiler.tir.code import (
    Code,
    Register,
    index,
    lanes_of,
    load,
    pieces,
    shuffle,
    smaller,
)
from deploykit.compiler.tir.rounding import wide
from deploykit.compiler.tir.stages import Buffer, Expr


@dataclass(frozen=True)
class Columns:
    """One panel's share of what `pack_columns` made."""

    buffer: Buffer
    layer: Layer
    width: int
    panel: Expr

    @property
    def start(self) -> Expr:
        return self.panel * (self.layer.column_rows * self.width + 1)

    def load(self, row: int, column: Expr, lanes: int = 1) -> Expr:
        return load(self.buffer, self.start + row * self.width + column, lanes)

    @property
    def is_slow(self) -> Expr:
        """1 or 0."""
        return self.load(self.layer.column_rows, 0)

    def requantized(self, total: Expr, column: Expr) -> Expr:
        offset = None
        if self.layer.has_offset:
            lower, upper = (self.load(OFFSET + half, column).astype("int64") for half in (0, 1))
            offset = (upper << wide(32)) | (lower & wide(2**32 - 1))
        multiplier, shift = self.load(MULTIPLIER, column), self.load(SHIFT, column)
        if self.layer.is_for_assembly:
            shift = 31 - shift
        return self.layer.requantization.of(total, multiplier, shift, offset)


@contextmanager
def finishing(
    code: Code, arithmetic: Arithmetic, layer: Layer, rows: int, destination: Destination
) -> Iterator[Destination]:
    """Gives where to store a tile's bytes. From there they go through the layer's other steps."""
    if layer.finish is None:
        yield destination
        return
    tile = tile_on_stack(code, rows, destination.count, layer.requantization.dtype)
    yield tile
    layer.finish.store(code, arithmetic, tile, rows, destination)


def store_tile(
    code: Code,
    arithmetic: Arithmetic,
    sums: Sequence[Sequence[Expr]],
    columns: Columns,
    destination: Destination,
) -> None:
    """`sums` has the registers of each row. The weights decide between two ways, as they run."""
    if columns.layer.requantization.keeps_sums:
        assert columns.layer.finish
        spilled = code.array(len(sums) * columns.width, "int32")
        spill(code, sums, spilled)
        tile = Destination(spilled, 0, columns.width, destination.count)
        columns.layer.finish.store(code, arithmetic, tile, len(sums), destination)
        return
    with finishing(code, arithmetic, columns.layer, len(sums), destination) as target:
        with code.when(columns.is_slow < 1):
            _store_in_32_bits(code, arithmetic, sums, columns, target)
        with code.otherwise():
            spilled = code.array(len(sums) * columns.width, "int32")
            spill(code, sums, spilled)
            store_spilled(code, arithmetic.lanes, spilled, len(sums), columns, target)


def _store_in_32_bits(
    code: Code,
    arithmetic: Arithmetic,
    sums: Sequence[Sequence[Expr]],
    columns: Columns,
    destination: Destination,
) -> None:
    how, lanes = columns.layer.requantization, arithmetic.lanes

    def factors_from(column: int) -> Sequence[Expr]:
        loaded = [code.let(columns.load(row, column, lanes)) for row in (MULTIPLIER, SHIFT)]
        return arithmetic.factors(code, loaded[0], loaded[1], how)

    for start, width in pieces(columns.width, arithmetic.load_lanes):
        factors = {column: factors_from(column) for column in range(start, start + width, lanes)}
        kept = range(min(width, destination.count - start))
        for row, registers in enumerate(sums):
            steps = [
                code.let(arithmetic.rescaled(code, registers[column // lanes], each, how))
                for column, each in factors.items()
            ]
            narrow = shuffle([arithmetic.narrowed(code, steps, how)], kept)
            code.store(destination.buffer, destination.place(row) + start, narrow)


def spill(code: Code, sums: Sequence[Sequence[Expr]], spilled: Buffer) -> None:
    registers = [register for row in sums for register in row]
    for number, register in enumerate(registers):
        code.store(spilled, number * lanes_of(register), register)


def store_spilled(
    code: Code, lanes: int, spilled: Buffer, rows: int, columns: Columns, destination: Destination
) -> None:
    """Requantizes in 64 bits. In a loop, to keep small what few layers need."""

    def store(row: Expr, position: Expr) -> loops.Stmt:
        column, element = index(position), Code()
        result = columns.requantized(load(spilled, row * columns.width + column), column)
        element.store(destination.buffer, destination.place(row) + column, result)
        return element.finish()

    lanes = lanes if destination.count >= lanes else 1
    vectors = dims.ceil_div(destination.count, lanes)
    # LLVM cannot tell that this is 1, and so does not unroll the loop.
    one, number = code.let(columns.is_slow | 1), Register(code, index(0))
    with code.as_long_as(number.value < rows * vectors):
        row = code.let(tirx.truncdiv(number.value, index(vectors)))
        first = code.let(smaller((number.value - row * vectors) * lanes, destination.count - lanes))
        code.add(loops.vector(lanes, lambda lane: store(row, first + index(lane))))
        number.set(number.value + one)
