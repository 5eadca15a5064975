"""A depthwise convolution whose window slides along each line, in registers.

One channel's weights and factors stay in registers for a band of lines, and each input is loaded
once for a line. With the zero point subtracted, padding adds nothing. So columns outside the image
are left out. A line whose window has rows outside is a band of its own: its window is moved inside,
and its weights the other way, with zeros after them.
"""

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from tvm import tirx

from deploykit.compiler.kernels.family import Routine, Work
from deploykit.compiler.kernels.quantized.depthwise import QuantizedDepthwise
from deploykit.compiler.kernels.quantized.layer import BIAS, Layer, Taps
from deploykit.compiler.kernels.quantized.scalar.rescaling import Run
from deploykit.compiler.kernels.quantized.storing import Columns, Destination, store_tile
from deploykit.compiler.microkernels.arithmetic import Arithmetic
from deploykit.compiler.target import Cpu
from deploykit.compiler.tir import dims, loops
from deploykit.compiler.tir.assembly import pure_assembly
from deploykit.compiler.tir.code import Code, Register, convert, index, load, smaller
from deploykit.compiler.tir.rounding import wide
from deploykit.compiler.tir.stages import Buffer, Expr

_LEAST_BANDS = 4
_FIELD_BITS = 21
_TOP_FIELD = 64 - _FIELD_BITS

Pairs = Sequence[tuple[Expr, Expr]]


@dataclass(frozen=True)
class Window(ABC):
    """How a column of the window is held, and how its products are summed."""

    most_taps: ClassVar[int] = 9
    """With more, the inputs and the weights would not fit the registers."""
    most_held: ClassVar[int] = 16
    """The inputs that one sum takes. It frees registers for those that are loaded next."""

    def inputs(self, values: Sequence[Expr], zero_point: int) -> list[Expr]:
        """From a column's bytes, from the top down."""
        return [convert(value, "int32") - zero_point for value in values]

    def weights(self, values: Sequence[Expr]) -> list[Expr]:
        return list(values)

    @abstractmethod
    def total(self, code: Code, bias: Expr, pairs: Pairs) -> Expr: ...


class PlainWindow(Window):
    def total(self, code: Code, bias: Expr, pairs: Pairs) -> Expr:
        return functools.reduce(operator.add, (value * weight for value, weight in pairs), bias)


class MaddWindow(Window):
    """For MIPS32, where LLVM would take a MUL and an ADDU for each MADD."""

    most_held = 6

    def total(self, code: Code, bias: Expr, pairs: Pairs) -> Expr:
        products = (f"madd ${2 * i + 2}, ${2 * i + 3}" for i in range(len(pairs)))
        arguments = [bias, *(factor for pair in pairs for factor in pair)]
        return pure_assembly(code, ["mtlo $1", *products, "mflo $0"], arguments, ["hi", "lo"])


class PackedWindow(Window):
    """For 64 bits: three inputs, times three weights in the other order, meet in the top field.

    The weights start at bit 1, so that any higher field falls off the end. A field's 21 bits
    hold 16 products of 255 by 255, with their sign.
    """

    most_taps = 16

    def inputs(self, values: Sequence[Expr], zero_point: int) -> list[Expr]:
        words = []
        for first in range(0, len(values), 3):
            three = values[first : first + 3]
            shifts = [number * _FIELD_BITS for number in range(len(three))]
            words.append(_packed(three, shifts) - wide(sum(zero_point << s for s in shifts)))
        return words

    def weights(self, values: Sequence[Expr]) -> list[Expr]:
        shifts = (_TOP_FIELD, _TOP_FIELD - _FIELD_BITS, 1)
        return [_packed(values[first : first + 3], shifts) for first in range(0, len(values), 3)]

    def total(self, code: Code, bias: Expr, pairs: Pairs) -> Expr:
        # Unsigned, since the products' upper fields fall off the end.
        products = (convert(value, "uint64") * convert(weight, "uint64") for value, weight in pairs)
        half = tirx.const(2 ** (_TOP_FIELD - 1), "uint64")
        whole = code.let(convert(functools.reduce(operator.add, products, half), "int64"))
        return convert(whole >> wide(_TOP_FIELD), "int32") + bias


def _packed(values: Sequence[Expr], shifts: Sequence[int]) -> Expr:
    terms = (convert(v, "int64") * wide(1 << s) for v, s in zip(values, shifts, strict=False))
    return functools.reduce(operator.add, terms)


