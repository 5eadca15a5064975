"""Tiles for rows of float32, which are not rounded. Each lane's word holds several signed codes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from tvm import tirx

from deploykit.compiler.kernels.low_bit.product import Packing, Panel, Tiles
from deploykit.compiler.target import Cpu
from deploykit.compiler.tir import loops
from deploykit.compiler.tir.code import Code, Register, convert, filled, load, shuffle, splat
from deploykit.compiler.tir.stages import Buffer, Expr

_WORD_BITS = 32


@dataclass(frozen=True)
class FloatTiles(Tiles):
    bits: int
    block: int
    lanes: int
    height: int
    vectors: int
    load_depth: int
    """The elements of a row that one load takes, where a multiply can name a lane."""

    @staticmethod
    def for_cpu(cpu: Cpu, bits: int, block: int) -> "FloatTiles":
        lanes = cpu.lanes("float32")
        vectors = 4 if cpu.registers > 16 else 2
        names_lanes = lanes > 1 and cpu.architecture.startswith("aarch64")
        height = 4 if names_lanes else min(6, max(2, (cpu.registers - 2) // vectors - 1))
        return FloatTiles(bits, block, lanes, height, vectors, lanes if names_lanes else 1)

    @property
    def mr(self) -> int:
        return self.height

    @property
    def nr(self) -> int:
        return self.vectors * self.lanes

    @property
    def packing(self) -> Packing:
        return Packing(kr=1, field_bits=_WORD_BITS, word="int32", is_signed=True)

    def portable(self) -> Self:
        return self

    @property
    def _steps(self) -> int:
        """In a word."""
        return _WORD_BITS // self.bits

    def unpack(self, code: Code, panel: Panel, depth: int) -> Buffer:
        declaration, unpacked = loops.scratch(depth * self.nr, "float32")
        code.add(declaration)
        with code.loop(depth // self.block) as block:
            scales, zeros = self._tables(code, panel, block)
            with code.loop(self.block // self._steps) as word:
                first = block * self.block + word * self._steps
                for step, codes in enumerate(self._centred(code, panel, first, zeros)):
                    for number, (each, scale) in enumerate(zip(codes, scales, strict=True)):
                        place = (first + step) * self.nr + number * self.lanes
                        code.store(unpacked, place, each * scale)
        return unpacked

    def tile(
        self, code: Code, rows: Sequence[Buffer], first: Expr, panel: Panel, unpacked: Buffer
    ) -> list[list[Expr]]:
        (source,), totals = rows, [self._zeros(code) for _ in range(self.mr)]
        depth = int(source.shape[1])
        with code.loop(depth // self.load_depth) as part:
            start = part * self.load_depth
            places = ((first + row) * depth + start for row in range(self.mr))
            values = [self._repeated(code, source, place, self.load_depth) for place in places]
            for step in range(self.load_depth):
                weights = self._vectors(code, unpacked, (start + step) * self.nr)
                for row, repeated in zip(totals, values, strict=True):
                    _multiply_add(row, [repeated[step]] * self.vectors, weights)
        return [[code.let(total.value) for total in row] for row in totals]

    def row(self, code: Code, rows: Sequence[Buffer], number: Expr, panel: Panel) -> list[Expr]:
        (source,), totals = rows, self._zeros(code)
        depth = int(source.shape[1])
        with code.loop(depth // self.block) as block:
            (scales, zeros), sums = self._tables(code, panel, block), self._zeros(code)
            with code.loop(self.block // self._steps) as word:
                first = block * self.block + word * self._steps
                values = self._repeated(code, source, number * depth + first, self._steps)
                steps = self._centred(code, panel, first, zeros)
                for value, codes in zip(values, steps, strict=True):
                    _multiply_add(sums, [value] * self.vectors, codes)
            _multiply_add(totals, [each.value for each in sums], scales)
        return [code.let(total.value) for total in totals]

    def _zeros(self, code: Code) -> list[Register]:
        nothing = splat(tirx.const(0, "float32"), self.lanes)
        return [Register(code, nothing) for _ in range(self.vectors)]

    def _vectors(self, code: Code, buffer: Buffer, place: Expr) -> list[Expr]:
        starts = range(0, self.nr, self.lanes)
        return [code.let(load(buffer, place + start, self.lanes)) for start in starts]

    def _repeated(self, code: Code, source: Buffer, place: Expr, count: int) -> list[Expr]:
        """So many elements, each in every lane."""
        if self.load_depth == 1:
            return [splat(load(source, place + k), self.lanes) for k in range(count)]
        starts = range(0, count, self.load_depth)
        loaded = [code.let(load(source, place + k, self.load_depth)) for k in starts]
        return [shuffle([each], [k] * self.lanes) for each in loaded for k in range(self.lanes)]

    def _tables(self, code: Code, panel: Panel, block: Expr) -> tuple[list[Expr], list[Expr]]:
        """A block's scales, and how far any zero points are from the middle code."""
        place = (panel.number * int(panel.scales.shape[1]) + block) * self.nr
        stored = [] if panel.zeros is None else self._vectors(code, panel.zeros, place)
        zeros = [convert(each, "float32") for each in stored]
        centred = [code.let(each - filled(2 ** (self.bits - 1), each)) for each in zeros]
        return self._vectors(code, panel.scales, place), centred

    def _centred(
        self, code: Code, panel: Panel, first: Expr, zeros: list[Expr]
    ) -> list[list[Expr]]:
        """A word's steps from `first` on: the codes less their zero points, as floats."""
        place = panel.number * int(panel.codes.shape[1]) + first // self._steps * self.nr
        words, steps = self._vectors(code, panel.codes, place), []
        for above in range(_WORD_BITS - self.bits, -1, -self.bits):
            raised = (word << filled(above, word) for word in words)
            codes = [convert(w >> filled(_WORD_BITS - self.bits, w), "float32") for w in raised]
            if zeros:
                codes = [each - zero for each, zero in zip(codes, zeros, strict=True)]
            steps.append(codes)
        return steps


def _multiply_add(totals: Sequence[Register], left: Sequence[Expr], right: Sequence[Expr]) -> None:
    for total, first, second in zip(totals, left, right, strict=True):
        total.set(total.value + first * second)
