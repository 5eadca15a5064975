"""Micro-kernels for x86."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx

from deploykit.compiler.microkernels.arithmetic import Arithmetic, clamped
from deploykit.compiler.microkernels.requantization import Requantization
from deploykit.compiler.tir.code import (
    Code,
    convert,
    filled,
    intrinsic,
    lanes_of,
    shuffle,
    splat,
    split,
    vector_type,
)
from deploykit.compiler.tir.stages import Expr

# By the number of int32 in a register.
_PMADDWD = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}
_PACK = {4: "sse2.{}.128", 8: "avx2.{}", 16: "avx512.{}.512"}


@dataclass(frozen=True)
class X86(Arithmetic):
    @property
    def feature(self) -> str | None:
        return "avx512bw" if self.lanes == 16 else None

    def repeated(self, code: Code, lhs: Expr, first: int, count: int, times: int) -> Expr:
        """As one word, which a load can broadcast."""
        word = tirx.reinterpret("int32", shuffle([lhs], range(first, first + count)))
        return tirx.reinterpret(vector_type(f"int{32 // count}", count * times), splat(word, times))

    def weights(self, code: Code, values: Expr) -> list[Expr]:
        """With an upper half of zeros, by which PMADDWD multiplies the other factor's sign."""
        unsigned = tirx.reinterpret(vector_type("uint16", lanes_of(values)), values)
        return split(code.let(convert(unsigned, "int32")), self.lanes)

    def multiply_add(self, accumulators: Expr, lhs: Expr, rhs: Expr) -> Expr:
        halves = vector_type("int16", 2 * self.lanes)
        return pmaddwd(accumulators, tirx.reinterpret(halves, lhs), tirx.reinterpret(halves, rhs))

    def narrowed(self, code: Code, steps: Sequence[Expr], how: Requantization) -> Expr:
        """The packing instructions interleave their operands, 128 bits at a time."""
        four = [steps[min(i, len(steps) - 1)] for i in range(4)]
        shorts = vector_type("int16", 2 * self.lanes)
        pairs = [self._pack("packssdw", shorts, *four[i : i + 2]) for i in (0, 2)]
        if how.zero_point:
            pairs = [intrinsic(shorts, "sadd.sat", p, filled(how.zero_point, p)) for p in pairs]
        name = "packsswb" if how.dtype == "int8" else "packuswb"
        result = self._pack(name, vector_type(how.dtype, 4 * self.lanes), *pairs)
        result = result if how.only_saturates else clamped(result, how)
        order = [
            16 * (lane // 4) + 4 * register + lane % 4
            for register in range(len(steps))
            for lane in range(self.lanes)
        ]
        return shuffle([result], order)

    def _pack(self, name: str, result_type: str, first: Expr, second: Expr) -> Expr:
        return intrinsic(result_type, f"x86.{_PACK[self.lanes].format(name)}", first, second)


def vpdpbusd(accumulators: Expr, lhs: Expr, rhs: Expr) -> Expr:
    """VNNI: four unsigned bytes by four signed ones."""
    name = f"x86.avx512.vpdpbusd.{32 * lanes_of(accumulators)}"
    return intrinsic(str(accumulators.ty), name, accumulators, lhs, rhs)


def pmaddwd(accumulators: Expr, lhs: Expr, rhs: Expr) -> Expr:
    """Two 16-bit integers by two. PMADDUBSW takes bytes, but saturates."""
    name = f"x86.{_PMADDWD[lanes_of(accumulators)]}"
    return accumulators + intrinsic(str(accumulators.ty), name, lhs, rhs)
