"""For few rows on a 64-bit CPU: three products, already added, from the upper half of a multiply.

A mask keeps bytes 1, 4 and 7 of a word of unsigned weights. Three activations lie in those places
in the other order, so their three products meet at bit 64. What lies below never carries that far,
and what lies above starts 24 bits higher.
"""

from dataclasses import dataclass

from tvm import tirx

from deploykit.compiler.kernels.quantized.scalar.method import (
    Block,
    Method,
    RowSums,
    unsigned,
)
from deploykit.compiler.kernels.quantized.tiles.tile import Operand
from deploykit.compiler.tir import dims
from deploykit.compiler.tir.code import Code, Register, convert, index, intrinsic, load, smaller
from deploykit.compiler.tir.stages import Buffer, Expr

_PLACES = (1, 4, 7)
# By how many bytes a word moves up, so that each of its eight comes to one of the places.
_MOVES = (0, 1, -1)
_FIELD_BITS = 24
_STEPS_PER_SLICE = (2**_FIELD_BITS - 1) // (8 * 255 * 255)


@dataclass(frozen=True)
class UpperHalves(Method):
    is_big_endian: bool

    arranged_type = "uint64"

    def arranged_length(self, depth: int) -> int:
        return depth // 8 * len(_MOVES)

    def arrange(self, code: Code, source: Operand, target: Buffer, row: Expr, depth: int) -> None:
        with code.loop(depth // 8) as step:
            for number, move in enumerate(_MOVES):
                word = unsigned(0, 64)
                for place in (each for each in _PLACES if each - move < 8):
                    k = 7 - (place - move) if self.is_big_endian else place - move
                    value = convert(load(source.buffer, source.start + 8 * step + k), "uint64")
                    word |= value << unsigned(64 - 8 * place, 64)
                first = row * self.arranged_length(depth) + step * len(_MOVES)
                code.store(target, first + number, word)

    def multiply(self, code: Code, block: Block, panel: Operand) -> RowSums:
        rows, steps = block.rows, block.depth // 8
        sums = code.array(block.most * self.nr, "uint32")
        # In words, so that TVM can tell that each load is aligned.
        first_word = code.let(index(panel.start) >> 3)
        block.clear(code, sums, self.nr)
        slices = dims.ceil_div(steps, _STEPS_PER_SLICE)
        with code.loop(block.count) as row, code.loop(slices) as number:
            first = code.let(number * _STEPS_PER_SLICE)
            totals = [Register(code, unsigned(0, 64)) for _ in range(self.nr)]
            with code.loop(smaller(_STEPS_PER_SLICE, steps - first)) as within:
                step = first + within
                start = rows.start + row * rows.stride + step * len(_MOVES)
                values = [code.let(load(rows.buffer, start + i)) for i in range(len(_MOVES))]
                for column, total in enumerate(totals):
                    place = 8 * (first_word + step * self.nr + column)
                    word = code.let(tirx.reinterpret("uint64", load(panel.buffer, place, 8)))
                    for value, move in zip(values, _MOVES, strict=True):
                        total.set(total.value + _upper_half(_masked(word, move), value))
            for column, total in enumerate(totals):
                field = convert(total.value, "uint32") & unsigned(2**_FIELD_BITS - 1)
                place = row * self.nr + column
                code.store(sums, place, load(sums, place) + field)
        return self.stored_sums(sums)


def _masked(word: Expr, move: int) -> Expr:
    bits = unsigned(8 * abs(move), 64)
    moved = word << bits if move > 0 else word >> bits
    return moved & unsigned(sum(0xFF << (8 * place) for place in _PLACES), 64)


def _upper_half(first: Expr, second: Expr) -> Expr:
    return intrinsic("uint64", "umul.fix", first, second, index(64))
