"""Several columns' weights in one register, so that one activation times that gives each a product.

The products of a column add up in a field of the result. The lower fields start above zero, so that
none borrows from its neighbour, and all are emptied before one could overflow.

A few steps of packed weights stay in registers while every row of the block passes by. So packing
them costs little, and in memory they stay one byte each.
"""

import operator
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from tvm import tirx

from deploykit.compiler.building.values import Constant
from deploykit.compiler.kernels.quantized.scalar.method import Block, Method, RowSums, unsigned
from deploykit.compiler.kernels.quantized.tiles.tile import Operand
from deploykit.compiler.tir import dims
from deploykit.compiler.tir.code import Code, convert, load
from deploykit.compiler.tir.stages import Buffer, Expr

_BYTES = ("int8", "uint8")


@dataclass(frozen=True)
class Chunk:
    """Those steps whose weights are in registers together."""

    rows: Operand
    weights: Operand
    steps: int
    offset: int | None
    """For the first of a slice, what each lower field starts at. Others add to what is there."""


@dataclass(frozen=True)
class Fields(Method):
    """A word has a field for each column of a run."""

    held: int
    """Registers for weights."""

    bits: ClassVar[int]
    """From one field to the next."""
    word_type: ClassVar[str] = "int64"

    @property
    def words(self) -> int:
        return self.nr // self.run

    def longest_slice(self, dtype: str) -> int:
        """The steps that a field has room for, whatever the activations of `dtype` and weights."""
        least, most = _range_of_products(dtype)
        return ((1 << self.bits) - 1) // (most - least)

    def multiply(self, code: Code, block: Block, panel: Operand) -> RowSums:
        dtype = str(block.rows.buffer.dtype)
        length = _even_part(block.depth, self.longest_slice(dtype))
        offset = -length * _range_of_products(dtype)[0]
        earlier = (block.depth - 1) // length
        packed = code.array(block.most * self.words, self.word_type)
        totals = code.array(block.most * self.nr, "uint32") if earlier else None

        def sums_so_far(row: Expr, word: Expr) -> list[Expr]:
            sums = self._fields_of(code.let(load(packed, row * self.words + word)))
            if totals is None:
                return sums
            return list(map(operator.add, sums, self.stored_sums(totals)(row, word)))

        if totals is not None:
            block.clear(code, totals, self.nr)
            with code.loop(block.rolled(earlier)) as number:
                self._slice(code, block, panel, packed, number * length, length, offset)
                with code.loop(block.count * self.words) as word:
                    for field, total in enumerate(sums_so_far(0, word)):
                        code.store(totals, word * self.run + field, total)
        first = earlier * length
        self._slice(code, block, panel, packed, first, block.depth - first, offset)
        start_bits = int(np.array(self._start(offset), self.word_type).view(np.int64))
        starts = [offset] * (self.run - 1) + [start_bits >> ((self.run - 1) * self.bits)]
        surplus = [unsigned(start * (earlier + 1)) for start in starts]
        return lambda row, word: list(map(operator.sub, sums_so_far(row, word), surplus))

    def _slice(
        self,
        code: Code,
        block: Block,
        panel: Operand,
        packed: Buffer,
        first: Expr,
        length: int,
        offset: int,
    ) -> None:
        chunks = dims.ceil_div(length, self.held // self.words)
        steps = dims.ceil_div(length, chunks)
        opening = length - (chunks - 1) * steps

        def chunk(k: Expr, count: int, start: int | None) -> Chunk:
            rows = replace(block.rows, start=code.let(block.rows.start + k))
            return Chunk(
                rows, replace(panel, start=code.let(panel.start + k * self.nr)), count, start
            )

        self.add_chunk(code, block, chunk(first, opening, offset), packed)
        if chunks > 1:
            with code.loop(block.rolled(chunks - 1)) as number:
                later = chunk(first + opening + number * steps, steps, None)
                self.add_chunk(code, block, later, packed)

    def add_chunk(self, code: Code, block: Block, chunk: Chunk, packed: Buffer) -> None:
        rows, weights = chunk.rows, chunk.weights
        held = []
        for first in range(0, chunk.steps * self.nr, self.run):
            values = [load(weights.buffer, weights.start + first + i) for i in range(self.run)]
            held.append(code.let(self._packed([self._widened(block, each) for each in values])))
        with code.loop(block.count) as row:
            places = [row * self.words + word for word in range(self.words)]
            if chunk.offset is None:
                sums = [code.let(load(packed, place)) for place in places]
            else:
                sums = [self._constant(self._start(chunk.offset))] * self.words
            for k in range(chunk.steps):
                value = load(rows.buffer, rows.start + row * rows.stride + k)
                value = code.let(self._widened(block, value))
                factors = held[k * self.words : (k + 1) * self.words]
                sums = [code.let(value * w + each) for each, w in zip(sums, factors, strict=True)]
            for place, total in zip(places, sums, strict=True):
                code.store(packed, place, total)

    def _widened(self, block: Block, byte: Expr) -> Expr:
        return convert(byte, self.word_type)

    def _packed(self, weights: Sequence[Expr]) -> Expr:
        word, *others = weights
        for number, weight in enumerate(others, 1):
            word = weight * self._constant(1 << (number * self.bits)) + word
        return word

    def _start(self, offset: int) -> int:
        """The top field has room for a sign."""
        return sum(offset << (number * self.bits) for number in range(self.run - 1))

    def _constant(self, value: int) -> Expr:
        return tirx.const(value, self.word_type)

    def _fields_of(self, word: Expr) -> list[Expr]:
        whole = tirx.reinterpret("int64", word)
        shifts = (tirx.const(number * self.bits, "int64") for number in range(self.run))
        *lower, top = (convert(whole >> shift, "uint32") for shift in shifts)
        return [*(field & unsigned(2**self.bits - 1) for field in lower), top]

    @classmethod
    @abstractmethod
    def instructions(cls, words: int, steps: int) -> float:
        """An estimate, for one row of a chunk."""


class InLongIntegers(Fields):
    """For a 64-bit CPU."""

    run, bits = 3, 21

    @classmethod
    def instructions(cls, words: int, steps: int) -> float:
        return steps * (1 + 2 * words) + 2 * words + 3


class InDoubles(Fields):
    """For a 32-bit PowerPC, whose FPU is its only multiplier that adds and has room for two sums.

    Every value is a whole number below 2**53, so nothing is rounded. The sums stay between 2**52
    and 2**53, where the bits of a double are those of an integer. Bytes are converted by a table.
    """

    run, bits, word_type = 2, 26, "float64"

    @classmethod
    def instructions(cls, words: int, steps: int) -> float:
        return steps * (3 + words) + 2 * words + 3

    def constants(self) -> list[Constant]:
        codes = np.arange(256)
        return [Constant(codes.astype(dtype).astype(np.float32)) for dtype in _BYTES]

    def _widened(self, block: Block, byte: Expr) -> Expr:
        table = block.constants[_BYTES.index(str(byte.ty))]
        return convert(load(table, convert(tirx.reinterpret("uint8", byte), "int32")), "float64")

    def _start(self, offset: int) -> int:
        return 2**52 + (offset << self.bits) + offset


def _range_of_products(dtype: str) -> tuple[int, int]:
    limits = np.iinfo(dtype)
    corners = [value * weight for value in (limits.min, limits.max) for weight in (-128, 127)]
    return min(corners), max(corners)


def _even_part(total: int, longest: int) -> int:
    """The length of as few parts as cover the total, and as alike as they can be."""
    return int(dims.ceil_div(total, dims.ceil_div(total, longest)))
