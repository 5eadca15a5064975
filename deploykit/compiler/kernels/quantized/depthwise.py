"""The loops of a quantized depthwise convolution, which reads its input in place.

A strip of neighbouring outputs shares its loads. With the zero point subtracted, padding adds
nothing: rows of it are skipped as the kernel runs, and strips at an edge have their own code.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from tvm import tirx

from deploykit.compiler.kernels.family import Routine, Work
from deploykit.compiler.kernels.quantized.layer import BIAS, Layer
from deploykit.compiler.kernels.quantized.storing import Columns, Destination, store_tile
from deploykit.compiler.microkernels.arithmetic import Arithmetic
from deploykit.compiler.microkernels.microkernel import MicroKernel
from deploykit.compiler.target import Cpu
from deploykit.compiler.tir import dims, loops
from deploykit.compiler.tir.code import Code, Register, index, load, pieces, size, smaller
from deploykit.compiler.tir.stages import Buffer, Expr
from deploykit.compiler.tuning.choices import Parameters, stored_as

WIDEST_WINDOW = 32
_LONGEST_STRIP = 8
_PRODUCTS_PER_OPERATION = 4

_Reads = tuple[tuple[tuple[int, int], ...], ...]
"""For each output of a strip, its taps inside the image and how far along each reads."""


@dataclass(frozen=True)
class DepthwiseParameters(Parameters):
    vectors: int = stored_as("vectors")
    strip: int = stored_as("strip")


@dataclass(frozen=True)
class QuantizedDepthwise(Routine):
    """Its buffers are as a product's. The images are [batch, height, width, channels]."""

    name: ClassVar[str] = "quantized depthwise"
    layer: Layer
    arithmetic: Arithmetic
    nr: int
    """The channels of a panel."""
    strip: int

    def write(self, buffers: Sequence[Buffer], cpu: Cpu) -> loops.Stmt:
        return _Loops(self, buffers).build()

    def work(self, buffers: Sequence[Buffer]) -> Work:
        taps = dims.product(axis.kernel for axis in self.layer.window)
        return 2 * taps, [dims.plain(extent) for extent in buffers[-1].shape]

    def portable(self) -> Self:
        plain = Arithmetic(self.arithmetic.lanes, self.arithmetic.registers_per_load)
        return replace(self, arithmetic=plain)


