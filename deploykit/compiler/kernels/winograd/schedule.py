"""The loops: transform a block of tiles, multiply it at each point, and transform back."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from deploykit.compiler.kernels.epilogue import Epilogue
from deploykit.compiler.kernels.gemm.parameters import TileParameters
from deploykit.compiler.kernels.gemm.pipelined import PipelinedLoop
from deploykit.compiler.kernels.gemm.register_tile import RegisterTile, prefetch_next
from deploykit.compiler.kernels.gemm.tile_size import tile_sizes
from deploykit.compiler.kernels.geometry import unguarded
from deploykit.compiler.kernels.winograd.transforms import Method, Transform
from deploykit.compiler.target import Cpu
from deploykit.compiler.tir import dims, loops
from deploykit.compiler.tir.stages import Buffer, Expr, Stage
from deploykit.compiler.tuning.choices import decided
from deploykit.frontend import half_sums

# Keeps the planes of the points, and rows as long as this, out of one another's cache sets.
_GAP_BYTES, _CONFLICTING_ROW_BYTES = 64, 1024
_PLANE_AHEAD_BYTES = 128
_LEAST_BLOCK_TILES, _MOST_BLOCK_TILES = 24, 64
_THREADS = 4
_LEAST_SLICE = 128
_INPUTS_SHARE = 0.3
# The transforms make each term of these sums count nearly three times in their rounding.
_LONGEST_HALF_SUM = 2 * half_sums.LONGEST_SUM // 3

_Index = list[Expr]
_Nest = Callable[[list[dims.Dim], Callable[[_Index], loops.Stmt]], loops.Stmt]


@dataclass(frozen=True)
class Operands:
    patches: Stage
    """[batch, tile row, tile column, side, side, channel]"""
    weights: Buffer
    by_points: bool


def goes_by_points(cpu: Cpu, method: Method, dtype: str, tiles: dims.Dim, depth: int) -> bool:
    """Each panel reads a block's inputs at all points. If those overflow the cache, each point
    goes through all panels instead, and the products wait in memory.
    """
    few = dims.is_static(tiles) and tiles <= _MOST_BLOCK_TILES
    size = np.dtype(dtype).itemsize * method.points * depth * (tiles if few else _LEAST_BLOCK_TILES)
    return bool(size > 0.9 * cpu.l2_bytes)


def count_slices(cpu: Cpu, dtype: str, tiles: dims.Dim, depth: int) -> int:
    """Of the depth, so that one point's inputs stay in the first-level cache for every panel."""
    rows = min(tiles, _MOST_BLOCK_TILES) if dims.is_static(tiles) else _LEAST_BLOCK_TILES
    size = np.dtype(dtype).itemsize * rows * depth
    counts = [n for n in range(1, depth // _LEAST_SLICE + 1) if depth % n == 0]
    return next((n for n in counts if size <= n * _INPUTS_SHARE * cpu.l1_bytes), 1)


class WinogradLoops:
    def __init__(
        self,
        method: Method,
        operands: Operands,
        parameters: TileParameters,
        cpu: Cpu,
        in_assembly: bool,
    ) -> None:
        self.method, self.patches, self.weights = method, operands.patches, operands.weights
        self.by_points, self.dtype = operands.by_points, operands.patches.dtype
        self.itemsize, self.lanes = np.dtype(self.dtype).itemsize, cpu.lanes(self.dtype)
        *self.grid, _, _, self.depth = (axis.extent for axis in self.patches.axes)
        shape = [dims.plain(size) for size in self.weights.shape]
        self.panels, self.nr = shape[1 if self.by_points else 0], shape[-1]
        self.kc, self.tiles = shape[2], dims.product(self.grid)
        self.slices = self.depth // self.kc
        sizes, vectors = tile_sizes(cpu, parameters, self.dtype), self.nr // self.lanes
        mr = sizes.choose_mr(vectors, self.tiles)
        self.tile = RegisterTile(
            mr, self.nr, self.lanes, self.dtype, parameters.unroll, cpu.word_bits
        )
        is_pipelined = in_assembly and sizes.is_pipelined(mr, vectors)
        self.instructions = sizes.instructions if is_pipelined else None
        self.prefetches = decided(parameters.prefetch, bool(cpu.vector_bits))
        self.prefetches_tiles = self.prefetches and sizes.instructions is not None
        self._choose_blocks(parameters.mc, cpu)
        resident = self.block * self.kc * self.itemsize <= cpu.l1_bytes // 2
        self.row_length = self._at(0, 1, self.depth)
        self.inputs_ahead = mr * self.row_length
        if self.by_points and resident:
            is_followed = self.instructions and self.instructions.follows_rows
            self.inputs_ahead = 0 if is_followed else _PLANE_AHEAD_BYTES // self.itemsize

    def _choose_blocks(self, mc: int, cpu: Cpu) -> None:
        mr, is_fixed = self.tile.mr, dims.is_static(self.tiles)
        self.all_at_once = is_fixed and self.tiles <= (mc or _MOST_BLOCK_TILES)
        if self.all_at_once and not mc and not self.by_points and self.panels < _THREADS:
            self.all_at_once = self.tiles < _THREADS * mr
        fitting = cpu.l2_bytes // 3 // (self.itemsize * self.method.points * self.depth)
        most = min(max(fitting, _LEAST_BLOCK_TILES), _MOST_BLOCK_TILES)
        if self.all_at_once:
            self.groups = dims.ceil_div(self.tiles, mr)
        elif is_fixed and not mc:
            blocks = _THREADS * max(1, round(self.tiles / most / _THREADS))
            self.groups = dims.ceil_div(self.tiles, blocks * mr)
        else:
            self.groups = max(1, (mc or most) // mr)
        self.block = self.groups * mr

    def build(self, epilogue: Epilogue) -> loops.Stmt:
        """Threads share the blocks or, if there is only one, each step of it."""
        self.epilogue = epilogue
        work = dims.product([*epilogue.shape, self.method.points, self.depth])
        if self.all_at_once:
            return self._block(dims.as_expr(0), lambda grid, body: loops.tasks(grid, work, body))
        blocks = dims.ceil_div(self.tiles, self.block)
        return loops.tasks([blocks], work, lambda i: self._block(i[0] * self.block, loops.nest))

    def _block(self, first: Expr, nest: _Nest) -> loops.Stmt:
        points, mr = self.method.points, self.tile.mr
        count = dims.smaller(self.block, dims.plain(self.tiles - first))
        groups = dims.ceil_div(count, mr)
        per_panel = self._at(points, 0, self.nr)

        def finish(products: Buffer, offset: Expr, panel: Expr) -> loops.Stmt:
            return loops.loop(count, lambda i: self._finish(products, offset, first, i, panel))

        def one_panel(inputs: Buffer, panel: Expr) -> loops.Stmt:
            def run(products: Buffer) -> loops.Stmt:
                multiply = loops.nest(
                    [points, groups],
                    lambda i: self._multiply(inputs, products, 0, [i[0], 0, panel, i[1]]),
                )
                return loops.sequence([multiply, finish(products, 0, panel)])

            return loops.with_scratch(per_panel, self.dtype, run)

        def by_points(inputs: Buffer, products: Buffer) -> loops.Stmt:
            def multiply(index: _Index) -> loops.Stmt:
                return self._multiply(inputs, products, index[2] * per_panel, index)

            grid = [self.slices, self.panels, groups]
            return loops.sequence(
                [
                    nest([points], lambda i: loops.nest(grid, lambda j: multiply([*i, *j]))),
                    nest([self.panels], lambda i: finish(products, i[0] * per_panel, i[0])),
                ]
            )

        def run(inputs: Buffer) -> loops.Stmt:
            transform = nest([groups * mr], lambda i: self._transform(inputs, first, i[0]))
            if self.by_points:
                size = self.panels * per_panel
                rest = loops.with_scratch(size, self.dtype, lambda each: by_points(inputs, each))
            else:
                rest = nest([self.panels], lambda i: one_panel(inputs, i[0]))
            return loops.sequence([transform, rest])

        return loops.with_scratch(self._at(points, 0, self.depth), self.dtype, run)

    def _at(self, point: Expr, number: Expr, row_length: int) -> Expr:
        gap = _GAP_BYTES // self.itemsize
        if row_length * self.itemsize % _CONFLICTING_ROW_BYTES == 0:
            row_length += gap
        return point * (self.block * row_length + gap) + number * row_length

    def _both_ways(
        self,
        transform: Transform,
        read: Callable[[int, int], Expr],
        write: Callable[[int, int, Expr], loops.Stmt],
        between: Callable[[int, int], Expr],
    ) -> list[loops.Stmt]:
        """Down the columns into the elements that `between` gives, and then along the rows."""
        side, statements = range(self.method.side), []
        for j in side:
            column = transform([read(i, j) for i in side])
            places = (between(i, j) for i in range(len(column)))
            statements += [loops.assign(*pair) for pair in zip(places, column, strict=True)]
        for i in range(len(column)):
            row = transform([between(i, j) for j in side])
            statements += [write(i, j, value) for j, value in enumerate(row)]
        return statements

    def _plane_prefetches(self, elements: list[Expr]) -> list[loops.Stmt]:
        """There are too many planes for a core to follow by itself."""
        if not (self.prefetches_tiles and self.by_points):
            return []
        return [loops.prefetch(x, _PLANE_AHEAD_BYTES // self.itemsize, level=1) for x in elements]

    def _transform(self, inputs: Buffer, first: Expr, number: Expr) -> loops.Stmt:
        side, points = self.method.side, self.method.points
        grid = list(itertools.product(range(side), repeat=2))

        def run(place: _Index, is_inside: bool, patch: Buffer, channel: Expr, lane: Expr) -> Expr:
            def held(i: int, j: int, copy: int = 0) -> Expr:
                return loops.load(patch, (copy * points + side * i + j) * self.lanes + lane)

            def plane(i: int, j: int) -> Expr:
                return loops.load(inputs, self._at(side * i + j, number, self.depth) + channel)

            def read(i: int, j: int) -> loops.Stmt:
                test, value = unguarded(self.patches.value_at([*place, i, j, channel]))
                copy = loops.assign(held(i, j), value)
                # The first two columns were the last tile's too.
                if self.prefetches_tiles and j >= 2:
                    ahead = loops.prefetch(value, self.method.outputs * self.depth, level=1)
                    copy = loops.sequence([ahead, copy])
                zero = loops.assign(held(i, j), tirx.const(0, self.dtype))
                return copy if is_inside or test is None else loops.when(test, copy, zero)

            steps = self._both_ways(
                self.method.of_input,
                held,
                lambda i, j, value: loops.assign(plane(i, j), value),
                lambda i, j: held(i, j, copy=1),
            )
            ahead = self._plane_prefetches([plane(i, j) for i, j in grid])
            return loops.sequence([*(read(i, j) for j, i in grid), *steps, *ahead])

        def channels(place: _Index, is_inside: bool) -> loops.Stmt:
            return loops.with_scratch(
                2 * points * self.lanes,
                self.dtype,
                lambda patch: loops.in_vectors(
                    self.depth, self.lanes, lambda *at: run(place, is_inside, patch, *at)
                ),
            )

        def line(place: _Index) -> loops.Stmt:
            corners = (self.patches.value_at([*place, i, i, 0]) for i in (0, side - 1))
            tests = [test for test, _ in map(unguarded, corners) if test is not None]
            if not tests:
                return channels(place, True)
            return loops.when(tirx.all(*tests), channels(place, True), channels(place, False))

        # Past the last tile it repeats that one, so that no product meets an unwritten number.
        return loops.let(loops.unflatten(tirx.min(first + number, self.tiles - 1), self.grid), line)

    def _multiply(
        self, inputs: Buffer, products: Buffer, offset: Expr, index: _Index
    ) -> loops.Stmt:
        tile, (point, part, panel, group) = self.tile, index
        place = (point * self.slices + part, panel) if self.by_points else (panel, point)
        target = offset + self._at(point, group * tile.mr, self.nr)

        def one_sum(first: Expr, length: int) -> loops.Stmt:
            start = self._at(point, group * tile.mr, self.depth) + part * self.kc + first
            operands = loops.load(inputs, start), loops.load(self.weights, *place, first, 0)

            def end(registers: Buffer) -> loops.Stmt:
                held, earlier = tile.read(registers), tile.read(products, target)
                copied = tile.fill(products, held, target)
                if length == self.depth:
                    return copied
                added = tile.fill(products, lambda *at: earlier(*at) + held(*at), target)
                return loops.when(dims.as_expr(part + first) > 0, added, copied)

            return tile.held(lambda each: self._sum_into(each, *operands, length, group), end)

        sums = dims.ceil_div(self.kc, _LONGEST_HALF_SUM) if self.dtype == "float16" else 1
        length = dims.ceil_div(self.kc, sums)
        whole, rest = divmod(self.kc, length)
        statements = [loops.loop(whole, lambda i: one_sum(i * length, length))]
        if rest:
            statements.append(one_sum(whole * length, rest))
        return loops.sequence(statements)

    def _sum_into(
        self, registers: Buffer, inputs: Expr, weights: Expr, length: int, group: Expr
    ) -> loops.Stmt:
        """`inputs` and `weights` are the loads of the first row's first step."""
        tile, (*place, first, _) = self.tile, weights.indices

        def value(row: int, step: Expr) -> Expr:
            return loops.load(inputs.source, inputs.indices[0] + row * self.row_length + step)

        def step(k: Expr) -> loops.Stmt:
            def updated(row: int, column: Expr) -> Expr:
                weight = loops.load(self.weights, *place, first + k, column)
                return tile.read(registers)(row, column) + value(row, k) * weight

            ahead = prefetch_next(weights, length, self.nr, k, group, self.groups)
            update = tile.fill(registers, updated)
            return loops.sequence([ahead, update] if self.prefetches else [update])

        if not self.instructions:
            zero = tirx.const(0, self.dtype)
            return tile.accumulate(registers, zero, [length], lambda index: step(*index))
        loop = PipelinedLoop(
            self.instructions,
            tile.mr,
            self.nr // self.lanes,
            self.nr,
            length,
            prefetches_weights=self.prefetches,
            rows_ahead=self.prefetches * self.inputs_ahead,
            tiles=self.groups,
        )
        return loop.sum_into(registers, [value(row, 0) for row in range(tile.mr)], weights, group)

    def _finish(
        self, products: Buffer, offset: Expr, first: Expr, number: Expr, panel: Expr
    ) -> loops.Stmt:
        _, rows, columns, filters = self.epilogue.shape
        side, size = self.method.side, self.method.outputs

        def transform(outputs: Buffer, between: Buffer, column: Expr, lane: Expr) -> loops.Stmt:
            def plane(i: int, j: int) -> Expr:
                place = offset + self._at(side * i + j, number, self.nr)
                return loops.load(products, place + column)

            steps = self._both_ways(
                self.method.of_products,
                plane,
                lambda i, j, x: loops.store(outputs, [(size * i + j) * self.nr + column], x),
                lambda i, j: loops.load(between, (side * i + j) * self.lanes + lane),
            )
            planes = [plane(*point) for point in itertools.product(range(side), repeat=2)]
            return loops.sequence([*steps, *self._plane_prefetches(planes)])

        def store(outputs: Buffer, place: _Index, down: Expr, across: Expr) -> loops.Stmt:
            index = [place[0], size * place[1] + down, size * place[2] + across]

            def element(lane: Expr, _: Expr) -> loops.Stmt:
                accumulator = loops.load(outputs, (size * down + across) * self.nr + lane)
                return self.epilogue.store(accumulator, [*index, panel * self.nr + lane])

            length = self.nr
            if filters % self.nr:
                length = tirx.min(self.nr, filters - panel * self.nr)
            line = loops.in_vectors(length, self.epilogue.lanes(self.lanes), element)
            if self.prefetches_tiles:
                ahead = self.epilogue.prefetches([*index, panel * self.nr], 2, size)
                line = loops.sequence([*ahead, line])
            tests = [
                position < extent
                for position, extent in zip(index[1:], (rows, columns), strict=True)
                if not dims.is_value(dims.plain(extent % size), 0)
            ]
            return loops.when(tirx.all(*tests), line) if tests else line

        def run(outputs: Buffer, place: _Index) -> loops.Stmt:
            transforms = loops.with_scratch(
                size * side * self.lanes,
                self.dtype,
                lambda between: loops.in_vectors(
                    self.nr, self.lanes, lambda *at: transform(outputs, between, *at)
                ),
            )
            stores = loops.nest([size, size], lambda corner: store(outputs, place, *corner))
            return loops.sequence([transforms, stores])

        return loops.let(
            loops.unflatten(first + number, self.grid),
            lambda place: loops.with_scratch(
                size * size * self.nr, self.dtype, lambda outputs: run(outputs, place)
            ),
        )
