"""Micro-kernels for ARM and AArch64."""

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
    joined,
    split,
)
from deploykit.compiler.tir.stages import Expr

# LLVM's names for ARMv7 and for AArch64.
_NAMES = {
    "multiply long": ("vmulls", "smull"),
    "doubled high half": ("vqdmulh", "sqdmulh"),
    "rounded doubled high half": ("vqrdmulh", "sqrdmulh"),
    "rounding shift": ("vrshifts", "srshl"),
    "saturate": ("vqmovns", "sqxtn"),
    "saturate to unsigned": ("vqmovnsu", "sqxtun"),
}


@dataclass(frozen=True)
class Neon(Arithmetic):
    is_64_bit: bool = False

    def centred(self, code: Code, values: Expr, zero_point: int) -> list[Expr]:
        widened = convert(values, "int16")
        return split(code.let(widened - filled(zero_point, widened)), self.lanes)

    def weights(self, code: Code, values: Expr) -> list[Expr]:
        return split(code.let(values), self.lanes)

    def multiply_add(self, accumulators: Expr, lhs: Expr, rhs: Expr) -> Expr:
        return accumulators + self._call("multiply long", "int32x4", lhs, rhs)

    def factors(
        self, code: Code, multipliers: Expr, shifts: Expr, how: Requantization
    ) -> Sequence[Expr]:
        return multipliers, code.let(filled(31, shifts) - shifts)

    def rescaled(
        self, code: Code, sums: Expr, factors: Sequence[Expr], how: Requantization
    ) -> Expr:
        multipliers, left_shifts = factors
        name = "rounded doubled high half" if how.rounds_twice else "doubled high half"
        high = code.let(self._call(name, "int32x4", sums, multipliers))
        if how.lowers_negative_ties:
            high += high >> filled(31, high)
        return self._call("rounding shift", "int32x4", high, left_shifts)

    def narrowed(self, code: Code, steps: Sequence[Expr], how: Requantization) -> Expr:
        name = "saturate" if how.dtype == "int8" else "saturate to unsigned"
        halves = [self._call("saturate", "int16x4", register) for register in steps]
        parts = []
        for first in range(0, len(halves), 2):
            pair = joined([halves[first], halves[min(first + 1, len(halves) - 1)]])
            if how.zero_point:
                pair = intrinsic("int16x8", "sadd.sat", pair, filled(how.zero_point, pair))
            parts.append(self._call(name, f"{how.dtype}x8", pair))
        result = joined(parts)
        return result if how.only_saturates else clamped(result, how)

    def _call(self, name: str, result_type: str, *operands: Expr) -> Expr:
        family = "aarch64" if self.is_64_bit else "arm"
        return intrinsic(result_type, f"{family}.neon.{_NAMES[name][self.is_64_bit]}", *operands)


NEON_V7 = Neon(4, 2)
NEON_V8 = Neon(4, 4, is_64_bit=True)


def sdot(accumulators: Expr, lhs: Expr, rhs: Expr) -> Expr:
    """Four signed bytes by four signed ones."""
    return intrinsic("int32x4", "aarch64.neon.sdot", accumulators, rhs, lhs)


def sdot_big_endian(accumulators: Expr, lhs: Expr, rhs: Expr) -> Expr:
    """The fence keeps LLVM from SDOT by lane, for which it leaves each word's bytes reversed."""
    return sdot(accumulators, _fenced(lhs), rhs)


def _fenced(values: Expr) -> Expr:
    """Sixteen bytes, of which LLVM then knows nothing."""
    fenced = intrinsic("float32x4", "arithmetic.fence", tirx.reinterpret("float32x4", values))
    return tirx.reinterpret("int8x16", fenced)


def smmla(accumulators: Expr, lhs: Expr, rhs: Expr) -> Expr:
    """Two rows of eight signed bytes by two columns."""
    return intrinsic("int32x4", "aarch64.neon.smmla", accumulators, lhs, rhs)


def smlad(accumulator: Expr, lhs: Expr, rhs: Expr) -> Expr:
    """ARMv6: the even bytes of two words, and then the odd ones. Byte order swaps both alike."""
    words = [tirx.reinterpret("int32", side) for side in (lhs, rhs)]
    rotated = [intrinsic("int32", "fshr", w, w, tirx.const(8, "int32")) for w in words]
    for pair in (words, rotated):
        halves = [intrinsic("int32", "arm.sxtb16", word) for word in pair]
        accumulator = intrinsic("int32", "arm.smlad", *halves, accumulator)
    return accumulator
