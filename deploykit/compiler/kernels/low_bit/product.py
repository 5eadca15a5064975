"""The loops of a product by low-bit weights, which choose their path by the rows as they run.

A task is one panel of columns for one block of rows. If those fill a tile, the panel is unpacked
once for all of them. Rows that are left, as the only one of a token is, unpack it in registers.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

from deploykit.compiler.kernels.family import Routine, Work
from deploykit.compiler.target import Cpu
from deploykit.compiler.tir import dims, loops
from deploykit.compiler.tir.code import Code, index, pieces, shuffle, size, smaller
from deploykit.compiler.tir.stages import Buffer, Expr

# With so many rows to share it, unpacking a panel costs 1% or so.
_MOST_BLOCK_ROWS = 144


@dataclass(frozen=True)
class Panel:
    """One panel of the weights, in the buffers of all."""

    number: Expr
    codes: Buffer
    scales: Buffer
    zeros: Buffer | None


@dataclass(frozen=True)
class Packing:
    """As `frontend/low_bit.py` takes it."""

    kr: int
    field_bits: int
    word: str
    is_signed: bool


class Tiles(ABC):
    """What is done with a panel. Results are vectors of float32 in the order of its columns."""

    @property
    @abstractmethod
    def mr(self) -> int: ...

    @property
    @abstractmethod
    def nr(self) -> int: ...

    @property
    @abstractmethod
    def packing(self) -> Packing: ...

    @abstractmethod
    def unpack(self, code: Code, panel: Panel, depth: int) -> Buffer: ...

    @abstractmethod
    def tile(
        self, code: Code, rows: Sequence[Buffer], first: Expr, panel: Panel, unpacked: Buffer
    ) -> list[list[Expr]]:
        """The results of `mr` rows."""

    @abstractmethod
    def row(self, code: Code, rows: Sequence[Buffer], number: Expr, panel: Panel) -> list[Expr]:
        """The results of one row, from the packed codes."""

    @abstractmethod
    def portable(self) -> Self: ...


@dataclass(frozen=True)
class LowBitProduct(Routine):
    """Its buffers are those of the rows, the codes, the scales, any zero points and the output."""

    name: ClassVar[str] = "low-bit"
    tiles: Tiles
    has_zeros: bool

    def write(self, buffers: Sequence[Buffer], cpu: Cpu) -> loops.Stmt:
        *given, output = buffers
        zeros = given.pop() if self.has_zeros else None
        *rows, codes, scales = given
        count, depth = map(dims.plain, rows[0].shape)
        mr, columns = self.tiles.mr, int(output.shape[1])
        row_bytes = depth * rows[0].dtype.bits // 8
        most_tiles = max(1, min(_MOST_BLOCK_ROWS, cpu.l2_bytes // 2 // row_bytes) // mr)
        blocks = dims.ceil_div(count, most_tiles * mr)

        def task(place: list[Expr]) -> loops.Stmt:
            code = Code()
            block, number = (code.let(index(each)) for each in place)
            panel = Panel(number, codes, scales, zeros)
            if not dims.is_static(count) or count >= mr:
                with code.when(index(count) >= mr):
                    self._whole_tiles(code, rows, panel, output, block, size(blocks))
            if not dims.is_value(left := size(count) % mr, 0):
                with code.when(block + 1 >= index(blocks)), code.loop(left) as offset:
                    row = code.let(size(count) - left + offset)
                    self._store(code, output, row, panel, self.tiles.row(code, rows, row, panel))
            return code.finish()

        work = dims.plain(count * columns * depth // 4)
        return loops.tasks([blocks, int(codes.shape[0])], work, task)

    def work(self, buffers: Sequence[Buffer]) -> Work:
        return 2 * int(buffers[0].shape[1]), [dims.plain(extent) for extent in buffers[-1].shape]

    def portable(self) -> Self:
        return type(self)(self.tiles.portable(), self.has_zeros)

    def _whole_tiles(
        self,
        code: Code,
        rows: Sequence[Buffer],
        panel: Panel,
        output: Buffer,
        block: Expr,
        blocks: Expr,
    ) -> None:
        """Blocks get equal shares of them, since threads get equal shares of the tasks."""
        mr, (count, depth) = self.tiles.mr, map(size, rows[0].shape)
        tiles = code.let(count // mr)
        each = code.let((tiles + blocks - 1) // blocks)
        first = code.let(block * each)
        unpacked = self.tiles.unpack(code, panel, depth)
        with code.loop(code.let(smaller(each, tiles - first))) as tile:
            row = code.let((first + tile) * mr)
            for offset, results in enumerate(self.tiles.tile(code, rows, row, panel, unpacked)):
                self._store(code, output, row + offset, panel, results)

    def _store(
        self, code: Code, output: Buffer, row: Expr, panel: Panel, results: list[Expr]
    ) -> None:
        """The last panel moves back to overlap its neighbour."""
        nr, columns = self.tiles.nr, int(output.shape[1])
        column = panel.number * nr
        if columns % nr:
            column = smaller(column, max(0, columns - nr))
        place, lanes = code.let(row * columns + column), nr // len(results)
        for start, width in pieces(min(nr, columns), lanes):
            vector, lane = divmod(start, lanes)
            code.store(output, place + start, shuffle([results[vector]], range(lane, lane + width)))
