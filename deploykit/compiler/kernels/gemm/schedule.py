"""The loops of a GEMM: blocks of `mc` rows, slices of `kc` steps, and a tile of `mr` by `nr`.

No tile has a row predicate. The last one moves back to overlap its neighbour or, where the number
of rows is symbolic, repeats the last row. Either way it only stores the same values again.

A free number of rows that proves to be 1 gets loops of its own. Its weights are packed for many
rows, in narrow panels, so its tile takes several of those side by side. On a CPU without vectors,
those loops take any rows that are too few for a tile.
"""

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np
import tvm
from tvm import tirx

from deploykit.compiler.kernels.epilogue import Epilogue
from deploykit.compiler.kernels.gemm import tile_size
from deploykit.compiler.kernels.gemm.parameters import GemmParameters
from deploykit.compiler.kernels.gemm.pipelined import MOST_OUTER_LOOPS, PipelinedLoop
from deploykit.compiler.kernels.gemm.register_tile import RegisterTile, prefetch_next
from deploykit.compiler.kernels.strides import runs_on, strides_of
from deploykit.compiler.target import Cpu
from deploykit.compiler.tir import dims, loops
from deploykit.compiler.tir.stages import Buffer, Expr, Stage, loads, uses
from deploykit.compiler.tuning.choices import NO, YES, decided
from deploykit.frontend import half_sums

_LEAST_MC = 48
# With a long reduction, the accumulators of a block wait in a buffer between its slices.
_LARGEST_MC = 256
_SYMBOLIC_MC = 128
_LEAST_TASKS = 16
_LINE_ELEMENTS = 16
_SHORT_REDUCTION = 64
_LONGEST_RUNNING_SUM = 256
# In slices.
_LONGEST_UNCUT = 1.5
# Tiles that cross the end of a line need more address arithmetic.
_CROSSING_COST = 1.03


@dataclass(frozen=True)
class _Slices:
    """How the reduction is cut, so that a slice of a panel stays in cache while a block uses it."""

    axis: int
    """The step axis that is cut. Each index of the axes before it is a slice of its own."""
    length: dims.Dim
    """Of a slice, along that axis."""
    grid: list[dims.Dim]

    @property
    def count(self) -> dims.Dim:
        return dims.product(self.grid)

    @property
    def are_several(self) -> bool:
        return not dims.is_value(self.count, 1)