def suits_window(window: Window, layer: Layer, sizes: Sequence[dims.Dim]) -> bool:
    """`sizes` are the input's height and width."""
    down, across = layer.window
    fits = down.kernel * across.kernel <= window.most_taps and max(down.kernel, across.kernel) <= 5
    is_dense = down.dilation == across.dilation == 1 and across.kernel > 1
    return fits and is_dense and dims.is_static(*sizes) and sizes[0] >= down.kernel


@dataclass(frozen=True)
class SlidingDepthwise(Routine):
    """Its buffers are those of `QuantizedDepthwise`, with panels of one channel."""

    name: ClassVar[str] = "quantized window"
    nr: ClassVar[int] = 1
    layer: Layer
    arithmetic: Arithmetic
    window: Window

    def write(self, buffers: Sequence[Buffer], cpu: Cpu) -> loops.Stmt:
        return _Loops(self, buffers, cpu).build()

    def work(self, buffers: Sequence[Buffer]) -> Work:
        return QuantizedDepthwise(self.layer, self.arithmetic, 1, 1).work(buffers)

    def portable(self) -> Self:
        return replace(self, arithmetic=Arithmetic(1), window=PlainWindow())


@dataclass(frozen=True)
class _WeightRow:
    """What a row of the window is multiplied by."""

    start: Expr
    mask: Expr
    """0 if it is nothing, and otherwise all ones."""


def _interior(axis: Taps, size: int, outputs: int) -> range:
    """The outputs whose windows lie wholly inside."""
    first = min(outputs, dims.ceil_div(axis.before, axis.stride))
    end = (size + axis.before - axis.reach) // axis.stride + 1
    return range(first, max(first, min(outputs, end)))


