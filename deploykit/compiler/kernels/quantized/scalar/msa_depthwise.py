"""A depthwise convolution by MSA: one pixel's panel at a time, over the taps inside the image."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from tvm import tirx

from deploykit.compiler.kernels.family import Routine, Work
from deploykit.compiler.kernels.quantized.depthwise import QuantizedDepthwise
from deploykit.compiler.kernels.quantized.layer import BIAS, Layer, Taps
from deploykit.compiler.kernels.quantized.scalar import msa
from deploykit.compiler.kernels.quantized.scalar.rescaling import Run
from deploykit.compiler.kernels.quantized.storing import Columns, Destination, store_tile
from deploykit.compiler.kernels.quantized.tiles.tile import Operand
from deploykit.compiler.microkernels.arithmetic import Arithmetic
from deploykit.compiler.target import Cpu
from deploykit.compiler.tir import dims, loops
from deploykit.compiler.tir.assembly import address
from deploykit.compiler.tir.code import Code, Register, convert, index, load, size, smaller
from deploykit.compiler.tir.stages import Buffer, Expr

_HALVES = 8


@dataclass(frozen=True)
class MsaDepthwise(Routine):
    """Its buffers are those of `QuantizedDepthwise`."""

    name: ClassVar[str] = "quantized window"
    layer: Layer
    is_big_endian: bool
    is_portable: bool = False

    @property
    def nr(self) -> int:
        return msa.BYTES if self.layer.groups >= msa.BYTES else _HALVES

    def write(self, buffers: Sequence[Buffer], cpu: Cpu) -> loops.Stmt:
        return _Loops(self, buffers).build()

    def work(self, buffers: Sequence[Buffer]) -> Work:
        return QuantizedDepthwise(self.layer, Arithmetic(1), 1, 1).work(buffers)

    def portable(self) -> Self:
        return replace(self, is_portable=True)


@dataclass(frozen=True)
class _Inside:
    """Those taps of one axis that lie in the image."""

    first: Expr
    count: Expr
    """Not positive if there are none."""
    position: Expr
    """Of the first, in the image."""

    @staticmethod
    def of(code: Code, axis: Taps, output: Expr, extent: dims.Dim) -> "_Inside":
        start = code.let(index(output) * axis.stride - axis.before)
        if not axis.is_padded:
            return _Inside(index(0), index(axis.kernel), start)

        def taps_before(position: dims.Dim) -> Expr:
            distance = tirx.max(index(position) - start, index(0))
            return tirx.truncdiv(distance + (axis.dilation - 1), index(axis.dilation))

        first = code.let(taps_before(0))
        count = code.let(smaller(taps_before(size(extent)), axis.kernel) - first)
        return _Inside(first, count, code.let(start + first * axis.dilation))


class _Loops:
    def __init__(self, kernel: MsaDepthwise, buffers: Sequence[Buffer]) -> None:
        self.kernel, self.layer, self.nr = kernel, kernel.layer, kernel.nr
        self.source, self.weights, self.columns, self.output = buffers
        self.down, self.across = self.layer.window
        self.channels, self.count = self.layer.groups, min(self.nr, self.layer.groups)
        self.height = dims.plain(self.source.shape[1])
        self.batch, self.output_height = map(dims.plain, list(self.output.shape)[:2])
        # A sequence is an image that is one pixel wide.
        self.width, self.output_width = (
            int(buffer.shape[2]) if len(buffer.shape) == 4 else 1
            for buffer in (self.source, self.output)
        )
        self.row_step = self.down.dilation * self.width * self.channels
        self.tap_step = self.across.dilation * self.channels

    def build(self) -> loops.Stmt:
        lines = [self.batch, self.output_height]
        work = dims.product([*lines, self.output_width, self.channels, self.down.kernel])
        return loops.tasks(lines, dims.plain(work), self._line)

    def _line(self, place: list[Expr]) -> loops.Stmt:
        code = Code()
        batch, y = (code.let(index(each)) for each in place)
        rows = _Inside.of(code, self.down, y, self.height)
        line = code.let((batch * size(self.height) + rows.position) * self.width)
        target = code.let((batch * size(self.output_height) + y) * self.output_width)
        sums = code.array(self.nr, "int32")
        # So that LLVM, which takes assembly for one instruction, unrolls no loop.
        zero = code.let(Columns(self.columns, self.layer, self.nr, 0).is_slow >> 1)
        with code.loop(self.output_width + zero) as x:
            taps = _Inside.of(code, self.across, x, self.width)
            first_tap = code.let(rows.first * self.across.kernel + taps.first)
            with code.loop(dims.ceil_div(self.channels, self.nr) + zero) as panel:
                channel = code.let(smaller(panel * self.nr, self.channels - self.count))
                source = code.let((line + taps.position) * self.channels + channel)
                weights = (panel * (self.down.kernel * self.across.kernel) + first_tap) * self.nr
                add = self._add_plainly if self.kernel.is_portable else self._add
                add(code, sums, source, code.let(weights), rows.count, taps.count)
                start = code.let((target + x) * self.channels + channel)
                self._store(code, sums, panel, start, zero)
        return code.finish()

    def _add_plainly(
        self, code: Code, sums: Buffer, source: Expr, weights: Expr, rows: Expr, taps: Expr
    ) -> None:
        with code.loop(self.count) as lane:
            total = Register(code, index(0))
            with code.loop(rows) as row, code.loop(taps) as tap:
                value = load(self.source, source + row * self.row_step + tap * self.tap_step + lane)
                centred = convert(value, "int32") - self.layer.zero_point
                place = weights + (row * self.across.kernel + tap) * self.nr + lane
                total.set(total.value + centred * convert(load(self.weights, place), "int32"))
            code.store(sums, lane, total.value)

    def _add(
        self, code: Code, sums: Buffer, source: Expr, weights: Expr, rows: Expr, taps: Expr
    ) -> None:
        """DPADD adds two channels' products. A second, with one weight cleared, parts them."""
        halves, sign = range(self.nr // _HALVES), "s" if str(self.source.dtype) == "int8" else "u"
        lines = [f"ldi.w $w{n}, 0" for n in range(2 * len(halves))]
        lines += [f"ldi.b $w8, {self.layer.zero_point}", "ldi.w $w9, -1", "srli.w $w9, $w9, 16"]
        lines += ["blez %[rows], 3f", "blez %[taps], 3f", "1:", "move %[left], %[taps]"]
        lines += ["2:", *self._load_pixel()]
        for half in halves:
            lines += [f"ld.h $w{12 + half}, {msa.BYTES * half}(%[weights])"]
            lines += [f"ilv{'rl'[half]}.b $w{14 + half}, $w10, $w8"]
        for half in halves:
            values, factors = f"$w{14 + half}", f"$w{12 + half}"
            lines += [f"hsub_{sign}.h {values}, {values}, {values}", f"and.v $w11, {factors}, $w9"]
            lines += [f"dpadd_s.w $w{2 * half + 1}, {values}, {factors}"]
            lines += [f"dpadd_s.w $w{2 * half}, {values}, $w11"]
        lines += ["addiu %[left], %[left], -1", "addu %[source], %[source], %[step]"]
        lines += [f"addiu %[weights], %[weights], {2 * self.nr}", "bnez %[left], 2b"]
        lines += ["addiu %[rows], %[rows], -1", "addu %[source], %[source], %[next]"]
        lines += ["addu %[weights], %[weights], %[skipped]", "bnez %[rows], 1b", "3:"]
        for half in halves:
            even, both = f"$w{2 * half}", f"$w{2 * half + 1}"
            lines.append(f"subv.w {both}, {both}, {even}")
            for number, side in enumerate("rl", 2 * half):
                lines += [f"ilv{side}.w $w10, {both}, {even}"]
                lines += [f"st.w $w10, {msa.BYTES * number}(%[sums])"]
        operands = {
            "source": address(self.source, source),
            "weights": address(self.weights, weights),
            "sums": address(sums, 0),
            "rows": rows,
            "taps": taps,
            "step": self.tap_step,
            "next": self.row_step - taps * self.tap_step,
            "skipped": (self.across.kernel - taps) * (2 * self.nr),
            "left": 0,
            "spare": 0,
        }
        msa.run(code, lines, operands)

    def _load_pixel(self) -> list[str]:
        """Into w10, and no byte past the panel's."""
        if self.count == msa.BYTES:
            return ["ld.b $w10, 0(%[source])"]
        if self.count < _HALVES:
            loads = [
                (f"lbu %[spare], {n}(%[source])", f"insert.b $w10[{n}], %[spare]")
                for n in range(self.count)
            ]
            return [line for pair in loads for line in pair]
        lines = []
        for word in (0, 1):
            lines += [f"ulw %[spare], {4 * word}(%[source])", f"insert.w $w10[{word}], %[spare]"]
        return [*lines, "shf.b $w10, $w10, 27"] if self.kernel.is_big_endian else lines

    def _store(self, code: Code, sums: Buffer, panel: Expr, start: Expr, zero: Expr) -> None:
        columns = Columns(self.columns, self.layer, self.nr, panel)

        def one_by_one() -> None:
            with code.loop(self.count + zero) as lane:
                single = Run(self.columns, self.layer, 1, panel, self.nr, lane, columns.is_slow)
                total = code.let(load(sums, lane) + single.load(BIAS, 0))
                where = Destination(self.output, code.let(start + lane), self.channels, 1)
                store_tile(code, Arithmetic(1), [[total]], single, where)

        if self.kernel.is_portable:
            one_by_one()
            return
        with code.when(columns.is_slow < 1):
            destination = Destination(self.output, start, self.channels, self.count)
            msa.store_row(code, Operand(sums, 0), None, columns, destination)
        with code.otherwise():
            one_by_one()
