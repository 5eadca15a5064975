"""How a CPU sums the products of int8 activations and low-bit codes, over a chunk of the depth.

Codes of 2 and 4 bits stay unsigned, so that a mask unpacks them. Each sum starts from its row's
offset, which is minus the middle code times the sum of the activations. It is then that of centred
codes, and over a chunk fits 16 bits: 32 * 127 * 8 < 2**15.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from tvm import tirx

from deploykit.compiler.kernels.low_bit.rounding import BIAS
from deploykit.compiler.microkernels import x86
from deploykit.compiler.microkernels.microkernel import MicroKernel
from deploykit.compiler.target import Cpu
from deploykit.compiler.tir.code import (
    Code,
    convert,
    filled,
    intrinsic,
    joined,
    load,
    shuffle,
    splat,
    split,
    vector_type,
)
from deploykit.compiler.tir.scalars import opaque
from deploykit.compiler.tir.stages import Buffer, Expr
from deploykit.frontend.low_bit import ROUNDER

CHUNKS = (32, 16)
"""A block is a whole number of one of these."""

_FIELD_BITS = 16


@dataclass(frozen=True)
class Dots(ABC):
    kernel: MicroKernel
    bits: int
    mr: int
    vectors: int
    """Registers of sums in a row of a tile."""
    rolled_depth: int
    """That of one iteration of a tile's loop. Were it unrolled, LLVM would take the rows one after
    another, and spill the codes of a whole chunk."""
    field_bits: ClassVar[int] = 8

    @property
    def columns(self) -> int:
        """Of one register of sums."""
        return self.kernel.nr

    @property
    def nr(self) -> int:
        return self.vectors * self.columns

    @property
    def lanes(self) -> int:
        """Of each vector that `finish` gives."""
        return self.columns

    @property
    def kr(self) -> int:
        return self.kernel.kr

    @property
    def word(self) -> str:
        """The type in which codes are stored."""
        return "int8"

    @property
    def activation(self) -> str:
        return "int8" if self.kernel.operands == "int8" else "int16"

    @property
    def is_signed(self) -> bool:
        """Whether codes are stored centred, and so need no offset."""
        return self.bits == 8

    @property
    def load_depth(self) -> int:
        """The activations of a row that one load takes."""
        return 16 if self.kernel.tile == "dot" else self.kernel.depth or self.kr

    @property
    def steps_per_field(self) -> int:
        return self.field_bits // self.bits

    @property
    def words_per_register(self) -> int:
        return self.columns * self.kr * self.field_bits // (8 * np.dtype(self.word).itemsize)

    def unpacked(self, words: Expr, step: int) -> Expr:
        """One step's codes, each in its field."""
        if self.bits == self.field_bits:
            return words
        unsigned = tirx.reinterpret("u" + str(words.ty), words)
        moved = unsigned >> filled(step * self.bits, unsigned)
        mask = self._in_each_field(2**self.bits - 1)
        return tirx.reinterpret(str(words.ty), moved & filled(mask, moved))

    def repeated(self, code: Code, activations: Expr, first: int) -> Expr:
        """One step of a row, for every column."""
        return self.kernel.arithmetic.repeated(code, activations, first, self.kr, self.columns)

    def row(self, code: Code, buffer: Buffer, place: Expr) -> list[Expr]:
        """Each step of one load."""
        loaded = code.let(load(buffer, place, self.load_depth))
        return [self.repeated(code, loaded, k) for k in range(0, self.load_depth, self.kr)]

    def start(self, offset: Expr) -> Expr:
        return splat(offset, self.columns)

    @abstractmethod
    def multiply_add(self, sums: Expr, activations: Expr, codes: Expr) -> Expr: ...

    def finish(self, code: Code, sums: Expr, offset: Expr) -> list[Expr]:
        """As floats, in the order of the columns. With BIAS, a subtraction converts them."""
        parts = self._widened(sums, offset)
        floats = [tirx.reinterpret(vector_type("float32", self.lanes), part) for part in parts]
        return [each - filled(ROUNDER, each) for each in floats]

    def _widened(self, sums: Expr, offset: Expr) -> list[Expr]:
        return split(sums, self.lanes) if self.lanes > 1 else [sums]

    def portable(self) -> "Dots":
        """Its twin, which reads the same packed codes and gives the same sums on any CPU."""
        plain = replace(self.kernel.portable(), nr=self.columns, kr=self.kr)
        if self.is_signed:
            plain = replace(plain, lhs="int8")
        return TableDots(plain, self.bits, self.mr, self.vectors, rolled_depth=self.kr)

    def _in_each_field(self, number: int) -> int:
        word_bits = 8 * np.dtype(self.word).itemsize
        return sum(number << shift for shift in range(0, word_bits, self.field_bits))


