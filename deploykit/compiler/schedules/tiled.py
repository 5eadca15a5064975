"""The schedule for convolution, matmul and pooling: a tile of results held in registers.

No tile has a row predicate. The last one moves back to overlap its neighbour or, where the number
of rows is symbolic, repeats the last row. Either way it only stores the same values again.
"""

from collections.abc import Sequence
from dataclasses import replace
from operator import floordiv, mod

from tvm import tirx

from deploykit.compiler import dims
from deploykit.compiler.choices import YES, decided
from deploykit.compiler.schedules import loops, tile_size
from deploykit.compiler.schedules.generic import vector_lanes
from deploykit.compiler.schedules.registers import RegisterTile, prefetch_next
from deploykit.compiler.schedules.stages import Buffer, Expr, Stage, loads, replace_loads
from deploykit.compiler.schedules.words import WORD_PARTS, add_word_product
from deploykit.compiler.target import Cpu

ROW_AXES = "deploykit.row_axes"

_LEAST_BLOCK_ROWS = 48
# With a long reduction, the totals of this many rows wait in a buffer between its pieces.
_MOST_WAITING_ROWS = 256
_LEAST_TASKS = 16
_LONGEST_RUNNING_SUM = 256
# Tiles that cross the end of a line need more address arithmetic.
_CROSSING_COST = 1.03


def tiled(totals: Stage, result: Stage, cpu: Cpu) -> loops.Stmt:
    """`totals` is a panel reduction, and `result` the elementwise stage that stores it."""
    return _Tiler(totals, result, cpu).build()