class _Loops:
    def __init__(self, kernel: SlidingDepthwise, buffers: Sequence[Buffer], cpu: Cpu) -> None:
        self.layer, self.arithmetic, self.window = kernel.layer, kernel.arithmetic, kernel.window
        self.source, self.weights, self.columns, self.output = buffers
        self.down, self.across = self.layer.window
        self.height, self.width, self.channels = map(int, list(self.source.shape)[1:])
        self.output_height, self.output_width = map(int, list(self.output.shape)[1:3])
        self.inner = _interior(self.down, self.height, self.output_height)
        # Each channel passes over the band again.
        fitting = cpu.l1_bytes // 2 // (self.width * self.channels * (self.down.stride + 1))
        lines = max(1, min(fitting, dims.ceil_div(self.output_height, _LEAST_BANDS)))
        self.bands = dims.ceil_div(len(self.inner), lines)
        self.band_lines = dims.ceil_div(len(self.inner), max(1, self.bands))

    def build(self) -> loops.Stmt:
        tasks = self.bands + self.output_height - len(self.inner)
        taps = self.down.kernel * self.across.kernel
        work = dims.product([*map(dims.plain, self.output.shape), taps])
        return loops.tasks([dims.plain(self.output.shape[0]), tasks], dims.plain(work), self._band)

    def _lines_of(self, code: Code, task: Expr) -> tuple[Expr, Expr]:
        """The first and the count. The inner bands come first, and then each other line."""
        edge = task - self.bands
        single = tirx.Select(edge < self.inner.start, edge, edge + len(self.inner))
        first = self.inner.start + task * self.band_lines
        count = smaller(self.band_lines, self.inner.stop - first)
        is_inner = task < self.bands
        return (
            code.let(tirx.Select(is_inner, first, single)),
            code.let(tirx.Select(is_inner, count, index(1))),
        )

    def _band(self, place: list[Expr]) -> loops.Stmt:
        code = Code()
        batch, task = (code.let(index(each)) for each in place)
        first, count = self._lines_of(code, task)
        top = code.let(first * self.down.stride - self.down.before)
        line_bytes, output_bytes = self.width * self.channels, self.output_width * self.channels
        inside = code.let(tirx.max(smaller(top, self.height - self.down.kernel), index(0)))
        start = code.let((batch * self.height + inside) * line_bytes)
        target = code.let((batch * self.output_height + first) * output_bytes)
        rows = []
        for row in range(self.down.kernel):
            wanted = row + inside - top if self.down.is_padded else index(row)
            tap = code.let(tirx.max(smaller(wanted, self.down.kernel - 1), index(0)))
            mask = -convert(tirx.EQ(tap, wanted), "int32")
            rows.append(_WeightRow(code.let(tap * self.across.kernel), code.let(mask)))

        def lines_of(channel: Expr, number: Expr) -> tuple[Expr, Expr]:
            source = start + number * (self.down.stride * line_bytes)
            return code.let(source + channel), code.let(target + number * output_bytes + channel)

        with code.loop(self.channels) as channel:
            columns = Columns(self.columns, self.layer, 1, channel)
            with code.when(columns.is_slow < 1):
                quick = Run(self.columns, self.layer, 1, channel, nr=1, first=0, flag=index(0))
                weights = []
                for x in range(self.across.kernel):
                    column = [code.let(each) for each in self._weights(channel, x, rows)]
                    weights.append([code.let(each) for each in self.window.weights(column)])
                with code.loop(count) as number:
                    self._slide(code, quick, weights, *lines_of(channel, number))
            with code.otherwise(), code.loop(count) as number:
                self._one_by_one(code, columns, rows, *lines_of(channel, number))
        return code.finish()

    def _weights(self, channel: Expr, x: Expr, rows: Sequence[_WeightRow]) -> list[Expr]:
        """Those of one column of the window."""
        first = channel * (self.down.kernel * self.across.kernel) + x
        return [convert(load(self.weights, first + row.start), "int32") & row.mask for row in rows]

    def _inputs(self, source: Expr, x: Expr) -> list[Expr]:
        rows = range(self.down.kernel)
        return [load(self.source, source + (row * self.width + x) * self.channels) for row in rows]

    def _slide(
        self,
        code: Code,
        columns: Columns,
        weights: Sequence[Sequence[Expr]],
        source: Expr,
        target: Expr,
    ) -> None:
        axis, bias = self.across, code.let(columns.load(BIAS, 0))
        held: dict[int, list[Expr]] = {}

        def column_at(x: int, moved: Expr) -> list[Expr]:
            if x not in held:
                values = self._inputs(source, x + moved * axis.stride)
                held[x] = list(map(code.let, self.window.inputs(values, self.layer.zero_point)))
            return held[x]

        def output(number: int, moved: Expr = 0) -> None:
            left, total = number * axis.stride - axis.before, bias
            inside = [x for x in range(left, left + axis.kernel) if 0 <= x < self.width]
            at_once = self.window.most_held // self.down.kernel
            for first in range(0, len(inside), at_once):
                pairs: list[tuple[Expr, Expr]] = []
                for x in inside[first : first + at_once]:
                    pairs += zip(column_at(x, moved), weights[x - left], strict=True)
                total = code.let(self.window.total(code, total, pairs))
            self._store(code, total, columns, target + (number + moved) * self.channels)

        # After so many outputs, every column is back in its first register.
        inner, turn = _interior(axis, self.width, self.output_width), axis.kernel
        turns = len(inner) // turn if len(inner) >= 2 * turn else 0
        for number in range(inner.start):
            output(number)
        if turns:
            left = inner.start * axis.stride - axis.before
            shared = range(left, left + axis.kernel - axis.stride)
            carried = {x: [Register(code, each) for each in column_at(x, 0)] for x in shared}
            with code.loop(turns) as iteration:
                held = {x: [code.let(each.value) for each in carried[x]] for x in shared}
                for number in inner[:turn]:
                    output(number, iteration * turn)
                for x in shared:
                    for register, value in zip(
                        carried[x], held[x + turn * axis.stride], strict=True
                    ):
                        register.set(value)
            distance = turns * turn * axis.stride
            held = {x + distance: [each.value for each in carried[x]] for x in shared}
        for number in range(inner.start + turns * turn, self.output_width):
            output(number)

    def _one_by_one(
        self,
        code: Code,
        columns: Columns,
        rows: Sequence[_WeightRow],
        source: Expr,
        target: Expr,
    ) -> None:
        """For a channel that needs 64 bits to requantize. LLVM cannot tell that `one` is 1."""
        axis, plain, one = self.across, PlainWindow(), code.let(columns.is_slow)
        with code.loop(one * self.output_width) as number:
            total = Register(code, columns.load(BIAS, 0))
            with code.loop(one * axis.kernel) as tap:
                x = code.let(number * axis.stride - axis.before + tap)
                with code.when(tirx.all(x >= 0, x < self.width)):
                    inputs = plain.inputs(self._inputs(source, x), self.layer.zero_point)
                    pairs = zip(inputs, self._weights(columns.panel, tap, rows), strict=True)
                    total.set(plain.total(code, total.value, list(pairs)))
            self._store(code, total.value, columns, target + number * self.channels)

    def _store(self, code: Code, total: Expr, columns: Columns, place: Expr) -> None:
        destination = Destination(self.output, code.let(place), self.channels, 1)
        store_tile(code, self.arithmetic, [[code.let(total)]], columns, destination)
