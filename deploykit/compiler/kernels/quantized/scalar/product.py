"""The loops of a matmul or convolution by one of the methods.

A block of rows is staged, and multiplied by each panel as a whole. Its sums are then requantized
from the stack, with the panel's factors in registers.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
from tvm import tirx

from deploykit.compiler.kernels.family import Routine, Work
from deploykit.compiler.kernels.gemm.tile_size import typical
from deploykit.compiler.kernels.quantized.dead_filters import DeadFilters
from deploykit.compiler.kernels.quantized.layer import BIAS, Layer
from deploykit.compiler.kernels.quantized.panels import Packing
from deploykit.compiler.kernels.quantized.product import QuantizedProduct
from deploykit.compiler.kernels.quantized.scalar import msa
from deploykit.compiler.kernels.quantized.scalar.method import Block, Method
from deploykit.compiler.kernels.quantized.scalar.repacking import repacked
from deploykit.compiler.kernels.quantized.scalar.rescaling import Run
from deploykit.compiler.kernels.quantized.staging import Stager
from deploykit.compiler.kernels.quantized.storing import Columns, Destination, store_tile
from deploykit.compiler.kernels.quantized.tiles.tile import Operand
from deploykit.compiler.target import Cpu
from deploykit.compiler.tir import dims, loops
from deploykit.compiler.tir.code import Code, convert, index, load, size, smaller
from deploykit.compiler.tir.stages import Buffer, Expr
from deploykit.frontend.dead_filters import DENSE

# A block of so many bytes stays on the stack, and in any first-level cache.
_SMALL_BLOCK_BYTES = 8192
_WEIGHTS_PER_STAGED_BYTE = 6
_FEWEST_ROWS, _MOST_ROWS = 8, 64
_MOST_SUMS = 1024
_LEAST_TASKS = 8
# Tasks that share rows each stage them, which so many columns repay.
_LEAST_TASK_COLUMNS = 64
_LEAST_TASK_PRODUCTS = 2**15
_PRODUCTS_PER_OPERATION = 2


@dataclass(frozen=True)
class ManyRows:
    """What takes over when a free number of rows proves large."""

    method: Method
    least_rows: int
    has_weight_zero_points: bool
    """In that method's type of weights."""