@dataclass(frozen=True)
class TableDots(Dots):
    """The micro-kernel's own instruction. If one side must be unsigned, the codes go there."""

    @property
    def _is_swapped(self) -> bool:
        return self.kernel.lhs == "uint8" and self.kernel.operands == "int8"

    @property
    def is_signed(self) -> bool:
        return self.bits == 8 and not self._is_swapped

    def multiply_add(self, sums: Expr, activations: Expr, codes: Expr) -> Expr:
        if self._is_swapped:
            unsigned = tirx.reinterpret("u" + str(codes.ty), codes)
            # A twin takes any types, but reads only the first column of its left side.
            pair = (unsigned, activations) if self.kernel.emit else (activations, unsigned)
            return self.kernel.multiply_add(sums, *pair)
        sides = (convert(side, self.kernel.operands) for side in (activations, codes))
        return self.kernel.multiply_add(sums, *sides)


@dataclass(frozen=True)
class Avx2Dots(Dots):
    """PMADDUBSW, which such small codes cannot saturate. Each column has two sums of 16 bits."""

    def start(self, offset: Expr) -> Expr:
        return splat(tirx.const(0, "int16"), 2 * self.columns)

    def multiply_add(self, sums: Expr, activations: Expr, codes: Expr) -> Expr:
        return sums + _pmaddubsw(codes, activations)

    def _widened(self, sums: Expr, offset: Expr) -> list[Expr]:
        return [x86.pmaddwd(splat(offset, self.columns), sums, filled(1, sums))]


@dataclass(frozen=True)
class Avx2ByteDots(Dots):
    """For codes of 8 bits. With their signs moved to the activations, a pair cannot saturate."""

    def multiply_add(self, sums: Expr, activations: Expr, codes: Expr) -> Expr:
        magnitudes, signed = (
            intrinsic("int8x32", "x86.avx2.psign.b", side, codes) for side in (codes, activations)
        )
        pairs = _pmaddubsw(magnitudes, signed)
        return x86.pmaddwd(sums, pairs, filled(1, pairs))


def _pmaddubsw(unsigned: Expr, signed: Expr) -> Expr:
    return intrinsic("int16x16", "x86.avx2.pmadd.ub.sw", unsigned, signed)


