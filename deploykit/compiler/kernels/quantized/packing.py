"""Packs the right side of a product on the device: an activation, or a batch of matrices.

It does for each panel what the weight transform does for stored filters.
"""

from dataclasses import dataclass

import numpy as np
from tvm import tirx

from deploykit.compiler.building.context import Context
from deploykit.compiler.building.values import Value
from deploykit.compiler.kernels.quantized.scalar.method import Method
from deploykit.compiler.kernels.quantized.staging import as_type
from deploykit.compiler.kernels.quantized.tiles.scheduled import PairsTile
from deploykit.compiler.kernels.quantized.tiles.tile import Tile
from deploykit.compiler.microkernels.neon.product import ROUND
from deploykit.compiler.tir import dims, loops
from deploykit.compiler.tir.code import (
    Code,
    convert,
    index,
    load,
    pieces,
    shuffle,
    size,
    smaller,
    splat,
)
from deploykit.compiler.tir.stages import Buffer, Expr
from deploykit.frontend.quantized_weights import pack_dot_products, pack_pairs

FREE_BLOCK_COLUMNS = 64
"""About so many of a symbolic number of columns are multiplied at a time."""


def pack_on_device(
    context: Context, matrices: Value, tile: Tile | Method, zero_point: int, columns: Value
) -> tuple[Value, Value, int]:
    """The weights and the columns, each as [batch..., block, panel, ...], and a block's width.

    `columns` are those of a panel of zeros. `zero_point` is the left side's, as the tile sees it.
    """
    *batch, depth, count = matrices.shape
    panels = dims.ceil_div(count if dims.is_static(count) else FREE_BLOCK_COLUMNS, tile.nr)
    grid = [*batch, dims.ceil_div(count, panels * tile.nr), panels]
    length = dims.ceil_div(depth, tile.microkernel.kr) * tile.microkernel.kr * tile.nr
    weights, biased = context.emit.routine(
        "pack",
        lambda *buffers: _Packer(tile, zero_point, *buffers).build(),
        [matrices, columns],
        [([*grid, length], tile.microkernel.rhs), ([*grid, columns.shape[-1]], "int32")],
    )
    return weights, biased, panels * tile.nr


@dataclass(frozen=True)
class _Packer:
    tile: Tile | Method
    zero_point: int
    source: Buffer
    given_columns: Buffer
    weights: Buffer
    columns: Buffer

    def build(self) -> loops.Stmt:
        *batch, blocks, panels, length = map(dims.plain, self.weights.shape)
        grid = [dims.product(batch), dims.plain(blocks * panels)]

        def task(place: list[Expr]) -> loops.Stmt:
            code = Code()
            matrix, panel = (code.let(index(each)) for each in place)
            self._panel(code, matrix, panel, code.let(matrix * size(grid[1]) + panel))
            return code.finish()

        return loops.tasks(grid, dims.product([*grid, length]), task)

    def _panel(self, code: Code, matrix: Expr, panel: Expr, number: Expr) -> None:
        nr, kr = self.tile.nr, self.tile.microkernel.kr
        depth, count = (size(extent) for extent in list(self.source.shape)[-2:])
        length, column_length = int(self.weights.shape[-1]), int(self.columns.shape[-1])
        first = code.let(matrix * depth * count + panel * nr)
        existing = code.let(index(smaller(count - panel * nr, nr)))
        biases = code.array(nr, "int32")
        code.store(biases, 0, load(self.given_columns, 0, nr))

        def pack(start: Expr, steps: int, given: int) -> None:
            """A chunk of so many steps, of which the `given` first exist."""
            chunk = code.array(steps * nr, self.tile.microkernel.rhs)
            with code.loop(given) as k:
                values = self._row(code, first + (start + k) * count, existing)
                code.store(chunk, k * nr, values)
                factor = index(self.zero_point)
                if isinstance(self.tile, PairsTile):
                    # It adds the weights of a chunk's second half once more.
                    factor += (index(k) >= steps // 2).astype("int32")
                terms = convert(values, "int32") * splat(factor, nr)
                code.store(biases, 0, load(biases, 0, nr) - terms)
            with code.loop((steps - given) * nr) as extra:
                code.store(chunk, given * nr + extra, tirx.const(0, self.tile.microkernel.rhs))
            self._interleave(code, chunk, steps, number * length + start * nr)

        widest = ROUND if isinstance(self.tile, PairsTile) else kr
        whole = depth - depth % widest
        with code.loop(depth // widest) as step:
            pack(step * widest, widest, widest)
        for start, steps in pieces(length // nr - whole, widest):
            pack(whole + start, steps, min(steps, depth - whole - start))
        code.store(self.columns, number * column_length, load(biases, 0, nr))
        rest = load(self.given_columns, nr, column_length - nr)
        code.store(self.columns, number * column_length + nr, rest)

    def _row(self, code: Code, first: Expr, existing: Expr) -> Expr:
        """One step of a panel. Columns past the last are zeros."""
        nr, dtype = self.tile.nr, str(self.source.dtype)
        row = code.array(nr, dtype)
        with code.when(existing >= nr):
            code.store(row, 0, load(self.source, first, nr))
        with code.otherwise():
            code.store(row, 0, splat(tirx.const(0, dtype), nr))
            with code.loop(existing) as column:
                code.store(row, column, load(self.source, first + column))
        return code.let(as_type(load(row, 0, nr), self.tile.microkernel.rhs))

    def _interleave(self, code: Code, chunk: Buffer, steps: int, target: Expr) -> None:
        nr = self.tile.nr
        if self.tile.microkernel.arithmetic.lanes == 1:
            with code.loop(nr) as column, code.loop(steps) as k:
                code.store(self.weights, target + column * steps + k, load(chunk, k * nr + column))
            return
        places = np.arange(steps * nr).reshape(steps, nr)
        if isinstance(self.tile, PairsTile):
            order = pack_pairs(places, nr, groups=1, together=1)[0]
        else:
            order = pack_dot_products(places, nr, groups=1, kr=steps)[0]
        values = code.let(load(chunk, 0, steps * nr))
        code.store(self.weights, target, shuffle([values], order.ravel().tolist()))
