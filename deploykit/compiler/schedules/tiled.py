"""The schedule for convolution, matmul and pooling: a tile of results held in registers.

No tile has a row predicate. The last one moves back to overlap its neighbour or, where the number
of rows is symbolic, repeats the last row. Either way it only stores the same values again.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tvm import tirx

from deploykit.compiler import dims
from deploykit.compiler.schedules import loops, tile_size
from deploykit.compiler.schedules.generic import vector_lanes
from deploykit.compiler.schedules.stages import Buffer, Expr, Stage, replace_loads
from deploykit.compiler.target import Cpu

ROW_AXES = "deploykit.row_axes"

# The inputs of a block of rows should stay in the second-level cache while every panel uses them.
_BLOCK_BYTES = 128 * 1024
_LEAST_BLOCK_ROWS = 48
_LEAST_TASKS = 16
# Tiles that cross the end of a line need more address arithmetic.
_CROSSING_COST = 1.03


def tiled(totals: Stage, result: Stage, cpu: Cpu) -> loops.Stmt:
    """`totals` is a panel reduction, and `result` the elementwise stage that stores it."""
    return _Tiler(totals, result, cpu).build()


class _Tiler:
    def __init__(self, totals: Stage, result: Stage, cpu: Cpu) -> None:
        self.totals, self.result = totals, result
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

        splits = (len(rows) - 1, 0) if dims.is_static(rows[-1]) else (0,)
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
        tiles = dims.product(self.tile_grid)
        per_block = self._tiles_per_block(tiles)

        def task(index: list[Expr]) -> loops.Stmt:
            *batch, group, block, panel = index
            first = block * per_block
            count = tirx.min(dims.as_expr(per_block), tiles - first)

            def run(panel: Expr, columns: dims.Dim) -> loops.Stmt:
                return loops.loop(
                    count, lambda i: self._tile(batch, group, panel, first + i, columns)
                )

            whole, rest = (
                dims.plain(self.per_group // self.width),
                dims.plain(self.per_group % self.width),
            )
            if dims.is_value(rest, 0):
                return run(panel, self.width)
            if dims.is_value(whole, 0):
                return run(dims.as_expr(0), rest)
            return tirx.IfThenElse(
                panel < whole, run(panel, self.width), run(dims.as_expr(whole), rest)
            )

        grid = [*self.batch, self.groups, dims.ceil_div(tiles, per_block), self.panels]
        return loops.tasks(grid, self.totals.work, task)

    def _tiles_per_block(self, tiles: dims.Dim) -> int:
        row_bytes = 4 * max(
            tile_size.typical(self.totals.steps[-1].extent), tile_size.typical(self.per_group)
        )
        most = max(_LEAST_BLOCK_ROWS, _BLOCK_BYTES // row_bytes) // self.height
        if not dims.is_static(tiles):
            return min(most, 2 * _LEAST_BLOCK_ROWS // self.height)
        others = tile_size.typical(dims.product([*self.batch, self.groups, self.panels]))
        blocks = max(dims.ceil_div(tiles, most), dims.ceil_div(_LEAST_TASKS, others), 1)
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

    def _tile(
        self, batch: list[Expr], group: Expr, panel: Expr, tile: Expr, columns: dims.Dim
    ) -> loops.Stmt:
        totals, lanes = self.totals, self.lanes
        width = dims.ceil_div(columns, lanes) * lanes if dims.is_static(columns) else self.width
        slots = [(row, first) for row in range(self.height) for first in range(0, width, lanes)]
        rows = [self._row(tile, row) for row in range(self.height)]

        def fill(target: Buffer, value: Callable[[int, Expr], Expr]) -> loops.Stmt:
            def slot(row: int, first: int) -> loops.Stmt:
                return loops.vector(
                    lanes,
                    lambda j: loops.store(target, [row * width + first + j], value(row, first + j)),
                )

            return loops.sequence(slot(*place) for place in slots)

        def compute(registers: Buffer, spilled: Buffer) -> loops.Stmt:
            def held(row: int, lane: Expr) -> Expr:
                return loops.load(registers, row * width + lane)

            def step(steps: list[Expr]) -> loops.Stmt:
                def updated(row: int, lane: Expr) -> Expr:
                    term = totals.value_at([*batch, group, panel, *rows[row], lane], steps)
                    return totals.combine(held(row, lane), term)

                return fill(registers, updated)

            def store_row(row: Expr) -> loops.Stmt:
                def store(lane: Expr, _: Expr) -> loops.Stmt:
                    column = group * self.per_group + panel * self.width + lane
                    index = [*batch, *self._row(tile, row), column]
                    total = loops.load(spilled, row * width + lane)
                    value = replace_loads(self.result.value, totals.buffer, lambda _: total)
                    return loops.store(
                        self.result.buffer, index, replace(self.result, value=value).value_at(index)
                    )

                return loops.in_vectors(columns, vector_lanes(self.result, lanes), store)

            # Storing loops over a copy of the tile: a variable index would keep the tile in memory.
            return loops.sequence(
                [
                    fill(registers, lambda row, lane: totals.start),
                    loops.nest([axis.extent for axis in totals.steps], step),
                    fill(spilled, held),
                    loops.loop(self.height, store_row),
                ]
            )

        size = self.height * width
        return loops.with_scratch(
            size,
            totals.dtype,
            lambda registers: loops.with_scratch(
                size, totals.dtype, lambda spilled: compute(registers, spilled)
            ),
        )
