"""Winograd's F(2x2, 3x3): four outputs of a 3x3 convolution from 16 products in place of 36.

Its transforms only add and halve, so it rounds about as the direct sum does. Larger tiles do not.
"""

from collections.abc import Callable, Sequence

from tvm import tirx

from deploykit.compiler import dims
from deploykit.compiler.choices import decided
from deploykit.compiler.schedules import loops, tile_size
from deploykit.compiler.schedules.generic import vector_lanes, with_interior
from deploykit.compiler.schedules.registers import RegisterTile, prefetch_next
from deploykit.compiler.schedules.stages import Buffer, Expr, Stage, loads
from deploykit.compiler.schedules.tiled import store_result
from deploykit.compiler.target import Cpu

WINOGRAD = "deploykit.winograd"
PATCHES = "deploykit.patches"

INPUT_TRANSFORM = ((1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, 1, 0, -1))
FILTER_TRANSFORM = ((1, 0, 0), (0.5, 0.5, 0.5), (0.5, -0.5, 0.5), (0, 0, 1))
OUTPUT_TRANSFORM = ((1, 1, 1, 0), (0, 1, -1, -1))

_POINTS = 16
# Keeps the planes of the sixteen points out of one another's cache sets.
_PLANE_GAP = 16
_MOST_BLOCK_TILES = 64


def winograd(patches: Stage, totals: Stage, result: Stage, cpu: Cpu) -> loops.Stmt:
    """`patches` is [batch, tile row, tile column, 4, 4, channel], and `result` stores `totals`."""
    return _Winograd(patches, totals, result, cpu).build()


def _transformed(
    matrix: Sequence[Sequence[int]], row: int, column: int, value: Callable[[int, int], Expr]
) -> Expr:
    """One element of `matrix @ value @ matrix.T`. LLVM finds the sums that elements share."""

    def combined(signs: Sequence[int], item: Callable[[int], Expr]) -> Expr:
        first, *others = sorted(
            (i for i, sign in enumerate(signs) if sign), key=lambda i: -signs[i]
        )
        total = item(first)
        for i in others:
            total = total + item(i) if signs[i] > 0 else total - item(i)
        return total

    return combined(matrix[row], lambda i: combined(matrix[column], lambda j: value(i, j)))


