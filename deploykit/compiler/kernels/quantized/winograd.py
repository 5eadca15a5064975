"""A 3x3 convolution of bytes by Winograd's F(2x2, 3x3), in integers and so exactly.

It takes 16 multiplications for four outputs, in place of 36. Transformed inputs and filters need 16
bits, so it pays where the micro-kernel widens its operands anyway. The filters' transform is taken
twice along each axis to keep it whole, and the sums are then divided by 4.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product

import numpy as np
from tvm import tirx

from deploykit.compiler.kernels.quantized.layer import BIAS, Layer, Taps
from deploykit.compiler.kernels.quantized.product import QuantizedProduct
from deploykit.compiler.kernels.quantized.storing import Columns, Destination, store_tile
from deploykit.compiler.kernels.quantized.tiles.tile import Operand
from deploykit.compiler.microkernels.microkernel import MicroKernel
from deploykit.compiler.target import Cpu
from deploykit.compiler.tir import dims, loops
from deploykit.compiler.tir.code import Code, convert, filled, index, load, smaller, splat
from deploykit.compiler.tir.stages import Buffer, Expr

_G = np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]], np.int32)
FILTER_TRANSFORM = np.kron(_G, _G)
"""From a filter's 9 taps to a patch's 16 points."""
POINTS = 16

# Four times the largest sum, of 9 products of 255 by 255 for each channel, must fit 32 bits.
_MOST_CHANNELS = (2**31 - 1) // (4 * 9 * 255 * 255)
# With fewer, the transforms cost what the products save.
_LEAST_CHANNELS = 32
# The filters take 3.6 times the memory, which so many patches repay.
_LEAST_PATCHES = 16
_MOST_PATCHES_PER_BLOCK = 64
_LEAST_TASKS = 4
_LEAST_TASK_COLUMNS = 128


def count_patches(rows: Sequence[dims.Dim]) -> int:
    batch, height, width = rows
    return int(batch * dims.ceil_div(height, 2) * dims.ceil_div(width, 2))


def suits_winograd(
    kernel: MicroKernel, layer: Layer, rows: Sequence[dims.Dim], channels: int, columns: int
) -> bool:
    if (kernel.operands, kernel.kr, layer.groups) != ("int16", 2, 1) or not dims.is_static(*rows):
        return False
    if [replace(axis, before=0, is_padded=False) for axis in layer.window] != [Taps(3)] * 2:
        return False
    return (
        channels % 2 == 0
        and _LEAST_CHANNELS <= channels <= _MOST_CHANNELS
        and columns >= _LEAST_CHANNELS
        and min(rows[1:]) >= 2
        and count_patches(rows) >= _LEAST_PATCHES
    )


class QuantizedWinograd(QuantizedProduct):
    """The same buffers, work and choices as a direct product, with other loops."""

    def write(self, buffers: Sequence[Buffer], cpu: Cpu) -> loops.Stmt:
        return _Loops(self, buffers, cpu).build()


class _Loops:
    """A block of patches is transformed, and then multiplied by each panel, point by point.

    Past an edge, the last patch, tile, panel and vector each move back and overlap a neighbour.
    """

    def __init__(self, routine: QuantizedWinograd, buffers: Sequence[Buffer], cpu: Cpu) -> None:
        self.layer, self.tile = routine.layer, routine.tile
        self.source, self.weights, self.columns, self.output = buffers
        *self.input_sizes, self.channels = (int(size) for size in list(self.source.shape)[1:])
        batch, *self.output_sizes, self.all_columns = (int(size) for size in self.output.shape)
        self.lanes = self.tile.microkernel.arithmetic.lanes
        self.patches = count_patches([batch, *self.output_sizes])
        self.panels = dims.ceil_div(self.all_columns, self.tile.nr)
        tiles = dims.ceil_div(self.patches, self.tile.mr)
        fitting = cpu.l2_bytes // (POINTS * self.channels * 2)
        most = max(1, (routine.mc or min(_MOST_PATCHES_PER_BLOCK, fitting)) // self.tile.mr)
        self.blocks = dims.ceil_div(tiles, most)
        self.block_size = dims.ceil_div(tiles, self.blocks) * self.tile.mr
        # A power of two between the points would put all 16 in one set of the cache.
        self.point_stride = self.block_size * self.channels + 32

    def build(self) -> loops.Stmt:
        wanted = dims.ceil_div(_LEAST_TASKS, self.blocks)
        shares = max(1, min(wanted, self.all_columns // _LEAST_TASK_COLUMNS))
        per_share = dims.ceil_div(self.panels, shares)

        def task(place: list[Expr]) -> loops.Stmt:
            code = Code()
            block, share = (code.let(index(each)) for each in place)
            first, first_panel = code.let(block * self.block_size), code.let(share * per_share)
            count = code.let(smaller(self.block_size, self.patches - first))
            tiles = code.let((count + (self.tile.mr - 1)) // self.tile.mr)
            inputs = code.array(POINTS * self.point_stride, "int16")
            sums = code.array(POINTS * self.block_size * self.tile.nr, "int32")
            with code.loop(tiles * self.tile.mr) as patch:
                existing = code.let(smaller(first + patch, self.patches - 1))
                self._transform_patch(code, existing, inputs, code.let(patch * self.channels))
            with code.loop(smaller(per_share, self.panels - first_panel)) as step:
                panel = code.let(first_panel + step)
                with code.loop(POINTS) as point, code.loop(tiles) as tile:
                    self._multiply(code, inputs, sums, panel, point, code.let(tile * self.tile.mr))
                with code.loop(count) as patch:
                    self._store_patch(code, sums, panel, code.let(first + patch), patch)
            return code.finish()

        work = self.patches * self.channels * self.all_columns
        return loops.tasks([self.blocks, dims.ceil_div(self.panels, per_share)], work, task)

    def _corner(self, code: Code, patch: Expr) -> tuple[Expr, Expr, Expr]:
        """The batch, the row and the column of a patch's first output."""
        down, across = (dims.ceil_div(size, 2) for size in self.output_sizes)
        height, width = self.output_sizes
        row = smaller(patch // across % down * 2, height - 2)
        column = smaller(patch % across * 2, width - 2)
        return code.let(patch // (down * across)), code.let(row), code.let(column)

    def _transform_patch(self, code: Code, patch: Expr, inputs: Buffer, place: Expr) -> None:
        batch, *corner = self._corner(code, patch)
        top, left = (
            code.let(first - axis.before)
            for first, axis in zip(corner, self.layer.window, strict=True)
        )
        height, width = self.input_sizes
        lanes = 2 * self.lanes

        def transform(is_at_edge: bool) -> None:
            rows = [self._line(code, top + step, height, is_at_edge) for step in range(4)]
            columns = [self._line(code, left + step, width, is_at_edge) for step in range(4)]
            with code.loop(dims.ceil_div(self.channels, lanes)) as vector:
                channel = code.let(smaller(vector * lanes, self.channels - lanes))
                values = []
                for (row, has_row), (column, has_column) in product(rows, columns):
                    pixel = (batch * height + row) * width + column
                    value = load(self.source, pixel * self.channels + channel, lanes)
                    value = convert(value, "int16")
                    value -= filled(self.layer.zero_point, value)
                    if is_at_edge:
                        value &= splat(has_row & has_column, lanes)
                    values.append(code.let(value))
                for point, value in enumerate(_along_both_axes(code, values, _input_transform)):
                    code.store(inputs, place + channel + point * self.point_stride, value)

        with code.when(tirx.all(top >= 0, left >= 0, top + 4 <= height, left + 4 <= width)):
            transform(is_at_edge=False)
        with code.otherwise():
            transform(is_at_edge=True)

    @staticmethod
    def _line(code: Code, position: Expr, size: int, is_at_edge: bool) -> tuple[Expr, Expr]:
        """The nearest row or column that exists, and a mask that clears it if it is another."""
        if not is_at_edge:
            return position, -1
        nearest = code.let(tirx.max(smaller(position, size - 1), index(0)))
        return nearest, code.let(-convert(tirx.EQ(nearest, position), "int16"))

    def _multiply(
        self, code: Code, inputs: Buffer, sums: Buffer, panel: Expr, point: Expr, first: Expr
    ) -> None:
        tile, depth = self.tile, self.channels
        lhs = Operand(inputs, code.let(point * self.point_stride + first * depth), depth)
        rhs = Operand(self.weights, code.let((panel * POINTS + point) * (depth * tile.nr)))
        zeros = [[splat(index(0), self.lanes)] * (tile.nr // self.lanes)] * tile.mr
        start = code.let((first * POINTS + point) * tile.nr)
        for row, vectors in enumerate(tile.accumulate(code, zeros, lhs, rhs, depth)):
            for number, vector in enumerate(vectors):
                code.store(sums, start + row * POINTS * tile.nr + number * self.lanes, vector)

    def _store_patch(self, code: Code, sums: Buffer, panel: Expr, patch: Expr, slot: Expr) -> None:
        nr, (height, width) = self.tile.nr, self.output_sizes
        columns = Columns(self.columns, self.layer, nr, panel)
        outputs = []
        for column in range(0, nr, self.lanes):
            places = ((slot * POINTS + point) * nr + column for point in range(POINTS))
            # Unsigned, because what lies between the points and the outputs may wrap around.
            points = [convert(load(sums, place, self.lanes), "uint32") for place in places]
            bias = code.let(columns.load(BIAS, column, self.lanes))
            fourfold = [
                convert(v, "int32") for v in _along_both_axes(code, points, _output_transform)
            ]
            outputs.append([code.let((v >> filled(2, v)) + bias) for v in fourfold])
        pixels = list(zip(*outputs, strict=True))
        batch, row, column = self._corner(code, patch)
        first_column = smaller(panel * nr, max(0, self.all_columns - nr))
        for down in range(2):
            pixel = (batch * height + row + down) * width + column
            start = code.let(pixel * self.all_columns + first_column)
            destination = Destination(
                self.output, start, self.all_columns, min(nr, self.all_columns)
            )
            pair = pixels[2 * down : 2 * down + 2]
            store_tile(code, self.tile.microkernel.arithmetic, pair, columns, destination)


def _input_transform(a: Expr, b: Expr, c: Expr, d: Expr) -> list[Expr]:
    return [a - c, b + c, c - b, b - d]


def _output_transform(a: Expr, b: Expr, c: Expr, d: Expr) -> list[Expr]:
    return [a + b + c, b - c - d]


def _along_both_axes(
    code: Code, values: Sequence[Expr], transform: Callable[..., list[Expr]]
) -> list[Expr]:
    """`values` are 4 by 4, row after row, and so is the result."""
    rows = [[code.let(v) for v in transform(*values[i : i + 4])] for i in range(0, POINTS, 4)]
    columns = [transform(*column) for column in zip(*rows, strict=True)]
    return [value for row in zip(*columns, strict=True) for value in row]