class _Tiler:
    def __init__(self, totals: Stage, result: Stage, cpu: Cpu) -> None:
        self.totals, self.result, self.cpu = totals, result, cpu
        *outer, self.width = (axis.extent for axis in totals.axes)
        row_axes = int(totals.notes[ROW_AXES])
        *self.batch, self.groups, self.panels = outer[:-row_axes]
        self.per_group = dims.plain(result.axes[-1].extent // self.groups)
        self.lanes = cpu.lanes(totals.dtype)
        self._choose_rows(outer[-row_axes:], cpu)

    def _choose_rows(self, rows: Sequence[dims.Dim], cpu: Cpu) -> None:
        """Tiles run along the last row axis, or along all as one where that wastes less."""
        vectors = self.width // self.lanes

        def cost(option: tuple[int, int]) -> float:
            split, height = option
            line, lines = dims.product(rows[split:]), dims.product(rows[:split])
            total = tile_size.typical(dims.product(rows))
            count = total / tile_size.typical(line) if not dims.is_static(lines) else lines
            return (
                count
                * tile_size.rows_cost(line, height, vectors)
                * (1 if split else _CROSSING_COST)
            )

        splits = [len(rows) - 1, 0] if dims.is_static(rows[-1]) else [0]
        if cpu.choices.crosses_lines:
            splits = splits[-1:] if cpu.choices.crosses_lines == YES else splits[:1]
        options = [
            (split, height)
            for split in splits
            for height in tile_size.heights(cpu, vectors, dims.product(rows[split:]))
        ]
        split, self.height = min(options, key=cost)
        self.lines, self.line_axes = rows[:split], rows[split:]
        self.line = dims.product(self.line_axes)
        self.tile_grid = [*self.lines, dims.ceil_div(self.line, self.height)]

    def build(self) -> loops.Stmt:
        self._choose_pieces()
        tiles = dims.product(self.tile_grid)
        self.per_block = self._tiles_per_block(tiles)

        def task(index: list[Expr]) -> loops.Stmt:
            *batch, group = index[:-2]
            block, panel = index[-2:][::order]
            first = block * self.per_block
            count = tirx.min(dims.as_expr(self.per_block), tiles - first)

            def run(panel: Expr, columns: dims.Dim) -> loops.Stmt:
                return self._block([*batch, group, panel], first, count, columns)

            whole, rest = (dims.plain(f(self.per_group, self.width)) for f in (floordiv, mod))
            if dims.is_value(rest, 0):
                return run(panel, self.width)
            if dims.is_value(whole, 0):
                return run(dims.as_expr(0), rest)
            return loops.when(panel < whole, run(panel, self.width), run(dims.as_expr(whole), rest))

        order = -1 if self.cpu.choices.panels_outside else 1
        grid = [
            *self.batch,
            self.groups,
            *[dims.ceil_div(tiles, self.per_block), self.panels][::order],
        ]
        return loops.tasks(grid, self.totals.work, task)

    def _choose_pieces(self) -> None:
        """Cuts the reduction so that a piece of a panel stays in cache while a block uses it."""
        extents, lane = [axis.extent for axis in self.totals.steps], self.totals.axes[-1].var
        packed = (x for x in loads(self.totals.value) if x.indices and x.indices[-1].same_as(lane))
        self.weights = next(packed, None) if dims.is_static(*extents) else None
        self.cut, self.piece = 0, extents[0]
        most = (1024 * self.cpu.choices.piece_kb or self.cpu.l1_bytes) // (4 * self.width)
        if "float" in self.totals.dtype:
            most = min(most, _LONGEST_RUNNING_SUM)
        if self.weights is not None and dims.product(extents) > 1.5 * most:
            self.cut = next(
                i for i in range(len(extents)) if dims.product(extents[i + 1 :]) <= most
            )
            fitting = max(1, int(most // dims.product(extents[self.cut + 1 :])))
            self.piece = dims.ceil_div(extents[self.cut], dims.ceil_div(extents[self.cut], fitting))
        whole = not self.cut and self.piece is extents[0]
        self.pieces = [
            *extents[: self.cut],
            1 if whole else dims.ceil_div(extents[self.cut], self.piece),
        ]
        self.is_cut = not dims.is_value(dims.product(self.pieces), 1)

    def _tiles_per_block(self, tiles: dims.Dim) -> int:
        """The inputs of a block should stay in the second-level cache for every panel."""
        depth, columns = map(tile_size.typical, (self.totals.steps[-1].extent, self.per_group))
        rows = self.cpu.l2_bytes // 2 // (4 * max(depth, min(columns, 4 * depth)))
        chosen = self.cpu.choices.block_rows
        most = int(chosen or min(max(_LEAST_BLOCK_ROWS, rows), _MOST_WAITING_ROWS)) // self.height
        if not dims.is_static(tiles):
            return most if chosen else min(most, 128 // self.height + 1)
        others = tile_size.typical(dims.product([*self.batch, self.groups, self.panels]))
        # Threads take equal numbers of tasks, so an odd handful leaves one of them idle.
        blocks = dims.ceil_div(tiles, most)
        while (
            blocks * others < _LEAST_TASKS and (blocks * others % 4) and tiles >= 3 * (blocks + 1)
        ):
            blocks += 1
        return max(1, int(dims.ceil_div(tiles, blocks)))

    def _row(self, tile: Expr, offset: Expr) -> list[Expr]:
        *line, position = loops.unflatten(tile, self.tile_grid)
        position = position * self.height
        if not dims.is_static(self.line):
            position = tirx.min(position + offset, self.line - 1)
        elif self.line % self.height:
            position = tirx.min(position, self.line - self.height) + offset
        else:
            position = position + offset
        return [*line, *loops.unflatten(position, self.line_axes)]

    def _block(self, outer: list[Expr], first: Expr, count: Expr, columns: dims.Dim) -> loops.Stmt:
        """`outer` is the batch, the group and the panel."""
        lanes, dtype = self.lanes, self.totals.dtype
        width = dims.ceil_div(columns, lanes) * lanes if dims.is_static(columns) else self.width
        tile, pieces = (
            RegisterTile(self.height, width, lanes, dtype, self.cpu.choices.unroll),
            dims.product(self.pieces),
        )

        def run(waiting: Buffer, piece: Expr, number: Expr) -> loops.Stmt:
            offset = number * (self.height * width) if self.is_cut else 0

            def start(registers: Buffer) -> loops.Stmt:
                return tile.fill(registers, lambda row, column: self.totals.start)

            def end(registers: Buffer) -> loops.Stmt:
                # Each piece is summed apart, which rounds far less than one running total.
                held, earlier = tile.read(registers), tile.read(waiting, offset)
                first = tile.fill(waiting, held, offset)
                later = tile.fill(
                    waiting, lambda *at: self.totals.combine(earlier(*at), held(*at)), offset
                )
                return loops.when(piece > 0, later, first) if self.is_cut else first

            *before, part = loops.unflatten(piece, self.pieces)
            extent, *after = (axis.extent for axis in self.totals.steps[self.cut :])
            begin = part * self.piece
            length = (
                self.piece
                if not self.is_cut or extent % self.piece == 0
                else tirx.min(self.piece, extent - begin)
            )
            rows = [self._row(first + number, row) for row in range(self.height)]

            def step(registers: Buffer, index: list[Expr]) -> loops.Stmt:
                steps = [*before, begin + index[0], *index[1:]]
                origin = [*before, begin] + [0] * len(after)
                ahead = self._prefetch(outer, origin, index, [self.piece, *after], number)
                return loops.sequence([*ahead, self._step(tile, registers, outer, rows, steps)])

            finish = self._store(tile, waiting, offset, outer, first + number, columns)
            return loops.sequence(
                [
                    tile.accumulate(start, [length, *after], step, end),
                    loops.when(piece >= pieces - 1, finish) if self.is_cut else finish,
                ]
            )

        return loops.with_scratch(
            self.height * width * (self.per_block if self.is_cut else 1),
            dtype,
            lambda waiting: loops.nest([pieces, count], lambda index: run(waiting, *index)),
        )

    def _step(
        self,
        tile: RegisterTile,
        registers: Buffer,
        outer: list[Expr],
        rows: list[list[Expr]],
        steps: list[Expr],
    ) -> loops.Stmt:
        def term(row: int, column: Expr) -> Expr:
            return self.totals.value_at([*outer, *rows[row], column], steps)

        instruction = None if self.cpu.portable else self.cpu.word_product
        if not instruction or WORD_PARTS not in self.totals.notes:
            held = tile.read(registers)
            return tile.fill(registers, lambda *slot: self.totals.combine(held(*slot), term(*slot)))
        operands = [replace(self.totals, value=load) for load in loads(self.totals.value)[:2]]
        return loops.sequence(
            add_word_product(
                instruction,
                registers,
                row * tile.width + first,
                *(operand.value_at([*outer, *rows[row], first], steps) for operand in operands),
            )
            for row, first in tile.slots
        )

    def _prefetch(
        self,
        outer: list[Expr],
        origin: list[Expr],
        index: list[Expr],
        extents: list[int],
        number: Expr,
    ) -> list[loops.Stmt]:
        streams = self.is_cut or not dims.is_value(self.panels, 1)
        pays = streams and bool(self.cpu.vector_bits) and self.per_block > 1
        if self.weights is None or not decided(self.cpu.choices.prefetch, pays):
            return []
        zeros = [0] * (len(self.totals.axes) - len(outer))
        first = replace(self.totals, value=self.weights).value_at([*outer, *zeros], origin)
        step = sum(i * dims.product(extents[axis + 1 :]) for axis, i in enumerate(index))
        return [
            prefetch_next(first, dims.product(extents), self.width, step, number, self.per_block)
        ]

    def _store(
        self,
        tile: RegisterTile,
        source: Buffer,
        offset: Expr,
        outer: list[Expr],
        number: Expr,
        columns: dims.Dim,
    ) -> loops.Stmt:
        *batch, group, panel = outer
        start = group * self.per_group + panel * self.width

        def store(row: Expr, place: list[Expr], lane: Expr) -> loops.Stmt:
            total = tile.read(source, offset)(row, lane)
            return store_result(self.result, self.totals, total, [*batch, *place, start + lane])

        lanes = vector_lanes(self.result, self.lanes)
        return loops.loop(
            self.height,
            lambda row: loops.in_vectors(
                columns, lanes, lambda lane, _: store(row, self._row(number, row), lane)
            ),
        )


def store_result(result: Stage, totals: Stage, total: Expr, index: list[Expr]) -> loops.Stmt:
    """Stores one element of `result`, whose element of `totals` is `total`."""
    value = replace_loads(result.value, totals.buffer, lambda _: total)
    return loops.store(result.buffer, index, replace(result, value=value).value_at(index))
