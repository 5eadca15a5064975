"""The loops of a convolution by Winograd's method.

A block of patches is transformed. For each panel of columns, it is multiplied by the filters point
by point, and the sums are transformed into outputs. Each transform is a loop along one axis and
then one along the other, which keeps it within the registers and its code short.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from tvm import tirx

from deploykit.compiler.kernels.family import Routine, Work
from deploykit.compiler.kernels.quantized.layer import BIAS, Layer
from deploykit.compiler.kernels.quantized.storing import Columns, Destination, store_tile
from deploykit.compiler.kernels.quantized.winograd.algorithms import TAPS, Transform
from deploykit.compiler.kernels.quantized.winograd.plan import ROWS_AT_ONCE, Plan
from deploykit.compiler.kernels.quantized.winograd.products import Place
from deploykit.compiler.target import Cpu
from deploykit.compiler.tir import dims, loops
from deploykit.compiler.tir.code import (
    Code,
    Register,
    convert,
    element_type,
    filled,
    index,
    lanes_of,
    load,
    pieces,
    size,
    smaller,
    splat,
)
from deploykit.compiler.tir.stages import Buffer, Expr

_LINE_BYTES = 64
_SHORTEST_LINE_BYTES = 32
# Points that lie a multiple of this apart would crowd into a few sets of the cache.
_CROWDING_BYTES = 1024
# With no more, the last transform of the sums would spill if it were done as they are requantized.
_FEW_REGISTERS = 16


def input_shift(dtype: str) -> int:
    """What is subtracted from each input, so that it is an int8."""
    return 128 if dtype == "uint8" else 0


@dataclass(frozen=True)
class QuantizedWinograd(Routine):
    """Its buffers are the input, the packed filters, the packed columns and the output."""

    name: ClassVar[str] = "quantized"
    layer: Layer
    plan: Plan

    def write(self, buffers: Sequence[Buffer], cpu: Cpu) -> loops.Stmt:
        return _Loops(self, buffers, cpu).build()

    def work(self, buffers: Sequence[Buffer]) -> Work:
        """As many as the direct method needs, so that rates can be compared."""
        source, *_, output = buffers
        return 2 * TAPS**2 * int(source.shape[-1]), [dims.plain(n) for n in output.shape]

    def portable(self) -> Self:
        return replace(self, plan=self.plan.portable())


@dataclass(frozen=True)
class _Term:
    """A vector, as the algorithms compute with it."""

    value: Expr

    def __add__(self, other: Self) -> "_Term":
        return _Term(self.value + other.value)

    def __sub__(self, other: Self) -> "_Term":
        return _Term(self.value - other.value)

    def __mul__(self, factor: int) -> "_Term":
        return _Term(self.value * filled(factor, self.value))


def _transformed(code: Code, transform: Transform, values: Iterable[Expr]) -> list[Expr]:
    return [term.value for term in transform(*(_Term(code.let(value)) for value in values))]


def _either(condition: Expr, first: Expr, second: Expr) -> Expr:
    """By a mask, since LLVM would branch to select a whole vector."""
    dtype = element_type(first)
    mask = convert(condition, dtype) * tirx.const(-1 if dtype == "int8" else 255, dtype)
    return second ^ ((first ^ second) & splat(mask, lanes_of(first)))


def _prefetch(code: Code, buffer: Buffer, place: Expr) -> None:
    """Into the first-level cache."""
    address = tirx.address_of(load(buffer, place))
    code.add(tirx.Evaluate(tirx.call_intrin("void", "tirx.prefetch", address, 0, 3, 1)))


def _spaced(elements: int, element_bytes: int) -> int:
    is_crowding = elements * element_bytes % _CROWDING_BYTES == 0
    return elements + _LINE_BYTES // element_bytes if is_crowding else elements


class _Loops:
    """Transformed inputs are [slice, point, tile, ...], and sums [point, patch, column]."""

    def __init__(self, routine: QuantizedWinograd, buffers: Sequence[Buffer], cpu: Cpu) -> None:
        self.layer, self.plan = routine.layer, routine.plan
        self.algorithm, self.product = self.plan.algorithm, self.plan.product
        self.source, self.weights, self.columns, self.output = buffers
        _, *self.input_sizes, self.channels = map(dims.plain, self.source.shape)
        batch, *self.output_sizes, self.all_columns = map(dims.plain, self.output.shape)
        self.grid = [batch, *(dims.ceil_div(n, self.algorithm.outputs) for n in self.output_sizes)]
        self.patches = dims.product(self.grid)
        self.panels = dims.ceil_div(self.all_columns, self.product.nr)
        self.input_stride = _spaced(self.plan.patches * self.product.depth, 2)
        self.sum_stride = _spaced(self.plan.patches * self.product.nr, 4)
        self.block_length = self.plan.slices * self.plan.points * self.input_stride
        self.has_many_registers = cpu.registers > _FEW_REGISTERS
        self.has_vectors = self.product.multiplier.arithmetic.lanes > 1
        # A store that misses the cache holds up those behind it.
        self.prefetches_inputs = self.has_vectors and 2 * self.block_length > cpu.l1_bytes

    def build(self) -> loops.Stmt:
        blocks = dims.ceil_div(self.patches, self.plan.patches)
        work = dims.plain(self.patches * (self.plan.points * self.channels * self.all_columns // 8))
        if not self.plan.shares_inputs:
            return loops.tasks([blocks], work, self._whole_block)
        declaration, inputs = loops.scratch(dims.plain(blocks * self.block_length), "int16")

        def transform(place: list[Expr]) -> loops.Stmt:
            code = Code()
            block, part, slot = (code.let(index(each)) for each in place)
            self._transform_inputs(code, block, part, slot, (inputs, block * self.block_length))
            return code.finish()

        def multiply(place: list[Expr]) -> loops.Stmt:
            code = Code()
            block, panel = (code.let(index(each)) for each in place)
            self._panel(code, block, panel, (inputs, code.let(block * self.block_length)))
            return code.finish()

        first = loops.tasks([blocks, self.plan.slices, self.plan.patches], work, transform)
        return loops.sequence(
            [declaration, first, loops.tasks([blocks, self.panels], work, multiply)]
        )

    def _whole_block(self, place: list[Expr]) -> loops.Stmt:
        code = Code()
        block = code.let(index(place[0]))
        inputs = code.array(self.block_length, "int16"), 0
        slots = self._tiles_in(code, block) * self.product.mr
        with code.loop(self.plan.slices) as part, self._rolled(code, slots) as slot:
            self._transform_inputs(code, block, part, slot, inputs)
        with self._rolled(code, self.panels) as panel:
            self._panel(code, block, panel, inputs)
        return code.finish()

    @contextmanager
    def _rolled(self, code: Code, extent: Expr) -> Iterator[Expr]:
        """A loop whose step LLVM cannot see. It would unroll it, and overflow the code cache."""
        if dims.is_value(extent, 1):
            yield 0
            return
        one = code.let(Columns(self.columns, self.layer, self.product.nr, 0).is_slow | 1)
        end, counter = code.let(extent), Register(code, index(0))
        with code.as_long_as(counter.value < end):
            yield counter.value
            counter.set(counter.value + one)

    def _patches_in(self, code: Code, block: Expr) -> Expr:
        most = self.plan.patches
        if dims.is_static(self.patches) and self.patches % most == 0:
            return most
        return code.let(smaller(most, size(self.patches) - block * most))

    def _tiles_in(self, code: Code, block: Expr) -> Expr:
        if self.plan.tiles == 1:
            return 1
        return code.let((self._patches_in(code, block) + (self.product.mr - 1)) // self.product.mr)

    def _corner(self, code: Code, patch: Expr) -> tuple[Expr, Expr, Expr]:
        """The batch, the row and the column of a patch's first output."""
        outputs = self.algorithm.outputs
        batch, down, across = map(index, loops.unflatten(index(patch), self.grid))
        column = across * outputs
        if self._has_whole_rows:
            column = smaller(column, self.output_sizes[1] - outputs)
        return code.let(batch), code.let(down * outputs), code.let(column)

    @property
    def _has_whole_rows(self) -> bool:
        """If so, the last patch across moves back and overlaps its neighbour."""
        width = self.output_sizes[1]
        return dims.is_static(width) and width >= self.algorithm.outputs

    def _transform_inputs(
        self, code: Code, block: Expr, part: Expr, slot: Expr, inputs: Place
    ) -> None:
        """One slice of one patch. A slot past the last patch repeats that."""
        n, span = self.algorithm.points, self.plan.span
        mr, depth, chunk = self.product.mr, self.product.depth, self.product.multiplier.chunk
        patch = code.let(smaller(block * self.plan.patches + slot, size(self.patches) - 1))
        batch, *corner = self._corner(code, patch)
        top, left = (
            code.let(first * axis.stride - axis.before)
            for first, axis in zip(corner, self.layer.window, strict=True)
        )
        buffer, start = inputs
        start += part * (self.plan.points * self.input_stride)
        start = code.let(start + slot // mr * (mr * depth) + slot % mr * chunk)
        halfway = code.array(n * n * span, "int16")
        with self._rolled(code, depth // span) as number:
            channel = part * depth + number * span
            if self.plan.depth > self.channels:
                channel = smaller(channel, self.channels - span)
            self._transform_across(code, (batch, top, left, code.let(channel)), halfway)
            with self._rolled(code, n) as column:
                first = code.let(start + number * (span * mr) + column * self.input_stride)
                for within in range(0, span, chunk):
                    places = ((row * n + column) * span + within for row in range(n))
                    values = (load(halfway, place, chunk) for place in places)
                    points = _transformed(code, self.algorithm.of_inputs, values)
                    for row, value in enumerate(points):
                        place = first + within * mr + row * n * self.input_stride
                        code.store(buffer, place, value)
                        if self.prefetches_inputs and within == 0:
                            _prefetch(code, buffer, place + span * mr)

    def _transform_across(self, code: Code, corner: Sequence[Expr], halfway: Buffer) -> None:
        """Each row of a span of a patch."""
        batch, top, left, channel = corner
        n, span, (height, width) = (
            self.algorithm.points,
            self.plan.span,
            map(size, self.input_sizes),
        )
        lanes = span if self.has_vectors else 1
        dtype, gains = str(self.source.dtype), self.algorithm.input_matrix.sum(axis=1).tolist()
        padding = splat(tirx.const(self.layer.zero_point, dtype), lanes)

        def transform(row: Expr, is_at_side: bool) -> None:
            line = code.let((batch * height + top + row) * (width * self.channels) + channel)
            for within in range(0, span, lanes):
                values = []
                for step in range(n):
                    column = left + step
                    nearest = tirx.max(smaller(column, width - 1), 0) if is_at_side else column
                    value = load(self.source, line + nearest * self.channels + within, lanes)
                    if is_at_side:
                        value = _either(tirx.EQ(nearest, column), value, padding)
                    values.append(convert(value, "int16"))
                for point, value in enumerate(_transformed(code, self.algorithm.of_inputs, values)):
                    value -= filled(input_shift(dtype) * gains[point], value)
                    code.store(halfway, (row * n + point) * span + within, value)

        above = code.let(tirx.max(smaller(-top, n), 0))
        inside = code.let(tirx.max(smaller(height - top, n) - above, 0))
        with code.when(tirx.all(left >= 0, left + n <= width)), self._rolled(code, inside) as step:
            transform(above + step, is_at_side=False)
        with code.otherwise(), self._rolled(code, inside) as step:
            transform(above + step, is_at_side=True)
        level = self.layer.zero_point - input_shift(dtype)
        with self._rolled(code, n - inside) as step:
            row = code.let(tirx.Select(index(step) < above, index(step), step + inside))
            for point, gain in enumerate(gains):
                value = splat(tirx.const(level * gain, "int16"), span)
                code.store(halfway, (row * n + point) * span, value)

    def _panel(self, code: Code, block: Expr, panel: Expr, inputs: Place) -> None:
        plan, product, n = self.plan, self.product, self.algorithm.points
        sums = code.array(plan.points * self.sum_stride, "uint32")
        if product.accumulates:
            with code.loop(plan.points * self.sum_stride) as place:
                code.store(sums, place, tirx.const(0, "uint32"))
        tiles, length = self._tiles_in(code, block), product.depth * product.nr

        def multiply(part: Expr, point: Expr, filters: Place) -> None:
            with self._rolled(code, tiles) as tile:
                start = inputs[1] + (part * plan.points + point) * self.input_stride
                lhs = inputs[0], start + tile * (product.mr * product.depth)
                target = sums, point * self.sum_stride + tile * (product.mr * product.nr)
                product.write(code, lhs, filters, target)

        with self._rolled(code, plan.slices) as part:
            number = code.let(panel * plan.slices + part)
            if plan.stores_filters:
                with self._rolled(code, plan.points) as point:
                    multiply(part, point, (self.weights, (number * plan.points + point) * length))
            else:
                stride = _spaced(length, 2)
                filters = code.array(ROWS_AT_ONCE * n * stride, "int16")
                with self._rolled(code, dims.ceil_div(n, ROWS_AT_ONCE)) as group:
                    for row in range(0, n, ROWS_AT_ONCE):
                        with code.when(tirx.EQ(group, row // ROWS_AT_ONCE)):
                            self._transform_filters(code, number, row, filters, stride)
                    first = code.let(group * (ROWS_AT_ONCE * n))
                    with self._rolled(code, smaller(ROWS_AT_ONCE * n, plan.points - first)) as step:
                        multiply(part, first + step, (filters, step * stride))
        line = n * self.sum_stride
        self._transform_sums(code, (sums, 0), line)
        if not self.has_many_registers:
            with self._rolled(code, self.algorithm.outputs) as row:
                self._transform_sums(code, (sums, code.let(row * line)), self.sum_stride)
        with self._rolled(code, self._patches_in(code, block)) as slot:
            patch = code.let(block * plan.patches + slot)
            self._store_patch(code, (sums, slot * product.nr), panel, patch)

    def _transform_sums(self, code: Code, sums: Place, length: int) -> None:
        """In place, along one axis. Each point has so many sums, and the next follows them."""
        (buffer, start), lanes = sums, self.product.multiplier.arithmetic.lanes
        at_once = 2 * lanes if self.has_many_registers and length % (2 * lanes) == 0 else lanes
        with self._rolled(code, length // at_once) as number:
            first = start + number * at_once
            places = [
                [first + within + point * length for point in range(self.algorithm.points)]
                for within in range(0, at_once, lanes)
            ]
            results = [
                _transformed(code, self.algorithm.of_sums, (load(buffer, p, lanes) for p in each))
                for each in places
            ]
            for each, values in zip(places, results, strict=True):
                for place, value in zip(each, values, strict=False):
                    code.store(buffer, place, value)

    def _transform_filters(
        self, code: Code, number: Expr, first_row: int, filters: Buffer, stride: int
    ) -> None:
        """Some rows of points, of the slice with that number. Taps are [step, tap, column, kr]."""
        n, multiplier = self.algorithm.points, self.product.multiplier
        steps, width = self.product.depth // multiplier.kr, self.product.nr * multiplier.kr
        transform, step_length = self.algorithm.of_filter, TAPS**2 * width
        with self._rolled(code, steps) as step:
            start = code.let((number * steps + step) * step_length)
            for within, lanes in pieces(width, multiplier.chunk if self.has_vectors else 1):
                places = (start + tap * width + within for tap in range(TAPS**2))
                taps = [convert(load(self.weights, place, lanes), "int16") for place in places]
                columns = [_transformed(code, transform, taps[i::TAPS]) for i in range(TAPS)]
                rows = list(zip(*columns, strict=True))[first_row : first_row + ROWS_AT_ONCE]
                points = [value for row in rows for value in _transformed(code, transform, row)]
                for point, value in enumerate(points):
                    code.store(filters, point * stride + step * width + within, value)
            if self.has_vectors:
                # Each pass over this slice asks for its share of the next.
                share = dims.ceil_div(step_length, dims.ceil_div(n, ROWS_AT_ONCE))
                ahead = steps * step_length + first_row // ROWS_AT_ONCE * share
                for offset in range(0, share, _SHORTEST_LINE_BYTES):
                    _prefetch(code, self.weights, start + ahead + offset)

    def _store_patch(self, code: Code, sums: Place, panel: Expr, patch: Expr) -> None:
        algorithm, arithmetic = self.algorithm, self.product.multiplier.arithmetic
        n, m, nr, lanes = algorithm.points, algorithm.outputs, self.product.nr, arithmetic.lanes
        height, width = map(size, self.output_sizes)
        columns = Columns(self.columns, self.layer, nr, panel)
        batch, top, left = self._corner(code, patch)
        first_column = smaller(panel * nr, max(0, self.all_columns - nr))
        with self._rolled(code, smaller(m, height - top)) as row:
            vectors = []
            for within in range(0, nr, lanes):
                first = sums[1] + row * n * self.sum_stride + within
                scaled = [load(sums[0], first + i * self.sum_stride, lanes) for i in range(n)]
                if self.has_many_registers:
                    scaled = _transformed(code, algorithm.of_sums, scaled)
                bias = code.let(columns.load(BIAS, within, lanes))
                vectors.append([code.let(self._divided(value) + bias) for value in scaled[:m]])
            pixels = list(zip(*vectors, strict=True))
            pixel = (batch * height + top + row) * width + left
            start = code.let(pixel * self.all_columns + first_column)
            whole = Destination(self.output, start, self.all_columns, min(nr, self.all_columns))
            if self._has_whole_rows:
                store_tile(code, arithmetic, pixels, columns, whole)
                return
            for step, registers in enumerate(pixels):
                with code.when(left + step < width):
                    single = replace(whole, start=whole.place(step))
                    store_tile(code, arithmetic, [registers], columns, single)

    def _divided(self, value: Expr) -> Expr:
        """By the scale, which it is a multiple of."""
        value = convert(value * filled(self.algorithm.inverse, value), "int32")
        return value >> filled(self.algorithm.lost_bits, value)
