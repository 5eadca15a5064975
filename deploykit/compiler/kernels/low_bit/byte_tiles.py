"""Tiles for rows of int8. Each chunk of the depth is summed in integers, and then scaled."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from tvm import tirx

from deploykit.compiler.kernels.low_bit.dots import Dots
from deploykit.compiler.kernels.low_bit.product import Packing, Panel, Tiles
from deploykit.compiler.kernels.low_bit.rounding import BIAS
from deploykit.compiler.tir import loops
from deploykit.compiler.tir.assembly import keep_rolled
from deploykit.compiler.tir.code import Code, Register, convert, filled, index, load, splat
from deploykit.compiler.tir.stages import Buffer, Expr

_LINE_BYTES = 64
# A token reads each weight once, from memory. This covers that latency at full speed.
_BYTES_AHEAD = 4096

Steps = Callable[[Expr, int], list[list[Expr]]]
"""Given a first step and a count, the registers of codes for each."""


@dataclass(frozen=True)
class ByteTiles(Tiles):
    """Their rows are the three results of `BlockRounding`."""

    dots: Dots
    block: int
    chunk: int

    @property
    def mr(self) -> int:
        return self.dots.mr

    @property
    def nr(self) -> int:
        return self.dots.nr

    @property
    def packing(self) -> Packing:
        return Packing(self.dots.kr, self.dots.field_bits, self.dots.word, self.dots.is_signed)

    def portable(self) -> Self:
        return replace(self, dots=self.dots.portable())

    @property
    def _step_words(self) -> int:
        """Those that hold one step of a panel or, while it is packed, several."""
        return self.dots.vectors * self.dots.words_per_register

    def unpack(self, code: Code, panel: Panel, depth: int) -> Buffer:
        dots, steps = self.dots, self.chunk // self.dots.kr
        declaration, unpacked = loops.scratch(depth // dots.kr * self._step_words, dots.word)
        code.add(declaration)
        with code.loop(depth // self.chunk) as chunk:
            self._prefetch(code, panel, chunk)
            with code.loop(steps // dots.steps_per_field) as group:
                first = chunk * steps + group * dots.steps_per_field
                registers = self._packed_steps(code, panel, first, dots.steps_per_field)
                for number, codes in enumerate(each for step in registers for each in step):
                    place = first * self._step_words + number * dots.words_per_register
                    code.store(unpacked, place, codes)
        return unpacked

    def tile(
        self, code: Code, rows: Sequence[Buffer], first: Expr, panel: Panel, unpacked: Buffer
    ) -> list[list[Expr]]:
        def steps(start: Expr, count: int) -> list[list[Expr]]:
            places = ((start + step) * self._step_words for step in range(count))
            return [self._loads(unpacked, place) for place in places]

        return self._multiply(code, rows, [first + n for n in range(self.mr)], panel, steps)

    def row(self, code: Code, rows: Sequence[Buffer], number: Expr, panel: Panel) -> list[Expr]:
        def steps(start: Expr, count: int) -> list[list[Expr]]:
            return self._packed_steps(code, panel, start, count)

        return self._multiply(code, rows, [number], panel, steps, is_packed=True)[0]

    def _loads(self, buffer: Buffer, place: Expr) -> list[Expr]:
        length = self.dots.words_per_register
        return [load(buffer, place + n, length) for n in range(0, self._step_words, length)]

    def _packed_steps(self, code: Code, panel: Panel, first: Expr, count: int) -> list[list[Expr]]:
        per_field, steps = self.dots.steps_per_field, []
        start = panel.number * int(panel.codes.shape[1])
        for group in range(count // per_field):
            place = start + (first // per_field + group) * self._step_words
            words = [code.let(each) for each in self._loads(panel.codes, place)]
            for step in range(per_field):
                steps.append([self.dots.unpacked(each, step) for each in words])
        return steps

    def _prefetch(self, code: Code, panel: Panel, chunk: Expr) -> None:
        """The next panel follows this one, so it is asked for too."""
        if self.dots.lanes == 1:
            return
        chunk_bytes = self.chunk * self.nr * self.dots.bits // 8
        word_bytes = panel.codes.dtype.bits // 8
        start = panel.number * int(panel.codes.shape[1]) + chunk * (chunk_bytes // word_bytes)
        for byte in range(0, chunk_bytes, _LINE_BYTES):
            ahead = (_BYTES_AHEAD + byte) // word_bytes
            code.add(loops.prefetch(load(panel.codes, start), ahead, level=1))
        ahead = _BYTES_AHEAD * self.nr // chunk_bytes
        code.add(loops.prefetch(load(panel.scales, self._column(panel, chunk)), ahead, level=1))

    def _column(self, panel: Panel, chunk: Expr) -> Expr:
        """Where a chunk's scales start, and its zero points."""
        block = chunk // (self.block // self.chunk)
        return (panel.number * int(panel.scales.shape[1]) + block) * self.nr

    def _multiply(
        self,
        code: Code,
        rows: Sequence[Buffer],
        numbers: Sequence[Expr],
        panel: Panel,
        steps: Steps,
        is_packed: bool = False,
    ) -> list[list[Expr]]:
        integers, row_scales, row_offsets = rows
        dots, lanes, chunks = self.dots, self.dots.lanes, int(row_scales.shape[1])
        nothing, starts = splat(tirx.const(0, "float32"), lanes), range(0, self.nr, lanes)
        totals = [[Register(code, nothing) for _ in starts] for _ in numbers]
        with code.loop(chunks) as chunk:
            if is_packed:
                self._prefetch(code, panel, chunk)
            places = [number * chunks + chunk for number in numbers]
            offsets = [index(BIAS) if dots.is_signed else load(row_offsets, p) for p in places]
            sums = self._sums(code, integers, places, offsets, chunk, steps, is_packed)
            column = self._column(panel, chunk)
            scales = [code.let(load(panel.scales, column + start, lanes)) for start in starts]
            shares = self._shares_of_offset(code, panel, column)
            for place, offset, registers, row in zip(places, offsets, sums, totals, strict=True):
                scale = splat(load(row_scales, place), lanes)
                parts = [part for each in registers for part in dots.finish(code, each, offset)]
                for number, (value, total) in enumerate(zip(parts, row, strict=True)):
                    if shares:
                        whole = convert(load(row_offsets, place) - BIAS, "float32")
                        value += shares[number] * splat(whole, lanes)
                    total.set(total.value + value * (scale * scales[number]))
        return [[code.let(total.value) for total in row] for row in totals]

    def _shares_of_offset(self, code: Code, panel: Panel, column: Expr) -> list[Expr]:
        """How much more of a row's offset each column takes, for its own zero point."""
        if panel.zeros is None:
            return []
        lanes, shares = self.dots.lanes, []
        for start in range(0, self.nr, lanes):
            zeros = convert(load(panel.zeros, column + start, lanes), "float32")
            ratios = zeros * filled(2.0 ** (1 - self.dots.bits), zeros)
            shares.append(code.let(ratios - filled(1, ratios)))
        return shares

    def _sums(
        self,
        code: Code,
        integers: Buffer,
        places: Sequence[Expr],
        offsets: Sequence[Expr],
        chunk: Expr,
        steps: Steps,
        is_packed: bool,
    ) -> list[list[Expr]]:
        """Of one chunk of each row."""
        dots = self.dots
        sums = [[Register(code, dots.start(o)) for _ in range(dots.vectors)] for o in offsets]
        depth = max(dots.load_depth, dots.kr * dots.steps_per_field if is_packed else 0)
        depth = min(max(depth, dots.rolled_depth), self.chunk)
        with code.loop(self.chunk // depth) as part:
            if not is_packed:
                keep_rolled(code)
            first = chunk * (self.chunk // dots.kr) + part * (depth // dots.kr)
            activations = [
                [
                    step
                    for k in range(0, depth, dots.load_depth)
                    for step in dots.row(code, integers, place * self.chunk + part * depth + k)
                ]
                for place in places
            ]
            for step, registers in enumerate(steps(first, depth // dots.kr)):
                codes = [code.let(each) for each in registers]
                for row, totals in zip(activations, sums, strict=True):
                    repeated = code.let(row[step])
                    for total, each in zip(totals, codes, strict=True):
                        total.set(dots.multiply_add(total.value, repeated, each))
        return [[code.let(total.value) for total in row] for row in sums]