class GemmLoops:
    def __init__(
        self,
        anchor: Stage,
        row_rank: int,
        parameters: GemmParameters,
        cpu: Cpu,
        in_assembly: bool,
        joins_panels: bool = False,
    ) -> None:
        self.anchor = anchor
        self.parameters, self.cpu, self.in_assembly = parameters, cpu, in_assembly
        *outer, self.nr = (axis.extent for axis in anchor.axes)
        *self.batch, self.groups, self.panels = outer[:-row_rank]
        self.lanes = cpu.lanes(anchor.dtype)
        self.itemsize = np.dtype(anchor.dtype).itemsize
        self.unroll = parameters.unroll or cpu.unrolling
        self.row_axes = slice(-row_rank - 1, -1)
        self.packed_rhs = self._packed_operand()
        self.slices = self._choose_slices()
        self.runs = self._runs()
        self.sizes = tile_size.tile_sizes(cpu, parameters, anchor.dtype)
        if self.runs is None:
            self.sizes = replace(self.sizes, instructions=None)
        self.panels_per_tile = self._choose_panels_per_tile() if joins_panels else 1
        self.tile_columns = self.panels_per_tile * self.nr

    def _choose_panels_per_tile(self) -> int:
        if not dims.is_static(self.panels):
            return 1
        depth = tile_size.typical(dims.product(axis.extent for axis in self.anchor.steps))
        is_from_memory = self.itemsize * depth * self.panels * self.nr > self.cpu.l2_bytes
        instructions = self.sizes.instructions
        if is_from_memory and instructions and not instructions.follows_rows:
            # Such a core waits at the start of each stream of weights.
            return 1
        return self.sizes.panels_for_one_row(self.nr // self.lanes, self.panels)

    def _choose_rows(self) -> None:
        """Tiles run along the last row axis, or along all as one where that wastes less."""
        vectors, axes = self.tile_columns // self.lanes, self.anchor.axes[self.row_axes]
        rows = [axis.extent for axis in axes]
        long = [i for i, extent in enumerate(rows) if not dims.is_value(extent, 1)]
        self.along = long[-1] if long else len(rows) - 1
        # Then the rows are one line in memory too, as in a 1x1 convolution.
        self.is_flat = runs_on(self.anchor.value, axes) and runs_on(
            self.epilogue.formula, self.epilogue.stage.axes[self.row_axes]
        )

        def cost(option: tuple[int, int]) -> float:
            split, mr = option
            line, lines = dims.product(rows[split:]), dims.product(rows[:split])
            if not dims.is_static(lines):
                lines = tile_size.typical(dims.product(rows)) / tile_size.typical(line)
            crossing = 1 if split or self.is_flat else _CROSSING_COST
            return float(lines * self.sizes.rows_cost(line, mr, vectors) * crossing)

        splits = [len(rows) - 1, 0] if dims.is_static(rows[-1]) and not self.is_flat else [0]
        if self.parameters.crosses_lines:
            splits = splits[-1:] if self.parameters.crosses_lines == YES else splits[:1]
        options = [
            (split, mr)
            for split in splits
            for mr in self.sizes.mr_candidates(vectors, dims.product(rows[split:]))
        ]
        split, self.mr = min(options, key=cost)
        self.line_axes = rows[split:]
        self.line = dims.product(self.line_axes)
        self.tile_grid = [*rows[:split], dims.ceil_div(self.line, self.mr)]
        self.is_pipelined = self.sizes.is_pipelined(self.mr, vectors)

    def build(self, epilogue: Epilogue, fills_a_tile: bool = False) -> loops.Stmt:
        """`fills_a_tile` promises that a symbolic `line` is at least `mr`."""
        self.epilogue, self.fills_a_tile = epilogue, fills_a_tile
        self.per_group = dims.plain(epilogue.shape[-1] // self.groups)
        self._choose_rows()
        tiles = dims.product(self.tile_grid)
        self.tiles_per_block = self._choose_tiles_per_block(tiles)
        blocks = dims.ceil_div(tiles, self.tiles_per_block)
        each = self.tiles_per_block
        if not dims.is_static(tiles) and each > 1:
            # Even blocks, as a fixed number of rows gets.
            each = dims.ceil_div(tiles, dims.larger(blocks, 1))
        panels_outside, width = self.parameters.panels_outside, self.tile_columns

        def task(index: list[Expr]) -> loops.Stmt:
            *batch, group, outer, inner = index
            block, strip = (inner, outer) if panels_outside else (outer, inner)
            first = block * each
            count = tirx.min(dims.as_expr(each), tiles - first)

            def run(strip: Expr, columns: dims.Dim) -> loops.Stmt:
                panel = strip * self.panels_per_tile
                return self._block([*batch, group, panel], first, count, columns)

            whole, rest = dims.plain(self.per_group // width), dims.plain(self.per_group % width)
            if dims.is_value(rest, 0):
                return run(strip, width)
            if dims.is_value(whole, 0):
                return run(dims.as_expr(0), rest)
            return loops.when(strip < whole, run(strip, width), run(dims.as_expr(whole), rest))

        strips = dims.ceil_div(self.panels, self.panels_per_tile)
        nest = [strips, blocks] if panels_outside else [blocks, strips]
        return loops.tasks([*self.batch, self.groups, *nest], self.anchor.work, task)

    def _packed_operand(self) -> Expr | None:
        """The load from the panel, whose last index is the lane. Pooling has none."""
        lane = self.anchor.axes[-1].var
        found = (x for x in loads(self.anchor.value) if x.indices and x.indices[-1].same_as(lane))
        return next(found, None)

    def _has_fixed_panel(self) -> bool:
        extents = (axis.extent for axis in self.anchor.steps)
        return self.packed_rhs is not None and dims.is_static(*extents)

    def _choose_slices(self) -> _Slices:
        extents = [axis.extent for axis in self.anchor.steps]
        kc = (1024 * self.parameters.kc_kb or self.cpu.l1_bytes) // (4 * self.nr)
        if self.anchor.dtype == "float16":
            kc = min(kc, int(half_sums.LONGEST_SUM / _LONGEST_UNCUT))
        elif "float" in self.anchor.dtype:
            kc = min(kc, _LONGEST_RUNNING_SUM)
        if not self._has_fixed_panel() or dims.product(extents) <= _LONGEST_UNCUT * kc:
            return _Slices(0, extents[0], [1])
        axis = next(i for i in range(len(extents)) if dims.product(extents[i + 1 :]) <= kc)
        fitting = max(1, int(kc // dims.product(extents[axis + 1 :])))
        # As even as they can be.
        length = dims.ceil_div(extents[axis], dims.ceil_div(extents[axis], fitting))
        return _Slices(axis, length, [*extents[:axis], dims.ceil_div(extents[axis], length)])

    def _runs(self) -> list[tuple[int, int]] | None:
        """A slice's loops as extents and strides in the input, if assembly can do them.

        Those along which the input runs on are merged.
        """
        product, steps = self.anchor.value, self.anchor.steps[self.slices.axis :]
        if not (self._has_fixed_panel() and isinstance(product, tirx.Mul)):
            return None
        if not all(isinstance(x, tvm.ir.TensorLoad) for x in (product.a, product.b)):
            return None
        if uses(product.a, self.anchor.axes[-1].var) or not product.b.same_as(self.packed_rhs):
            return None
        strides, weights = strides_of(product.a, steps), strides_of(product.b, steps)
        if strides is None or weights is None or not all(axis.extent for axis in steps):
            return None
        runs = [(1, 1)]
        for number in reversed(range(len(steps))):
            extent, (inner, stride) = steps[number].extent, runs[-1]
            if extent == 1:
                continue
            if weights[number] != self.nr * math.prod(length for length, _ in runs):
                return None
            if strides[number] == inner * stride:
                runs[-1] = extent * inner, stride
            else:
                runs.append((extent, strides[number]))
        return runs if len(runs) <= 1 + MOST_OUTER_LOOPS else None

    def _choose_mc(self) -> int:
        """The inputs of a block should stay in the second-level cache for every panel."""
        depth, columns = map(tile_size.typical, (self.anchor.steps[-1].extent, self.per_group))
        if self.is_pipelined:
            row = self.itemsize * dims.product(axis.extent for axis in self.anchor.steps)
            # With the weights in the first level, memory is best read and written at an even pace.
            if row * columns <= self.cpu.l1_bytes // 2:
                return self.mr
            fitting = self.cpu.l1_bytes // 2 // row
            if row * columns <= self.cpu.l2_bytes // 2 and fitting >= 2 * self.mr:
                return int(min(fitting, _LARGEST_MC))
        fitting = self.cpu.l2_bytes // 2 // (4 * max(depth, min(columns, 4 * depth)))
        return min(max(_LEAST_MC, fitting), _LARGEST_MC)

    def _choose_tiles_per_block(self, tiles: dims.Dim) -> int:
        most = max(1, (self.parameters.mc or self._choose_mc()) // self.mr)
        if not dims.is_static(tiles):
            return most if self.parameters.mc else min(most, _SYMBOLIC_MC // self.mr + 1)
        others = tile_size.typical(dims.product([*self.batch, self.groups, self.panels]))
        blocks = dims.ceil_div(tiles, most)
        # Threads take equal numbers of tasks, so an odd handful leaves one of them idle.
        while blocks * others < _LEAST_TASKS and blocks * others % 4 and tiles >= 3 * (blocks + 1):
            blocks += 1
        return max(1, int(dims.ceil_div(tiles, blocks)))

    def _row(self, tile: Expr, offset: Expr) -> list[Expr]:
        """The index of a tile's row."""
        *line, position = loops.unflatten(tile, self.tile_grid)
        position = position * self.mr
        if not dims.is_static(self.line) and not self.fills_a_tile:
            position = tirx.min(position + offset, self.line - 1)
        elif not dims.is_static(self.line) or self.line % self.mr:
            position = tirx.min(position, self.line - self.mr) + offset
        else:
            position = position + offset
        if self.is_flat:
            return [position if axis == self.along else 0 for axis in range(len(self.line_axes))]
        return [*line, *loops.unflatten(position, self.line_axes)]

    def _block(self, outer: list[Expr], first: Expr, count: Expr, columns: dims.Dim) -> loops.Stmt:
        """`count` tiles from the `first`. `outer` is the batch, the group and the panel."""
        lanes, dtype, slices = self.lanes, self.anchor.dtype, self.slices
        nr = self.nr
        if dims.is_static(columns):
            unit = lanes if columns <= self.nr else self.nr
            nr = dims.ceil_div(columns, unit) * unit
        tile = RegisterTile(self.mr, nr, lanes, dtype, self.unroll, self.cpu.word_bits)

        def run(partial_sums: Buffer, slice_number: Expr, tile_number: Expr) -> loops.Stmt:
            offset = tile_number * (self.mr * nr) if slices.are_several else 0

            def end(registers: Buffer) -> loops.Stmt:
                # Each slice is summed apart, which rounds far less than one running total.
                held, earlier = tile.read(registers), tile.read(partial_sums, offset)
                copied = tile.fill(partial_sums, held, offset)
                if not slices.are_several:
                    return copied
                added = tile.fill(
                    partial_sums, lambda *at: self.anchor.combine(earlier(*at), held(*at)), offset
                )
                return loops.when(slice_number > 0, added, copied)

            def sum_into(registers: Buffer) -> loops.Stmt:
                rows = [self._row(first + tile_number, row) for row in range(self.mr)]
                place = loops.unflatten(slice_number, slices.grid)
                if self.is_pipelined and self.in_assembly:
                    return self._in_assembly(tile, registers, outer, rows, place, tile_number)
                return self._in_loops(tile, registers, outer, rows, place, tile_number)

            stored = self._store(tile, partial_sums, offset, outer, first + tile_number, columns)
            if slices.are_several:
                stored = loops.when(slice_number >= slices.count - 1, stored)
            return loops.sequence([tile.held(sum_into, end), stored])

        waiting_tiles = self.tiles_per_block if slices.are_several else 1
        return loops.with_scratch(
            self.mr * nr * waiting_tiles,
            dtype,
            lambda sums: loops.nest([slices.count, count], lambda index: run(sums, *index)),
        )

    def _in_loops(
        self,
        tile: RegisterTile,
        registers: Buffer,
        outer: list[Expr],
        rows: list[list[Expr]],
        place: list[Expr],
        tile_number: Expr,
    ) -> loops.Stmt:
        """Sums the slice at that `place` of their grid."""
        slices, (*before, part) = self.slices, place
        extent, *after = (axis.extent for axis in self.anchor.steps[slices.axis :])
        begin, length = part * slices.length, slices.length
        if slices.are_several and extent % slices.length:
            length = tirx.min(slices.length, extent - begin)

        def step(index: list[Expr]) -> loops.Stmt:
            steps = [*before, begin + index[0], *index[1:]]
            origin = [*before, begin] + [0] * len(after)
            ahead = self._prefetch(outer, origin, index, [slices.length, *after], tile_number)
            return loops.sequence([*ahead, self._step(tile, registers, outer, rows, steps)])

        return tile.accumulate(registers, self.anchor.start, [length, *after], step)

    def _in_assembly(
        self,
        tile: RegisterTile,
        registers: Buffer,
        outer: list[Expr],
        rows: list[list[Expr]],
        place: list[Expr],
        tile_number: Expr,
    ) -> loops.Stmt:
        """The same. A last slice that is shorter has a loop of its own."""
        instructions = self.sizes.instructions
        assert instructions
        slices, product, (*before, part) = self.slices, self.anchor.value, place
        extent, *after = (axis.extent for axis in self.anchor.steps[slices.axis :])
        origin = [*before, part * slices.length] + [0] * len(after)

        def at(load: Expr, row: list[Expr], panel: list[Expr]) -> Expr:
            return replace(self.anchor, value=load).value_at([*panel, *row, 0], origin)

        prefetches = self.parameters.prefetch != NO
        depth = dims.product(axis.extent for axis in self.anchor.steps)
        weights_bytes = self.itemsize * depth * tile_size.typical(self.per_group)
        (stride,) = strides_of(product.a, [self.anchor.axes[self.row_axes][self.along]]) or [0]

        def of_length(length: int) -> loops.Stmt:
            *inner, (longest, distance) = self.runs or []
            (run, _), *around = [*inner, (longest * length // extent, distance)]
            loop = PipelinedLoop(
                instructions,
                tile.mr,
                tile.nr // tile.lanes,
                self.nr,
                run,
                tuple(reversed(around)),
                prefetches_weights=prefetches and weights_bytes > self.cpu.l1_bytes // 2,
                rows_ahead=prefetches * self._rows_ahead * stride,
                tiles=self.tiles_per_block,
            )
            inputs = [at(product.a, row, outer) for row in rows]
            first, *later = (at(product.b, rows[0], each) for each in self._panels_of(tile, outer))
            return loop.sum_into(registers, inputs, first, tile_number, *later)

        whole, rest = divmod(extent, slices.length)
        if not rest:
            return of_length(slices.length)
        return loops.when(part < whole, of_length(slices.length), of_length(rest))

    @property
    def _rows_ahead(self) -> int:
        """How far prefetches reach. A tile of a short reduction is done sooner than they are."""
        if dims.is_value(dims.product(self.tile_grid), 1):
            return 0
        is_short = dims.product(axis.extent for axis in self.anchor.steps) < _SHORT_REDUCTION
        return self.mr * (2 if is_short else 1)

    def _step(
        self,
        tile: RegisterTile,
        registers: Buffer,
        outer: list[Expr],
        rows: list[list[Expr]],
        steps: list[Expr],
    ) -> loops.Stmt:
        """One step of the reduction, for every register of the tile."""
        part = replace(tile, nr=min(tile.nr, self.nr))

        def update(number: int, panel: list[Expr]) -> loops.Stmt:
            def updated(row: int, column: Expr) -> Expr:
                term = self.anchor.value_at([*panel, *rows[row], column], steps)
                return self.anchor.combine(part.read(registers, offset)(row, column), term)

            offset = number * self.nr
            return part.fill(registers, updated, offset)

        return loops.sequence(itertools.starmap(update, enumerate(self._panels_of(tile, outer))))

    def _panels_of(self, tile: RegisterTile, outer: list[Expr]) -> list[list[Expr]]:
        """The index of each panel that the tile reads. Only a tile of one row has several."""
        return [[*outer[:-1], outer[-1] + n] for n in range(dims.ceil_div(tile.nr, self.nr))]

    def _prefetch(
        self,
        outer: list[Expr],
        origin: list[Expr],
        index: list[Expr],
        extents: list[int],
        tile_number: Expr,
    ) -> list[loops.Stmt]:
        streams = self.slices.are_several or not dims.is_value(self.panels, 1)
        pays = streams and bool(self.cpu.vector_bits) and self.tiles_per_block > 1
        if not self._has_fixed_panel() or not decided(self.parameters.prefetch, pays):
            return []
        zeros = [0] * (len(self.anchor.axes) - len(outer))
        first = replace(self.anchor, value=self.packed_rhs).value_at([*outer, *zeros], origin)
        step = sum(i * dims.product(extents[axis + 1 :]) for axis, i in enumerate(index))
        steps = dims.product(extents)
        fetch = prefetch_next(first, steps, self.nr, step, tile_number, self.tiles_per_block)
        if self.unroll > 1 and self.unroll * self.nr <= _LINE_ELEMENTS * self.tiles_per_block:
            # The steps of one iteration would all name the same line.
            fetch = loops.when(index[-1] % self.unroll < 1, fetch)
        return [fetch]

    def _store(
        self,
        tile: RegisterTile,
        source: Buffer,
        offset: Expr,
        outer: list[Expr],
        tile_number: Expr,
        columns: dims.Dim,
    ) -> loops.Stmt:
        *batch, group, panel = outer
        start = group * self.per_group + panel * self.nr

        def store_row(row: Expr) -> loops.Stmt:
            def store(column: Expr, _: Expr) -> loops.Stmt:
                index = [*batch, *self._row(tile_number, row), start + column]
                return self.epilogue.store(tile.read(source, offset)(row, column), index)

            return loops.in_vectors(columns, self.epilogue.lanes(self.lanes), store)

        def prefetch_row(row: Expr) -> loops.Stmt:
            first, axis = [*batch, *self._row(tile_number, row), start], len(batch) + self.along
            return loops.sequence(self.epilogue.prefetches(first, axis, self._rows_ahead))

        stores = loops.loop(self.mr, store_row)
        if not (self.is_pipelined and self._rows_ahead) or self.parameters.prefetch == NO:
            return stores
        # Apart, since LLVM moves no load or store past a prefetch.
        return loops.sequence([stores, loops.loop(self.mr, prefetch_row)])