def choose_depthwise(
    microkernels: list[MicroKernel],
    cpu: Cpu,
    parameters: DepthwiseParameters,
    layer: Layer,
    width: int,
) -> QuantizedDepthwise:
    """`width` is the output's."""
    channels = layer.groups
    kernel = next(row for row in microkernels if row.arithmetic.lanes <= channels)
    lanes = kernel.arithmetic.lanes
    room = (cpu.registers if lanes == 4 else kernel.registers or cpu.registers) * 5 // 8
    # Eight bytes or more are a whole load, and longer strips share more.
    usual = min(kernel.arithmetic.registers_per_load, 4 if lanes == 4 and room > 16 else 2)
    vectors = min(parameters.vectors or usual, channels // lanes)
    longest = parameters.strip or min(_LONGEST_STRIP, max(1, room // vectors))
    strip = dims.ceil_div(width, dims.ceil_div(width, longest))
    return QuantizedDepthwise(layer, kernel.arithmetic, vectors * lanes, strip)


class _Loops:
    def __init__(self, kernel: QuantizedDepthwise, buffers: Sequence[Buffer]) -> None:
        self.layer, self.arithmetic = kernel.layer, kernel.arithmetic
        self.nr, self.strip = kernel.nr, kernel.strip
        self.source, self.weights, self.columns, self.output = buffers
        self.down, self.across = self.layer.window
        _, self.height, self.width, self.channels = _image_shape(self.source)
        self.batch, self.output_height, self.output_width, _ = _image_shape(self.output)

    def build(self) -> loops.Stmt:
        lines = [self.batch, self.output_height]
        taps = self.down.kernel * self.across.kernel
        work = dims.product([*lines, self.output_width, self.channels, taps])
        return loops.tasks(lines, dims.plain(work // _PRODUCTS_PER_OPERATION), self._line)

    def _line(self, place: list[Expr]) -> loops.Stmt:
        code = Code()
        batch, y = (code.let(index(each)) for each in place)
        top = code.let(y * self.down.stride - self.down.before)
        rows = self._rows_inside(code, top)
        line = code.let((batch * size(self.height) + top) * (self.width * self.channels))
        target = (batch * size(self.output_height) + y) * (self.output_width * self.channels)
        target = code.let(target)
        lefts = range(0, self.output_width, self.strip)
        for reads, alike in itertools.groupby(lefts, self._reads_of):
            first, *others = alike
            panels = dims.ceil_div(self.channels, self.nr)
            with code.loop(1 + len(others)) as number, code.loop(panels) as panel:
                x = first + number * self.strip
                channel = panel * self.nr
                if self.channels % self.nr:
                    channel = smaller(channel, self.channels - self.nr)
                left = x * self.across.stride - self.across.before
                origin = code.let(line + left * self.channels + channel)
                columns = Columns(self.columns, self.layer, self.nr, panel)
                sums = self._sums(code, columns, origin, rows, reads)
                start = code.let(target + x * self.channels + channel)
                destination = Destination(self.output, start, self.channels, self.nr)
                store_tile(code, self.arithmetic, sums, columns, destination)
        return code.finish()

    def _rows_inside(self, code: Code, top: Expr) -> tuple[Expr, Expr]:
        """The first of the window's rows that is in the image, and how many are."""
        if not self.down.is_padded:
            return 0, self.down.kernel

        def rows_above(line: dims.Dim) -> Expr:
            distance = tirx.max(index(line) - top, index(0))
            return tirx.truncdiv(distance + (self.down.dilation - 1), index(self.down.dilation))

        first = code.let(rows_above(0))
        return first, code.let(smaller(rows_above(size(self.height)), self.down.kernel) - first)

    def _reads_of(self, x: int) -> _Reads:
        axis = self.across
        left = x * axis.stride - axis.before

        def inside(output: int) -> tuple[tuple[int, int], ...]:
            distances = (output * axis.stride + tap * axis.dilation for tap in range(axis.kernel))
            return tuple((tap, d) for tap, d in enumerate(distances) if 0 <= left + d < self.width)

        return tuple(map(inside, range(min(self.strip, self.output_width - x))))

    def _sums(
        self, code: Code, columns: Columns, origin: Expr, rows: tuple[Expr, Expr], reads: _Reads
    ) -> list[list[Expr]]:
        arithmetic, lanes = self.arithmetic, self.arithmetic.lanes
        bias = [code.let(columns.load(BIAS, first, lanes)) for first in range(0, self.nr, lanes)]
        sums = [[Register(code, vector) for vector in bias] for _ in reads]
        uses = sorted((d, output, tap) for output, taps in enumerate(reads) for tap, d in taps)
        with code.loop(rows[1]) as step:
            row = rows[0] + step
            line = origin + row * (self.down.dilation * self.width * self.channels)
            first_weight = (columns.panel * self.down.kernel + row) * self.across.kernel * self.nr
            for start, width in pieces(self.nr, arithmetic.load_lanes):
                weights: dict[int, list[Expr]] = {}
                for distance, users in itertools.groupby(uses, lambda use: use[0]):
                    values = load(self.source, line + distance * self.channels + start, width)
                    inputs = arithmetic.centred(code, values, self.layer.zero_point)
                    for _, output, tap in users:
                        if tap not in weights:
                            values = load(self.weights, first_weight + tap * self.nr + start, width)
                            weights[tap] = arithmetic.weights(code, values)
                        registers = sums[output][start // lanes :]
                        for total, *pair in zip(registers, inputs, weights[tap], strict=False):
                            total.set(arithmetic.multiply_add(total.value, *pair))
        return [[code.let(register.value) for register in output] for output in sums]


def _image_shape(buffer: Buffer) -> list[dims.Dim]:
    """A sequence is an image that is one pixel wide."""
    shape = [dims.plain(extent) for extent in buffer.shape]
    return shape if len(shape) == 4 else [*shape[:2], 1, shape[2]]
