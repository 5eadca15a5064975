"""The loops of a quantized matmul or convolution.

A block of rows is staged, and then multiplied by each panel of weights, a tile at a time. The last
panel moves back to overlap its neighbour. So does the last tile, unless the rows may be too few
for that: then those that are left are multiplied one by one. A free number of rows that proves to
be 1 gets the loops of a fixed one.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from deploykit.compiler.kernels.family import Routine, Work
from deploykit.compiler.kernels.gemm.tile_size import typical
from deploykit.compiler.kernels.quantized.dead_filters import DeadFilters
from deploykit.compiler.kernels.quantized.layer import BIAS, Layer
from deploykit.compiler.kernels.quantized.panels import Packing
from deploykit.compiler.kernels.quantized.prefetching import LINE_BYTES, product_prefetches
from deploykit.compiler.kernels.quantized.runs import Place, Runs
from deploykit.compiler.kernels.quantized.sharing import Costs, Split, choose_split
from deploykit.compiler.kernels.quantized.stacking import Stacker
from deploykit.compiler.kernels.quantized.staging import Stager
from deploykit.compiler.kernels.quantized.storing import Columns, Destination, store_tile
from deploykit.compiler.kernels.quantized.tiles.scheduled import ScheduledTile
from deploykit.compiler.kernels.quantized.tiles.tile import Operand, Sums, Tile
from deploykit.compiler.kernels.rows import TYPICAL_ROWS, if_one_row, is_often_one_row
from deploykit.compiler.microkernels.neon.product import Product
from deploykit.compiler.target import Cpu
from deploykit.compiler.tir import dims, loops
from deploykit.compiler.tir.assembly import address
from deploykit.compiler.tir.code import Code, Register, convert, index, load, size, smaller, splat
from deploykit.compiler.tir.stages import Buffer, Expr

# Where the weights do not stay in the first-level cache, so many rows use each panel in turn.
_MC = 64
# So that the scratch stays small beside the model.
_WEIGHTS_PER_STAGED_BYTE = 6
# Where they do, a block only spreads the cost of starting one.
_SMALL_BLOCK_BYTES = 4096
# With so many, the rows that the last tile repeats cost less than a test in each.
_LEAST_OVERLAPPED_TILES = 16
# Rough costs, by which the work is shared among threads.
_PRODUCTS_PER_STORE = 12
_BYTES_PER_CYCLE = 4
_CYCLES_TO_START_A_PANEL = 40


@dataclass(frozen=True)
class QuantizedProduct(Routine):
    """Its buffers are the input, the packed weights, the packed columns and the output.

    Before the output come any lists of excess, and then any buffers of `DeadFilters`.
    """

    name: ClassVar[str] = "quantized"
    layer: Layer
    tile: Tile
    mc: int
    skips_dead_filters: bool = False
    stacks_its_input: bool = False

    def write(self, buffers: Sequence[Buffer], cpu: Cpu) -> loops.Stmt:
        extents = [dims.plain(extent) for extent in buffers[-1].shape][:-1]
        for_many = _Loops(self, buffers, cpu, dims.product(extents)).build()
        lowest = self.tile.for_one_row()
        if lowest.mr > 1 or not is_often_one_row(extents, bool(self.layer.window)):
            return for_many
        for_one = _Loops(replace(self, tile=lowest), buffers, cpu, rows=1).build()
        return if_one_row(extents, for_one, for_many)

    def work(self, buffers: Sequence[Buffer]) -> Work:
        source, *_, output = buffers
        depth = int(source.shape[-1]) // self.layer.groups
        taps = dims.product(axis.kernel for axis in self.layer.window)
        return 2 * depth * taps, [dims.plain(extent) for extent in output.shape]

    def portable(self) -> Self:
        return replace(self, tile=self.tile.portable())


@dataclass(frozen=True)
class _Rows:
    """Those of one tile, or of a block."""

    first: Expr
    lhs: Operand
    sums: Operand | None
    """Of each row. If the weights have one zero point, already times minus that."""
    single: Expr | None = None
    """If it is only one of them, which."""
    starts: Operand | None = None
    """Where each row is in `lhs`, if they are not evenly spaced."""

    def at(self, code: Code, first: Expr) -> "_Rows":
        """Those of the same block from another row on."""

        def moved(operand: Operand) -> Operand:
            start = operand.start + (first - self.first) * operand.stride
            return replace(operand, start=code.let(start))

        sums, starts = (moved(each) if each else None for each in (self.sums, self.starts))
        return _Rows(first, moved(self.lhs), sums, starts=starts)

    def only(self, offset: Expr) -> "_Rows":
        """One of them, however many rows an instruction takes."""

        def repeated(operand: Operand) -> Operand:
            return Operand(operand.buffer, operand.start + offset * operand.stride)

        sums = repeated(self.sums) if self.sums else None
        return _Rows(self.first + offset, repeated(self.lhs), sums, single=offset)


class _Loops:
    def __init__(
        self, product: QuantizedProduct, buffers: Sequence[Buffer], cpu: Cpu, rows: dims.Dim
    ) -> None:
        self.layer, self.tile, self.cpu, self.rows = product.layer, product.tile, cpu, rows
        source, self.weights, self.columns, *lists, self.output = buffers
        self.dead: DeadFilters | None = None
        if product.skips_dead_filters:
            *lists, places, results = lists
            arithmetic = self.tile.microkernel.arithmetic
            self.dead = DeadFilters(places, results, self.layer, arithmetic, self.output)
        self.excess = lists[0] if lists else None
        *row_extents, self.all_columns = map(dims.plain, self.output.shape)
        kernel = self.tile.microkernel
        copy_lanes = cpu.vector_bits // 8 if kernel.arithmetic.lanes > 1 else 1
        self.stager = Stager(self.layer, kernel, source, row_extents, copy_lanes)
        self.stacker = Stacker(self.stager) if product.stacks_its_input else None
        self.per_group = self.all_columns // self.layer.groups
        self.packing = Packing.of(kernel, self.tile.nr, self.stager.depth, self.per_group)
        self.panels, self.depth = self.packing.panels, self.packing.depth
        self.is_staged = not self.stager.is_needless
        self.row_stride = self.depth if self.is_staged else self.stager.all_channels
        self.row_stride = self.stacker.stride if self.stacker else self.row_stride
        self.tiles = dims.ceil_div(self.rows, self.tile.mr)
        # A symbolic number of rows is a multiple of this.
        fixed_rows = dims.product(filter(dims.is_static, row_extents))
        self.has_whole_tiles = (
            dims.is_static(self.rows)
            or fixed_rows % self.tile.mr == 0
            or fixed_rows >= _LEAST_OVERLAPPED_TILES * self.tile.mr
        )
        self.is_often_one_row = is_often_one_row(row_extents, bool(self.layer.window))
        self.overlaps = self.has_whole_tiles and fixed_rows % self.tile.mr != 0
        self.has_small_weights = self.depth * self.per_group <= cpu.l1_bytes // 2
        has_vectors = kernel.arithmetic.lanes > 1
        self.cycles_per_output = (self.depth + _PRODUCTS_PER_STORE) * (0.25 if has_vectors else 2)
        self.work = dims.plain(self.rows * self.all_columns * math.ceil(2 * self.cycles_per_output))
        self.tiles_per_block = self._most_tiles_per_block(product.mc, cpu)
        self.split = self._choose_split(self.tiles_per_block, is_tuned=bool(product.mc))
        if dims.is_static(self.tiles):
            self.tiles_per_block = dims.ceil_div(self.tiles, self.split.blocks)
        # The output is then written line after line of the cache.
        is_wide = self.has_small_weights and self.all_columns > LINE_BYTES
        self.runs_along_rows = self.tiles_per_block == 1 or (is_wide and self.panels > 1)

    def _most_tiles_per_block(self, mc: int, cpu: Cpu) -> int:
        row_length = self.stacker.stride if self.stacker else self.depth
        row_bytes = row_length * np.dtype(self.stager.dtype).itemsize
        room = min(cpu.l2_bytes // 2, self.depth * self.per_group // _WEIGHTS_PER_STAGED_BYTE)
        is_from_memory = self.stacker and self.depth * self.per_group > cpu.l2_bytes
        rows = min(4 * _MC if is_from_memory else _MC, room // row_bytes)
        if self.has_small_weights:
            rows = min(_MC, _SMALL_BLOCK_BYTES // row_bytes)
            rows = rows if self.tile.microkernel.arithmetic.lanes > 1 else 1
        return int(max(1, (mc or rows) // self.tile.mr))

    def _choose_split(self, most_tiles: int, is_tuned: bool) -> Split:
        """For a symbolic number of rows, the blocks are those of a typical one."""
        tiles, (mr, nr) = typical(self.tiles), (self.tile.mr, self.tile.nr)
        if self.is_often_one_row and not dims.is_static(self.tiles):
            tiles = dims.ceil_div(TYPICAL_ROWS, mr)
        fewest = dims.ceil_div(tiles, most_tiles)
        if not loops.is_worth_sharing(self.work):
            return Split(fewest, 1)
        is_fixed = is_tuned or not dims.is_static(self.tiles)
        fetching = 0 if self.has_small_weights else nr * self.depth / _BYTES_PER_CYCLE
        costs = Costs(
            staging=self.is_staged * mr * self.row_stride / _BYTES_PER_CYCLE,
            panel=_CYCLES_TO_START_A_PANEL + fetching,
            tile=mr * nr * self.cycles_per_output,
        )
        blocks = range(fewest, (fewest if is_fixed else tiles) + 1)
        return choose_split(self.layer.groups, tiles, self.panels, blocks, costs)

    def build(self) -> loops.Stmt:
        top, blocks, prepared = Code(), self.split.blocks, None
        if not dims.is_static(self.tiles):
            blocks = dims.ceil_div(self.tiles, self.tiles_per_block)
        elif blocks == self.layer.groups == 1 and not self.is_often_one_row:
            # Under a test of the rows, a plan shares only a loop that stands alone.
            prepared = self._prepared(top, 0, 0, self.rows)

        def task(place: list[Expr]) -> loops.Stmt:
            code = Code()
            group, block, share = (code.let(index(each)) for each in place)
            if dims.is_static(self.tiles):
                tiles = _part(code, block, blocks, self.tiles)
            else:
                first = code.let(block * self.tiles_per_block)
                count = smaller(self.tiles_per_block, size(self.tiles) - first)
                tiles = first, 1 if self.tiles_per_block == 1 else code.let(count)
            panels = _part(code, share, self.split.shares, self.panels)
            self._block(code, group, tiles, panels, prepared)
            return code.finish()

        top.add(loops.tasks([self.layer.groups, blocks, self.split.shares], self.work, task))
        return top.finish()

    def _block(
        self,
        code: Code,
        group: Expr,
        tiles: tuple[Expr, Expr],
        panels: tuple[Expr, Expr],
        prepared: _Rows | None,
    ) -> None:
        """`tiles` and `panels` are each a first and a count."""
        first = self._first_row(code, tiles[0])
        end = code.let(smaller((tiles[0] + tiles[1]) * self.tile.mr, size(self.rows)))
        if self.dead:
            panels = self.dead.start_block(code, (first, end - first), panels, self.tile.nr)
        block = prepared or self._prepared(code, group, first, code.let(end - first))
        if isinstance(self.tile, ScheduledTile):
            self._in_runs(code, self.tile, group, panels, block, tiles, end)
            return
        with code.loop(panels[1]) as panel, code.loop(tiles[1]) as tile:
            rows = block.at(code, self._first_row(code, tiles[0] + tile))
            self._multiply(code, group, panels[0] + panel, rows)

    def _prepared(self, code: Code, group: Expr, first: Expr, count: Expr) -> _Rows:
        """Stages a block's rows if it must, and sums each if the weights have zero points."""
        block_rows, stride = self.tiles_per_block * self.tile.mr, self.stager.all_channels
        starts = None
        if self.stacker:
            lhs, starts = self.stacker.stage(code, first, count, block_rows, group)
        elif self.is_staged:
            lhs = Operand(code.array(block_rows * self.depth, self.stager.dtype), 0, self.depth)
            self.stager.stage(code, first, count, group, lhs.buffer, self.depth)
        else:
            start = code.let(first * stride + group * self.stager.channels)
            lhs = Operand(self.stager.source, start, stride)
        if not self.layer.has_weight_zero_points:
            return _Rows(first, lhs, None, starts=starts)
        sums, factor = code.array(block_rows, "int32"), 1
        if self.layer.has_one_weight_zero_point:
            columns = Columns(self.columns, self.layer, self.tile.nr, 0)
            factor = code.let(-columns.load(self.layer.column_rows - 1, 0))
        with code.loop(count) as row:
            start = code.let(_row_start(lhs, starts, row))
            code.store(sums, row, factor * self._sum(code, lhs.buffer, start))
        return _Rows(first, lhs, Operand(sums, 0, 1), starts=starts)

    def _in_runs(
        self,
        code: Code,
        tile: ScheduledTile,
        group: Expr,
        panels: tuple[Expr, Expr],
        block: _Rows,
        tiles: tuple[Expr, Expr],
        end: Expr,
    ) -> None:
        whole = code.let(end // tile.mr - tiles[0])

        def rows_of(number: Expr) -> _Rows:
            return block.at(code, self._first_row(code, tiles[0] + number))

        count = tiles[1] if self.has_whole_tiles else whole
        self._runs(code, tile, group, panels, (count, whole), rows_of)
        if not self.has_whole_tiles:
            rest = block.at(code, code.let(end - end % tile.mr))
            count = code.let(end - rest.first)
            self._runs(
                code,
                tile.for_one_row(),
                group,
                panels,
                (count, count),
                lambda number: rest.at(code, rest.first + number),
            )

    def _runs(
        self,
        code: Code,
        tile: ScheduledTile,
        group: Expr,
        panels: tuple[Expr, Expr],
        counts: tuple[Expr, Expr],
        rows_of: Callable[[Expr], _Rows],
    ) -> None:
        """`counts` are of all the tiles, and of those that have not moved back."""
        mr, nr, layer = tile.mr, tile.nr, self.layer
        ahead = product_prefetches(
            self.cpu,
            tile,
            rows=typical(self.rows),
            block_rows=mr * self.tiles_per_block,
            row_bytes=self.row_stride,
            is_staged=self.is_staged,
            depth=self.depth,
            columns=self.all_columns,
            along_rows=self.runs_along_rows,
        )
        product = Product(
            self.depth,
            row_stride=self.row_stride,
            has_terms=layer.has_weight_zero_points,
            scales_terms=layer.has_weight_zero_points and not layer.has_one_weight_zero_point,
            weights_ahead=ahead.weights,
            rows_ahead=ahead.rows,
        )

        def operands_of(place: Place) -> dict[str, Expr]:
            lhs, others = place.lhs, {"terms": place.row_sums, "excess": place.rhs.excess}
            starts = (_row_start(lhs, place.starts, n) for n in range(mr))
            rows = {f"row{n}": address(lhs.buffer, start) for n, start in enumerate(starts)}
            return rows | {name: address(x.buffer, x.start) for name, x in others.items() if x}

        runs = Runs(
            layer,
            tile.microkernel.arithmetic,
            self.cpu,
            mr,
            self.runs_along_rows,
            template=lambda asm, run: tile.template(asm, run, product),
            operands_of=operands_of,
            sums_of=lambda place: self._sums(code, tile, place),
            dead=self.dead,
            output_ahead=ahead.output,
        )
        if self.runs_along_rows:
            whole = code.let(smaller(panels[1], self.per_group // nr - panels[0]))
            with code.loop(counts[0]) as number:
                rows = rows_of(number)
                runs.multiply(
                    code,
                    panels[1],
                    lambda n: whole - n,
                    lambda n: self._place(code, group, panels[0] + n, rows),
                )
            return

        def evenly_spaced(number: Expr) -> Expr:
            if not self.stacker:
                return counts[1] - number
            to_end = self.stacker.width - rows_of(number).first % self.stacker.width
            return smaller(counts[1] - number, to_end // mr)

        with code.loop(panels[1]) as panel:
            runs.multiply(
                code,
                counts[0],
                evenly_spaced,
                lambda n: self._place(code, group, panels[0] + panel, rows_of(n)),
            )

    def _multiply(self, code: Code, group: Expr, panel: Expr, rows: _Rows) -> None:
        if self.has_whole_tiles:
            self._tile(code, self.tile, group, panel, rows)
            return
        count = code.let(size(self.rows) - rows.first)
        with code.when(count >= self.tile.mr):
            self._tile(code, self.tile, group, panel, rows)
        lowest = self.tile.for_one_row()
        with code.otherwise(), code.loop(count) as offset:
            self._tile(code, lowest, group, panel, rows.only(offset))

    def _first_row(self, code: Code, tile: Expr) -> Expr:
        row = tile * self.tile.mr
        if self.overlaps:
            row = smaller(row, size(self.rows - self.tile.mr))
        return code.let(row)

    def _sum(self, code: Code, buffer: Buffer, place: Expr) -> Expr:
        total = Register(code, index(0))
        with code.loop(self.stager.depth) as k:
            total.set(total.value + convert(load(buffer, place + k), "int32"))
        return total.value

    def _place(self, code: Code, group: Expr, panel: Expr, rows: _Rows) -> Place:
        nr = self.tile.nr
        number = code.let(group * self.panels + panel)
        rhs = _panel(code, self.weights, number)
        if self.excess is not None:
            rhs = replace(rhs, excess=_panel(code, self.excess, number))
        column = self.packing.first_column(panel)
        destination = Destination(
            self.output,
            code.let(rows.first * self.all_columns + group * self.per_group + column),
            stride=self.all_columns,
            count=min(nr, self.per_group),
        )
        columns = Columns(self.columns, self.layer, nr, number)
        return Place(rows.lhs, rhs, columns, destination, rows.sums, rows.starts)

    def _sums(self, code: Code, tile: Tile, place: Place) -> Sums:
        initial = self._initial(code, tile.mr, place.columns, place.row_sums)
        if place.starts is None:
            return tile.accumulate(code, initial, place.lhs, place.rhs, self.depth)
        sums: Sums = []
        for row, registers in enumerate(initial):
            lhs = replace(place.lhs, start=code.let(_row_start(place.lhs, place.starts, row)))
            sums += tile.for_one_row().accumulate(code, [registers], lhs, place.rhs, self.depth)
        return sums

    def _tile(self, code: Code, tile: Tile, group: Expr, panel: Expr, rows: _Rows) -> None:
        place = self._place(code, group, panel, rows)
        columns, destination = place.columns, place.destination
        if rows.single is not None:
            # Else LLVM copies the weights to the stack for the next row, and loads them singly.
            rhs = replace(place.rhs, zero=code.let(columns.is_slow >> 1))
            place = replace(place, rhs=rhs.hidden_from_llvm(code, rows.single))
        sums = self._sums(code, tile, place)
        sums = sums if rows.single is None else sums[:1]
        if self.dead:
            self.dead.store_tile(code, sums, columns, destination)
        else:
            store_tile(code, tile.microkernel.arithmetic, sums, columns, destination)

    def _initial(
        self, code: Code, mr: int, columns: Columns, row_sums: Operand | None
    ) -> list[list[Expr]]:
        """The bias, less what the weights' zero points will add."""
        lanes = self.tile.microkernel.arithmetic.lanes

        def vectors(row: int) -> list[Expr]:
            starts = range(0, self.tile.nr, lanes)
            return [code.let(columns.load(row, start, lanes)) for start in starts]

        bias = vectors(BIAS)
        if row_sums is None:
            return [bias] * mr
        totals = (
            load(row_sums.buffer, row_sums.start + row * row_sums.stride) for row in range(mr)
        )
        if self.layer.has_one_weight_zero_point:
            return [[code.let(start + splat(term, lanes)) for start in bias] for term in totals]
        pairs = list(zip(bias, vectors(self.layer.column_rows - 1), strict=True))
        return [
            [code.let(start - zero * splat(total, lanes)) for start, zero in pairs]
            for total in totals
        ]


def _row_start(lhs: Operand, starts: Operand | None, row: Expr) -> Expr:
    return load(starts.buffer, starts.start + row) if starts else lhs.start + row * lhs.stride


def _panel(code: Code, buffer: Buffer, number: Expr) -> Operand:
    _, *extents = map(int, buffer.shape)
    return Operand(buffer, code.let(number * math.prod(extents)))


def _part(code: Code, number: Expr, parts: int, total: int) -> tuple[Expr, Expr]:
    """The start and the count of one part of `total`. The first parts may be 1 longer."""
    length, longer = divmod(total, parts)
    if not longer:
        return code.let(number * length), length
    first = code.let(number * length + smaller(number, longer))
    return first, code.let(length + (number < longer).astype("int32"))
