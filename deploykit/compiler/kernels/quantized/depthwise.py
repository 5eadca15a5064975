"""The loops of a quantized depthwise convolution, which reads its input in place.

A strip of neighbouring outputs shares its loads. With the zero point subtracted, padding adds
nothing: rows of it are skipped as the kernel runs, and strips at an edge have their own code.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from tvm import tirx

from deploykit.compiler.kernels.family import Routine, Work
from deploykit.compiler.kernels.gemm.tile_size import typical
from deploykit.compiler.kernels.quantized.layer import BIAS, Layer
from deploykit.compiler.kernels.quantized.prefetching import strip_prefetch
from deploykit.compiler.kernels.quantized.runs import Place, Runs
from deploykit.compiler.kernels.quantized.storing import Columns, Destination, store_tile
from deploykit.compiler.kernels.quantized.tiles.tile import Operand
from deploykit.compiler.microkernels.arithmetic import Arithmetic
from deploykit.compiler.microkernels.arm import Neon
from deploykit.compiler.microkernels.microkernel import MicroKernel
from deploykit.compiler.microkernels.neon.depthwise import (
    CHANNELS,
    WORKING,
    Depthwise,
    Reads,
    Strip,
    first_read,
    longest_strip,
)
from deploykit.compiler.target import Cpu
from deploykit.compiler.tir import dims, loops
from deploykit.compiler.tir.assembly import address
from deploykit.compiler.tir.code import Code, Register, index, load, pieces, size, smaller
from deploykit.compiler.tir.stages import Buffer, Expr
from deploykit.compiler.tuning.choices import Parameters, stored_as

WIDEST_WINDOW = 32
_LONGEST_STRIP = 8
_OPERATIONS_PER_PRODUCT = 2
# So few lines may not divide evenly among threads, which then share the channels too.
_FEW_LINES, _CORES = 12, 4

# With fewer outputs to a line, a tile's loop over the window's rows is mostly waiting.
_LEAST_ASSEMBLY_WIDTH = 3
_WIDEST_ASSEMBLY_WINDOW = 7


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
        return _Loops(self, buffers, cpu).build()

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
    window = layer.window[1].kernel
    is_wide = width >= _LEAST_ASSEMBLY_WIDTH and channels >= CHANNELS
    if isinstance(kernel.arithmetic, Neon) and is_wide and window <= _WIDEST_ASSEMBLY_WINDOW:
        longest = longest_strip(32 if cpu.registers > 16 else 16, window)
        strip = _even_strip(width, min(parameters.strip or longest, longest))
        layer = replace(layer, is_for_assembly=True)
        return QuantizedDepthwise(layer, kernel.arithmetic, CHANNELS, strip)
    room = (cpu.registers if lanes == 4 else kernel.registers or cpu.registers) * 5 // 8
    # Eight bytes or more are a whole load, and longer strips share more.
    usual = min(kernel.arithmetic.registers_per_load, 4 if lanes == 4 and room > 16 else 2)
    vectors = min(parameters.vectors or usual, channels // lanes)
    longest = parameters.strip or min(_LONGEST_STRIP, max(1, room // vectors))
    return QuantizedDepthwise(
        layer, kernel.arithmetic, vectors * lanes, _even_strip(width, longest)
    )


def _even_strip(width: int, longest: int) -> int:
    return int(dims.ceil_div(width, dims.ceil_div(width, longest)))


class _Loops:
    def __init__(self, kernel: QuantizedDepthwise, buffers: Sequence[Buffer], cpu: Cpu) -> None:
        self.layer, self.arithmetic, self.cpu = kernel.layer, kernel.arithmetic, cpu
        self.nr, self.strip = kernel.nr, kernel.strip
        self.source, self.weights, self.columns, self.output = buffers
        self.down, self.across = self.layer.window
        _, self.height, self.width, self.channels = _image_shape(self.source)
        self.batch, self.output_height, self.output_width, _ = _image_shape(self.output)
        self.panels = dims.ceil_div(self.channels, self.nr)
        self.row_bytes = self.down.dilation * self.width * self.channels
        """From one row of the window to the next."""

    def build(self) -> loops.Stmt:
        lines = [self.batch, self.output_height]
        taps = self.down.kernel * self.across.kernel
        work = dims.product([*lines, self.output_width, self.channels, taps])
        work = dims.plain(work * _OPERATIONS_PER_PRODUCT)
        count = dims.product(lines)
        is_uneven = dims.is_static(count) and count < _FEW_LINES and count % _CORES != 0
        shares = _CORES if is_uneven and self.panels % _CORES == 0 else 1
        shares = shares if loops.is_worth_sharing(work) else 1
        return loops.tasks([*lines, shares], work, lambda task: self._line(task, shares))

    def _line(self, task: list[Expr], shares: int) -> loops.Stmt:
        code = Code()
        batch, y, share = (code.let(index(each)) for each in task)
        top = code.let(y * self.down.stride - self.down.before)
        rows = self._rows_inside(code, top)
        line = (batch * size(self.height) + top) * (self.width * self.channels)
        line = code.let(line + rows[0] * self.row_bytes)
        target = (batch * size(self.output_height) + y) * (self.output_width * self.channels)
        target = code.let(target)
        panels = self.panels // shares
        first_panel = code.let(share * panels)

        def place_of(x: Expr, number: Expr) -> Place:
            panel = code.let(first_panel + number)
            channel = panel * self.nr
            if self.channels % self.nr:
                channel = smaller(channel, self.channels - self.nr)
            left = x * self.across.stride - self.across.before
            first_tap = (panel * self.down.kernel + rows[0]) * self.across.kernel
            start = code.let(target + x * self.channels + channel)
            return Place(
                Operand(self.source, code.let(line + left * self.channels + channel)),
                Operand(self.weights, code.let(first_tap * self.nr)),
                Columns(self.columns, self.layer, self.nr, panel),
                Destination(self.output, start, self.channels, self.nr),
            )

        for reads, alike in itertools.groupby(
            range(0, self.output_width, self.strip), self._reads_of
        ):
            first, *others = alike
            strips = 1 + len(others)
            if self.layer.is_for_assembly:
                self._in_runs(
                    code, reads, rows[1], (first, strips), (first_panel, panels), place_of
                )
                continue
            with code.loop(strips) as number, code.loop(panels) as panel:
                place = place_of(first + number * self.strip, panel)
                sums = self._sums(code, place, rows[1], reads)
                store_tile(code, self.arithmetic, sums, place.columns, place.destination)
        return code.finish()

    def _in_runs(
        self,
        code: Code,
        reads: Reads,
        rows: Expr,
        strips: tuple[int, int],
        panels: tuple[Expr, int],
        place_of: Callable[[Expr, Expr], Place],
    ) -> None:
        """`strips` are where the first starts, and how many are alike. So are `panels`."""
        first, count = strips
        strip = Strip(
            reads,
            self.down.kernel,
            self.across.kernel,
            pixel_bytes=self.channels,
            row_bytes=self.row_bytes,
            stride=self.across.stride,
            zero_point=self.layer.zero_point,
            is_signed=str(self.source.dtype) == "int8",
            may_lack_rows=self.down.is_padded,
            input_ahead=self._ahead(self.across.stride),
        )

        def operands_of(place: Place) -> dict[str, Expr]:
            pixel = address(self.source, place.lhs.start + first_read(reads) * self.channels)
            return {"input": pixel, "rows": rows, **dict.fromkeys(WORKING, 0)}

        runs = Runs(
            self.layer,
            self.arithmetic,
            self.cpu,
            len(reads),
            along_rows=panels[1] >= min(count, 3),
            template=lambda asm, run: Depthwise(asm, run, strip),
            operands_of=operands_of,
            sums_of=lambda place: self._sums(code, place, rows, reads),
            output_ahead=self._ahead(1),
        )
        if runs.along_rows:
            with code.loop(count) as number:
                x = code.let(first + number * self.strip)
                whole = smaller(panels[1], self.channels // self.nr - panels[0])
                runs.multiply(code, panels[1], lambda n: whole - n, lambda n: place_of(x, n))
        else:
            with code.loop(panels[1]) as panel:
                runs.multiply(
                    code,
                    count,
                    lambda n: count - n,
                    lambda n: place_of(first + n * self.strip, panel),
                )

    def _ahead(self, stride: int) -> int:
        image = typical(self.height) * self.width * self.channels
        return strip_prefetch(self.cpu, image, self.channels, self.strip * stride)

    def _rows_inside(self, code: Code, top: Expr) -> tuple[Expr, Expr]:
        """The first of the window's rows that is in the image, and how many are."""
        if not self.down.is_padded:
            return 0, self.down.kernel

        def rows_above(line: dims.Dim) -> Expr:
            distance = tirx.max(index(line) - top, index(0))
            return tirx.truncdiv(distance + (self.down.dilation - 1), index(self.down.dilation))

        first = code.let(rows_above(0))
        return first, code.let(smaller(rows_above(size(self.height)), self.down.kernel) - first)

    def _reads_of(self, x: int) -> Reads:
        axis = self.across
        left = x * axis.stride - axis.before

        def inside(output: int) -> tuple[tuple[int, int], ...]:
            distances = (output * axis.stride + tap * axis.dilation for tap in range(axis.kernel))
            return tuple((tap, d) for tap, d in enumerate(distances) if 0 <= left + d < self.width)

        return tuple(map(inside, range(min(self.strip, self.output_width - x))))

    def _sums(self, code: Code, place: Place, rows: Expr, reads: Reads) -> list[list[Expr]]:
        arithmetic, lanes, columns = self.arithmetic, self.arithmetic.lanes, place.columns
        bias = [code.let(columns.load(BIAS, first, lanes)) for first in range(0, self.nr, lanes)]
        sums = [[Register(code, vector) for vector in bias] for _ in reads]
        uses = sorted((d, output, tap) for output, taps in enumerate(reads) for tap, d in taps)
        with code.loop(rows) as row:
            line = place.lhs.start + row * self.row_bytes
            first_weight = place.rhs.start + row * (self.across.kernel * self.nr)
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
