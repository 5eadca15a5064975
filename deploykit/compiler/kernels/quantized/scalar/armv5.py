"""Loops for ARMv5TE, whose SMLAxy multiplies a half of one register by a half of another.

That takes one cycle, where a multiply of whole words takes two to four. So it is the loads that are
shared here, and not the multiplies. The loops are assembly because they need all 14 registers.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from deploykit.compiler.kernels.quantized.scalar.method import (
    Block,
    Method,
    RowSums,
    unrolled,
)
from deploykit.compiler.kernels.quantized.tiles.tile import Operand
from deploykit.compiler.tir.assembly import address, assembly
from deploykit.compiler.tir.code import Code, convert, index, load
from deploykit.compiler.tir.stages import Buffer, Expr

_LHS, _RHS = "r12", "lr"
# On the stack: where the sums go and where they end, the panel, and the end of a loop over steps.
_SUMS, _END, _PANEL, _LAST = (f"[sp, #{place}]" for place in range(0, 16, 4))
_LINE_BYTES = 32
_PREFETCH_BYTES = 128
_LONGEST_UNROLLED = 64
# Each tile then saves a load in each step, and widening takes about five instructions.
_LEAST_ROWS_TO_WIDEN_WEIGHTS = 24


def _tiles(
    code: Code,
    tile: Sequence[str],
    count: int,
    sums: Buffer,
    end: Expr,
    rows: Operand,
    panel: Operand,
) -> None:
    """Repeats the lines of a tile, which leave `count` sums from r4 on, and pass over its rows.

    It saves registers as a function does, since LLVM may keep a frame pointer in one.
    """
    lines = ["push {r4-r11, lr}", "push {r0-r3}", f"mov {_LHS}, r3", "1:", f"ldr {_RHS}, {_PANEL}"]
    lines += [*tile, f"ldr r0, {_SUMS}", f"ldr r1, {_END}", f"stmia r0!, {{r4-r{3 + count}}}"]
    lines += [f"str r0, {_SUMS}", "cmp r0, r1", "bne 1b", "add sp, sp, #16", "pop {r4-r11, lr}"]
    arguments = {
        "r0": address(sums, 0),
        "r1": address(sums, end),
        "r2": address(panel.buffer, panel.start),
        "r3": address(rows.buffer, rows.start),
    }
    assembly(code, lines, {}, [_LHS], arguments)


def _repeated(body: Callable[[int], list[str]], steps: int, most: int, each: int) -> list[str]:
    """So many steps, `most` in an iteration. Each step takes `each` bytes of weights."""
    iterations, rest = divmod(steps, most)
    if iterations < 2:
        return body(steps)
    distance = iterations * most * each
    # An immediate is one byte.
    parts = (distance & (0xFF << shift) for shift in range(0, 32, 8))
    first, *others = filter(None, parts)
    lines = [f"add r0, {_RHS}, #{first}", *(f"add r0, r0, #{part}" for part in others)]
    lines += [
        f"str r0, {_LAST}",
        "2:",
        *body(most),
        f"ldr r0, {_LAST}",
        f"cmp r0, {_RHS}",
        "bne 2b",
    ]
    return [*lines, *(body(rest) if rest else [])]


@dataclass(frozen=True)
class Halfwords(Method):
    """Four rows by two columns. The rows are widened and interleaved: one load gives all four."""

    is_big_endian: bool

    mr, arranged_type = 4, "int16"

    def arrange(self, code: Code, source: Operand, target: Buffer, row: Expr, depth: int) -> None:
        within = row & (self.mr - 1)
        first = code.let((row - within) * depth + within)
        for k in unrolled(code, depth):
            value = convert(load(source.buffer, source.start + k), "int16")
            code.store(target, first + k * self.mr, value)

    def multiply(self, code: Code, block: Block, panel: Operand) -> RowSums:
        sums = code.array(block.most * self.nr, "uint32")
        end = ((index(block.count) + (self.mr - 1)) & -self.mr) * self.nr
        is_widened = block.most >= _LEAST_ROWS_TO_WIDEN_WEIGHTS
        if is_widened:
            wider = code.array(block.depth * self.nr, "int16")
            for place in unrolled(code, block.depth * self.nr, 16, block.rolled):
                code.store(wider, place, convert(load(panel.buffer, panel.start + place), "int16"))
            panel = Operand(wider, 0)
        steps = self._steps_of_halfwords if is_widened else self._steps_of_bytes
        if block.depth <= _LONGEST_UNROLLED:
            tile = steps(block.depth, is_first=True)
        else:
            tile = [f"mov r{number}, #0" for number in range(4, 12)]
            tile += _repeated(steps, block.depth, 16, self.nr * (1 + is_widened))
        _tiles(code, tile, self.mr * self.nr, sums, end, block.rows, panel)
        return self.stored_sums(sums)

    def _steps_of_bytes(self, count: int, is_first: bool = False) -> list[str]:
        """Each weight is loaded while the other column is multiplied."""
        lines = [f"ldrsb r2, [{_RHS}], #1"]
        for step in range(count):
            lines += [f"ldrd r0, r1, [{_LHS}], #8", f"ldrsb r3, [{_RHS}], #1"]
            if step * self.nr % _LINE_BYTES == 0:
                lines.append(f"pld [{_RHS}, #{_PREFETCH_BYTES}]")
            lines += self._column(0, "r2", "b", is_first and not step)
            if step + 1 < count:
                lines.append(f"ldrsb r2, [{_RHS}], #1")
            lines += self._column(1, "r3", "b", is_first and not step)
        return lines

    def _steps_of_halfwords(self, count: int, is_first: bool = False) -> list[str]:
        """Both weights are loaded a step ahead."""
        lines = [f"ldr r2, [{_RHS}], #4"]
        for step in range(count):
            lines.append(f"ldrd r0, r1, [{_LHS}], #8")
            if step + 1 < count:
                lines.append(f"ldr r{3 - step % 2}, [{_RHS}], #4")
            for column, half in enumerate(_halves(self.is_big_endian)):
                lines += self._column(column, f"r{2 + step % 2}", half, is_first and not step)
        return lines

    def _column(self, column: int, weight: str, half: str, is_first: bool) -> list[str]:
        lines = []
        for row in range(self.mr):
            total = f"r{4 + row * self.nr + column}"
            rest = f"{_halves(self.is_big_endian)[row % 2]}{half} {total}, r{row // 2}, {weight}"
            lines.append(f"smul{rest}" if is_first else f"smla{rest}, {total}")
        return lines


@dataclass(frozen=True)
class MaskedWords(Method):
    """For few rows, which are widened. A mask takes two unsigned weights from a word of four."""

    is_big_endian: bool

    arranged_type, run = "int16", 4

    def arrange(self, code: Code, source: Operand, target: Buffer, row: Expr, depth: int) -> None:
        for k in unrolled(code, depth):
            value = convert(load(source.buffer, source.start + k), "int16")
            code.store(target, row * depth + k, value)

    def multiply(self, code: Code, block: Block, panel: Operand) -> RowSums:
        sums = code.array(block.most * self.nr, "uint32")
        tile = ["mov r11, #0xff", "orr r11, r11, #0xff0000"]
        tile += [f"mov r{4 + column}, #0" for column in range(self.nr)]
        tile += _repeated(self._steps, block.depth // 4, 8, 4 * self.nr)
        _tiles(code, tile, self.nr, sums, block.count * self.nr, block.rows, panel)
        return self.stored_sums(sums)

    def _steps(self, count: int) -> list[str]:
        """r0 and r1 hold four activations, and r2 and r3 two columns' weights."""
        lines = []
        for step in range(count):
            for column in range(0, self.nr, 2):
                lines.append(f"ldrd r2, r3, [{_RHS}], #8")
                if column == 0:
                    lines.append(f"ldrd r0, r1, [{_LHS}], #8")
                if 4 * (step * self.nr + column) % _LINE_BYTES == 0:
                    lines.append(f"pld [{_RHS}, #{_PREFETCH_BYTES}]")
                lines += [
                    *self._column("r2", f"r{4 + column}"),
                    *self._column("r3", f"r{5 + column}"),
                ]
        return lines

    def _column(self, weights: str, total: str) -> list[str]:
        lines = []
        for lowest, shift in enumerate(("", ", lsr #8")):
            lines.append(f"and r10, r11, {weights}{shift}")
            for byte, half in ((lowest, "b"), (lowest + 2, "t")):
                k = 3 - byte if self.is_big_endian else byte
                own = _halves(self.is_big_endian)[k % 2]
                lines.append(f"smla{own}{half} {total}, r{k // 2}, r10, {total}")
        return lines


def _halves(is_big_endian: bool) -> str:
    """Those of a word, in the order of their addresses."""
    return "tb" if is_big_endian else "bt"