@dataclass(frozen=True)
class ScalarProduct(Routine):
    """Its buffers are a product's, with the method's constants in place of lists of excess.

    Those are followed by the columns and the constants for many rows, if it has a method for them.
    """

    name: ClassVar[str] = QuantizedProduct.name
    layer: Layer
    method: Method
    mc: int
    skips_dead_filters: bool
    for_many: ManyRows | None = None

    def write(self, buffers: Sequence[Buffer], cpu: Cpu) -> loops.Stmt:
        if not self.for_many:
            return _Loops(self, buffers, cpu).build()
        many, own = self.for_many, 3 + len(self.method.constants())
        shared = own + 1 + len(many.method.constants())
        for_few = _Loops(self, [*buffers[:own], *buffers[shared:]], cpu)
        rows, top = for_few.rows, Code()
        packing = Packing.of(
            many.method.microkernel, many.method.nr, for_few.stager.depth, for_few.per_group
        )
        wanted = dims.smaller(rows // many.least_rows, 1)
        weights = repacked(top, buffers[1], for_few.packing, packing, self.layer.groups, wanted)
        layer = replace(self.layer, has_weight_zero_points=many.has_weight_zero_points)
        other = replace(self, layer=layer, method=many.method)
        for_many = _Loops(other, [buffers[0], weights, *buffers[own:]], cpu)
        top.add(loops.when(rows < many.least_rows, for_few.build(), for_many.build()))
        return top.finish()

    def work(self, buffers: Sequence[Buffer]) -> Work:
        channels = int(buffers[0].shape[-1]) // self.layer.groups
        taps = dims.product(axis.kernel for axis in self.layer.window)
        return 2 * channels * taps, [dims.plain(extent) for extent in buffers[-1].shape]

    def portable(self) -> Self:
        many = self.for_many and replace(self.for_many, method=self.for_many.method.portable())
        return replace(self, method=self.method.portable(), for_many=many)


class _Loops:
    def __init__(self, product: ScalarProduct, buffers: Sequence[Buffer], cpu: Cpu) -> None:
        self.layer, self.method = product.layer, product.method
        source, self.weights, self.columns, *self.constants, self.output = buffers
        self.arithmetic = self.method.microkernel.arithmetic
        self.dead: DeadFilters | None = None
        if product.skips_dead_filters:
            *self.constants, places, results = self.constants
            self.dead = DeadFilters(places, results, self.layer, self.arithmetic, self.output)
        *row_extents, self.all_columns = map(dims.plain, self.output.shape)
        kernel = self.method.microkernel
        self.stager = Stager(self.layer, kernel, source, row_extents, 1)
        self.rows = dims.product(row_extents)
        self.per_group = self.all_columns // self.layer.groups
        self.packing = Packing.of(kernel, self.method.nr, self.stager.depth, self.per_group)
        self.panels, self.depth = self.packing.panels, self.packing.depth
        self.is_staged = self.method.reads_words or not self.stager.is_needless
        self.block_rows = self._choose_block_rows(product.mc, cpu)

    def _choose_block_rows(self, mc: int, cpu: Cpu) -> int:
        method = self.method
        row_bytes = method.arranged_length(self.depth)
        row_bytes *= np.dtype(method.arranged_type or "int8").itemsize
        # Beyond a small block, the scratch must stay small beside the model.
        room = min(cpu.l1_bytes // 2, self.depth * self.per_group // _WEIGHTS_PER_STAGED_BYTE)
        fitting = max(room, _SMALL_BLOCK_BYTES) // row_bytes
        most = min(mc or min(max(fitting, _FEWEST_ROWS), _MOST_ROWS), _MOST_SUMS // method.nr)
        tiles = max(1, most // method.mr)
        if dims.is_static(self.rows):
            needed = dims.ceil_div(self.rows, method.mr)
            tiles = dims.ceil_div(needed, dims.ceil_div(needed, tiles))
        elif not mc:
            # Batches and padded lengths are mostly powers of two, which then leave no short block.
            tiles = 1 << (int(tiles).bit_length() - 1)
        return int(tiles * method.mr)

    def _count_shares(self, blocks: int) -> int:
        """Into how many tasks each block's columns are cut, so that threads have enough."""
        is_prepared = self.is_staged or self.method.arranged_type is not None
        repaying = _LEAST_TASK_COLUMNS if is_prepared or self.layer.has_weight_zero_points else 1
        columns = max(repaying, _LEAST_TASK_PRODUCTS // (self.block_rows * self.depth))
        return max(1, min(int(dims.ceil_div(_LEAST_TASKS, blocks)), int(self.per_group // columns)))

    def build(self) -> loops.Stmt:
        blocks = dims.ceil_div(self.rows, self.block_rows)
        shares = self._count_shares(typical(blocks) * self.layer.groups)
        per_share = dims.ceil_div(self.panels, shares)

        def task(place: list[Expr]) -> loops.Stmt:
            code = Code()
            group, number, share = (code.let(index(each)) for each in place)
            first_row, first_panel = code.let(number * self.block_rows), share * per_share
            count: Expr = self.block_rows
            if not dims.is_static(self.rows) or self.rows % self.block_rows:
                count = code.let(smaller(count, size(self.rows) - first_row))
            panels = first_panel, code.let(smaller(per_share, self.panels - first_panel))
            if self.dead:
                panels = self.dead.start_block(code, (first_row, count), panels, self.method.nr)
            with code.when(index(panels[1]) > 0):
                block, row_sums = self._staged(code, group, first_row, count)
                with code.loop(block.rolled(panels[1])) as step:
                    self._panel(code, block, row_sums, first_row, group, code.let(panels[0] + step))
            return code.finish()

        work = self.rows * self.depth * self.all_columns // _PRODUCTS_PER_OPERATION
        grid = [self.layer.groups, blocks, dims.ceil_div(self.panels, per_share)]
        return loops.tasks(grid, dims.plain(work), task)

    def _staged(
        self, code: Code, group: Expr, first_row: Expr, count: Expr
    ) -> tuple[Block, Buffer | None]:
        """With the block, the sum of each of its rows, if the weights have zero points."""
        method, stager, most = self.method, self.stager, self.block_rows
        row_sums = code.array(most, "int32") if self.layer.has_weight_zero_points else None

        def bytes_of(first: Expr, number: Expr, room: int) -> Operand:
            """So many rows of the block, from its `first`."""
            if self.is_staged:
                rows = Operand(
                    code.array(room * self.depth + method.slack, stager.dtype), 0, self.depth
                )
                stager.stage(code, first_row + first, number, group, rows.buffer, self.depth)
            else:
                start = (first_row + first) * stager.all_channels + group * stager.channels
                rows = Operand(stager.source, code.let(start), stager.all_channels)
            if row_sums is not None:
                with code.loop(number) as row:
                    total = method.sum_of_row(code, _row_of(code, rows, row), stager.depth)
                    code.store(row_sums, first + row, total)
            return rows

        if method.arranged_type is None:
            rows = bytes_of(0, count, most)
        else:
            # A few at a time, since the bytes are not kept.
            length = method.arranged_length(self.depth)
            rows = Operand(code.array(most * length, method.arranged_type), 0, length)
            with code.loop((count + (method.mr - 1)) // method.mr) as tile:
                first = code.let(index(tile * method.mr))
                number = code.let(smaller(method.mr, count - first))
                given = bytes_of(first, number, method.mr)
                with code.loop(number) as row:
                    line = _row_of(code, given, row)
                    method.arrange(code, line, rows.buffer, first + row, self.depth)
        zero = code.let(Columns(self.columns, self.layer, method.nr, 0).is_slow >> 1)
        block = Block(rows, count, most, self.depth, tuple(self.constants), zero)
        return block, row_sums

    def _panel(
        self,
        code: Code,
        block: Block,
        row_sums: Buffer | None,
        first_row: Expr,
        group: Expr,
        panel: Expr,
    ) -> None:
        nr, run = self.method.nr, self.method.run
        number = code.let(group * self.panels + panel)
        weights = Operand(self.weights, code.let(self.packing.start(group, panel)))
        sums_of = self.method.multiply(code, block, weights)
        column = self.packing.first_column(panel)
        start = code.let(first_row * self.all_columns + group * self.per_group + column)

        whole = Columns(self.columns, self.layer, nr, number)
        flag, shared = code.let(whole.is_slow), None
        if row_sums is not None and self.layer.has_one_weight_zero_point:
            shared = code.let(convert(whole.load(self.layer.column_rows - 1, 0), "uint32"))

        def store(position: Expr, count: int, is_usual: bool) -> None:
            is_slow = index(0) if is_usual else flag
            columns = Run(self.columns, self.layer, count, number, nr, position * run, is_slow)

            def wrapping(row: int) -> list[Expr]:
                return [code.let(convert(columns.load(row, i), "uint32")) for i in range(count)]

            bias = wrapping(BIAS)
            zero_points = [] if row_sums is None else wrapping(self.layer.column_rows - 1)
            if shared is not None:
                zero_points = [shared] * count
            with code.loop(block.rolled(block.count)) as row:
                sums = list(map(operator.add, sums_of(row, position), bias))
                for i, zero_point in enumerate(zero_points):
                    sums[i] -= zero_point * convert(load(row_sums, row), "uint32")
                place = code.let(start + position * run + row * self.all_columns)
                destination = Destination(self.output, place, self.all_columns, count)
                signed = [code.let(convert(total, "int32")) for total in sums]
                if self.dead and not is_usual:
                    self.dead.store_tile(code, [signed], columns, destination)
                else:
                    store_tile(code, self.arithmetic, [signed], columns, destination)

        def store_all(is_usual: bool) -> None:
            runs, rest = divmod(min(nr, self.per_group), run)
            if runs:
                with code.loop(block.rolled(runs)) as position:
                    store(position, run, is_usual)
            if rest:
                store(runs, rest, is_usual)

        if self.layer.requantization.keeps_sums:
            store_all(is_usual=True)
            return
        # LLVM would leave these tests inside the loops.
        is_dense = [load(self.dead.places, 0) <= DENSE] if self.dead else []
        with code.when(tirx.all(flag < 1, *is_dense)):
            if isinstance(sums_of, msa.VectorSums):
                self._store_vectors(code, block, sums_of.buffer, row_sums, number, start)
            else:
                store_all(is_usual=True)
        with code.otherwise():
            store_all(is_usual=False)

    def _store_vectors(
        self,
        code: Code,
        block: Block,
        sums: Buffer,
        row_sums: Buffer | None,
        panel: Expr,
        start: Expr,
    ) -> None:
        nr = self.method.nr
        columns = Columns(self.columns, self.layer, nr, panel)
        with code.loop(block.rolled(block.count)) as row:
            place = code.let(start + row * self.all_columns)
            destination = Destination(self.output, place, self.all_columns, min(nr, self.per_group))
            row_sum = None if row_sums is None else load(row_sums, row)
            msa.store_row(code, Operand(sums, row * nr), row_sum, columns, destination)


def _row_of(code: Code, rows: Operand, row: Expr) -> Operand:
    return Operand(rows.buffer, code.let(rows.start + row * rows.stride))