@dataclass(frozen=True)
class NeonDots(Dots):
    """SMLAL of each half of a register, without dot products. Each column has two sums of 16 bits.

    The products of 8-bit codes are widened at every step.
    """

    @property
    def columns(self) -> int:
        return 8

    @property
    def lanes(self) -> int:
        return 4

    @property
    def kr(self) -> int:
        return 2

    @property
    def load_depth(self) -> int:
        return 8 if self._is_64_bit else 2

    def repeated(self, code: Code, activations: Expr, first: int) -> Expr:
        pairs = tirx.reinterpret(vector_type("int16", self.load_depth // 2), activations)
        copies = shuffle([pairs], [first // 2] * 8) if self._is_64_bit else splat(pairs, 8)
        return tirx.reinterpret("int8x16", copies)

    def start(self, offset: Expr) -> Expr:
        return splat(offset, 8) if self.bits == 8 else splat(tirx.const(0, "int16"), 16)

    def multiply_add(self, sums: Expr, activations: Expr, codes: Expr) -> Expr:
        name = "aarch64.neon.smull" if self._is_64_bit else "arm.neon.vmulls"
        halves = zip(split(activations, 8), split(codes, 8), strict=True)
        products = [intrinsic("int16x8", name, *half) for half in halves]
        if self.bits == 8:
            return joined(list(map(self._add_pairs, split(sums, 4), products)))
        return joined([half + each for half, each in zip(split(sums, 8), products, strict=True)])

    def _widened(self, sums: Expr, offset: Expr) -> list[Expr]:
        if self.bits == 8:
            return super()._widened(sums, offset)
        return [self._add_pairs(splat(offset, 4), half) for half in split(sums, 8)]

    @property
    def _is_64_bit(self) -> bool:
        return "aarch64" in self.kernel.architectures

    def _add_pairs(self, totals: Expr, sums: Expr) -> Expr:
        if self._is_64_bit:
            return totals + intrinsic("int32x4", "aarch64.neon.saddlp", sums)
        return intrinsic("int32x4", "arm.neon.vpadals", totals, sums)


@dataclass(frozen=True)
class FieldDots(Dots):
    """One plain multiply for several columns, each in 16 bits of a word or of a vector."""

    register_bits: int
    field_bits: ClassVar[int] = _FIELD_BITS

    @property
    def _is_vector(self) -> bool:
        return self.kernel.nr > 1

    @property
    def columns(self) -> int:
        return self.register_bits // _FIELD_BITS

    @property
    def lanes(self) -> int:
        return self.kernel.nr

    @property
    def kr(self) -> int:
        return 1

    @property
    def word(self) -> str:
        return "int16" if self._is_vector else f"int{self.register_bits}"

    @property
    def activation(self) -> str:
        return "int16"

    def repeated(self, code: Code, activations: Expr, first: int) -> Expr:
        return splat(convert(activations, self.word), self.words_per_register)

    def start(self, offset: Expr) -> Expr:
        offset = opaque(offset - BIAS)
        if self._is_vector:
            return splat(convert(offset, "int16"), self.columns)
        # Each field but the highest is kept positive, so that it borrows nothing from the next.
        ones = self._in_each_field(1)
        return convert(offset, self.word) * ones + tirx.const(ones >> 16 << 15, self.word)

    def multiply_add(self, sums: Expr, activations: Expr, codes: Expr) -> Expr:
        return sums + activations * codes

    def finish(self, code: Code, sums: Expr, offset: Expr) -> list[Expr]:
        if self._is_vector:
            return split(code.let(convert(convert(sums, "int32"), "float32")), self.lanes)
        *lower, highest = (sums >> shift for shift in range(0, self.register_bits, _FIELD_BITS))
        fields = [*((field & 0xFFFF) - 2**15 for field in lower), highest]
        return [convert(convert(field, "int32"), "float32") for field in fields]

    def portable(self) -> Dots:
        return replace(self, kernel=self.kernel.portable())


def choose_dots(microkernels: Sequence[MicroKernel], cpu: Cpu, bits: int) -> Dots:
    """A row that takes bytes as they are goes before a wider one, which would unpack them twice."""
    rows = [row for row in microkernels if row.mr == 1]
    kernel = next((row for row in rows if row.operands == "int8"), rows[0])
    if kernel.tile == "saturating":
        kind = Avx2ByteDots if bits == 8 else Avx2Dots
        return kind(kernel, bits, mr=3, vectors=2, rolled_depth=8)
    if kernel.tile == "dot":
        return TableDots(kernel, bits, mr=4, vectors=2, rolled_depth=16)
    if kernel.tile == "pairs" and kernel.registers == 32:
        return NeonDots(kernel, bits, mr=3, vectors=2, rolled_depth=8)
    if kernel.tile == "pairs":
        return NeonDots(kernel, bits, mr=2, vectors=2, rolled_depth=4)
    if bits < 8 and (kernel.nr == 1 or kernel.kr == 1):
        register_bits = cpu.vector_bits if kernel.nr > 1 else cpu.word_bits
        return FieldDots(kernel, bits, mr=3, vectors=2, rolled_depth=4, register_bits=register_bits)
    return TableDots(kernel, bits, mr=3, vectors=2, rolled_depth=8)