class _Winograd:
    def __init__(self, patches: Stage, totals: Stage, result: Stage, cpu: Cpu) -> None:
        self.patches, self.totals, self.result, self.cpu = patches, totals, result, cpu
        *self.grid, _, _, self.depth = (axis.extent for axis in patches.axes)
        self.weights = loads(totals.value)[0].source
        self.panels, *_, self.width = map(dims.plain, self.weights.shape)
        self.tiles, self.lanes = dims.product(self.grid), cpu.lanes(totals.dtype)
        height = tile_size.choose_tile_height(cpu, self.width // self.lanes, self.tiles)
        self.tile = RegisterTile(height, self.width, self.lanes, totals.dtype, cpu.choices.unroll)
        tile_bytes = 4 * _POINTS * self.depth
        chosen = cpu.choices.block_rows
        self.all_at_once = dims.is_static(self.tiles) and self.tiles <= (
            chosen or _MOST_BLOCK_TILES
        )
        fitting = chosen or min(max(cpu.l2_bytes // 3 // tile_bytes, 24), _MOST_BLOCK_TILES)
        self.groups = dims.ceil_div(self.tiles, height) if self.all_at_once else fitting // height
        self.block = self.groups * height

    def build(self) -> loops.Stmt:
        """A block of tiles goes through all three steps while it is in cache."""
        work, zero = self.totals.work, dims.as_expr(0)

        def all_at_once(inputs: Buffer) -> loops.Stmt:
            transform = loops.tasks(
                [self.block], work, lambda i: self._transform(inputs, zero, i[0])
            )
            multiply = loops.tasks([self.panels], work, lambda i: self._panel(inputs, zero, i[0]))
            return loops.sequence([transform, multiply])

        def one_block(inputs: Buffer, first: Expr) -> loops.Stmt:
            transform = loops.loop(self.block, lambda i: self._transform(inputs, first, i))
            return loops.sequence(
                [transform, loops.loop(self.panels, lambda i: self._panel(inputs, first, i))]
            )

        size, dtype = self._at(_POINTS, 0, self.depth), self.totals.dtype
        if self.all_at_once:
            return loops.with_scratch(size, dtype, all_at_once)
        return loops.tasks(
            [dims.ceil_div(self.tiles, self.block)],
            work,
            lambda i: loops.with_scratch(size, dtype, lambda s: one_block(s, i[0] * self.block)),
        )

    def _at(self, point: Expr, number: Expr, row_length: int) -> Expr:
        return point * (self.block * row_length + _PLANE_GAP) + number * row_length

    def _transform(self, inputs: Buffer, first: Expr, number: Expr) -> loops.Stmt:
        def run(place: list[Expr], patch: Buffer, channel: Expr, lane: Expr) -> list[loops.Stmt]:
            points = [divmod(point, 4) for point in range(_POINTS)]

            def held(i: int, j: int) -> Expr:
                return loops.load(patch, (4 * i + j) * self.lanes + lane)

            reads = [
                loops.store(patch, held(*p).indices, self.patches.value_at([*place, *p, channel]))
                for p in points
            ]
            writes = [
                loops.store(
                    inputs,
                    [self._at(k, number, self.depth) + channel],
                    _transformed(INPUT_TRANSFORM, *p, held),
                )
                for k, p in enumerate(points)
            ]
            return reads + writes

        def line(place: list[Expr]) -> loops.Stmt:
            def channels(patch: Buffer) -> loops.Stmt:
                return loops.in_vectors(
                    self.depth, self.lanes, lambda *at: loops.sequence(run(place, patch, *at))
                )

            size = _POINTS * self.lanes
            return loops.with_scratch(size, self.totals.dtype, lambda s: with_interior(channels(s)))

        # Past the last tile it repeats that one, so that no product meets an unwritten number.
        return loops.let(loops.unflatten(tirx.min(first + number, self.tiles - 1), self.grid), line)

    def _panel(self, inputs: Buffer, first: Expr, panel: Expr) -> loops.Stmt:
        tile, count = self.tile, tirx.min(dims.as_expr(self.block), self.tiles - first)

        def multiply(products: Buffer, point: Expr, group: Expr) -> loops.Stmt:
            def step(registers: Buffer, index: list[Expr]) -> loops.Stmt:
                def updated(row: int, column: Expr) -> Expr:
                    value = loops.load(
                        inputs, self._at(point, group * tile.height + row, self.depth) + index[0]
                    )
                    weight = loops.load(self.weights, panel, point, index[0], column)
                    return tile.read(registers)(row, column) + value * weight

                origin = loops.load(self.weights, panel, point, 0, 0)
                ahead = prefetch_next(origin, self.depth, self.width, index[0], group, self.groups)
                return loops.sequence(
                    [ahead] * decided(self.cpu.choices.prefetch, bool(self.cpu.vector_bits))
                    + [tile.fill(registers, updated)]
                )

            return tile.accumulate(
                lambda registers: tile.fill(registers, lambda *_: self.totals.start),
                [self.depth],
                step,
                lambda registers: tile.fill(
                    products, tile.read(registers), self._at(point, group * tile.height, self.width)
                ),
            )

        def run(products: Buffer) -> loops.Stmt:
            grid = [_POINTS, (count + tile.height - 1) // tile.height]
            return loops.sequence(
                [
                    loops.nest(grid, lambda index: multiply(products, *index)),
                    loops.loop(count, lambda number: self._finish(products, first, number, panel)),
                ]
            )

        return loops.with_scratch(self._at(_POINTS, 0, self.width), self.totals.dtype, run)

    def _finish(self, products: Buffer, first: Expr, number: Expr, panel: Expr) -> loops.Stmt:
        _, rows, columns, filters = (axis.extent for axis in self.result.axes)
        square = RegisterTile(4, self.width, self.lanes, self.totals.dtype)

        def output(corner: int, lane: Expr) -> Expr:
            return _transformed(
                OUTPUT_TRANSFORM,
                *divmod(corner, 2),
                lambda i, j: loops.load(products, self._at(4 * i + j, number, self.width) + lane),
            )

        def store(outputs: Buffer, place: list[Expr], down: Expr, across: Expr) -> loops.Stmt:
            index = [place[0], 2 * place[1] + down, 2 * place[2] + across]

            def element(lane: Expr, _: Expr) -> loops.Stmt:
                total = square.read(outputs)(2 * down + across, lane)
                return store_result(
                    self.result, self.totals, total, [*index, panel * self.width + lane]
                )

            length = (
                tirx.min(self.width, filters - panel * self.width)
                if filters % self.width
                else self.width
            )
            line = loops.in_vectors(length, vector_lanes(self.result, self.lanes), element)
            return loops.when(tirx.all(index[1] < rows, index[2] < columns), line)

        def run(outputs: Buffer, place: list[Expr]) -> loops.Stmt:
            stores = loops.nest([2, 2], lambda corner: store(outputs, place, *corner))
            return loops.sequence([square.fill(outputs, output), stores])

        return loops.let(
            loops.unflatten(first + number, self.grid),
            lambda place: loops.with_scratch(
                4 * self.width, self.totals.dtype, lambda s: run(s, place)
            ),
        )
