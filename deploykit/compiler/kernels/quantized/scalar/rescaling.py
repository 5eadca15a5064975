"""Requantization one sum at a time, with the same results as the portable arithmetic.

Both roundings add a constant to the product, so they are added as one.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx

from deploykit.compiler.kernels.quantized.storing import Columns
from deploykit.compiler.microkernels.arithmetic import Arithmetic
from deploykit.compiler.microkernels.requantization import Requantization
from deploykit.compiler.tir.assembly import pure_assembly
from deploykit.compiler.tir.code import Code, convert, index
from deploykit.compiler.tir.rounding import wide
from deploykit.compiler.tir.stages import Expr

_NUDGE = 2**30


@dataclass(frozen=True)
class Run(Columns):
    """`width` columns of a panel of `nr`, whose flag has been read already."""

    nr: int
    first: Expr
    flag: Expr

    def load(self, row: int, column: Expr, lanes: int = 1) -> Expr:
        whole = Columns(self.buffer, self.layer, self.nr, self.panel)
        return whole.load(row, self.first + column, lanes)

    @property
    def is_slow(self) -> Expr:
        return self.flag


@dataclass(frozen=True)
class Rescaling(Arithmetic):
    is_64_bit: bool = False

    def rescaled(
        self, code: Code, sums: Expr, factors: Sequence[Expr], how: Requantization
    ) -> Expr:
        multiplier, rest, half = factors
        addend = convert(half, "int64") << wide(32)
        if how.rounds_twice:
            addend |= wide(_NUDGE)
        total = convert(sums, "int64") * convert(multiplier, "int64") + code.let(addend)
        if how.lowers_negative_ties:
            total += convert(sums & index(-2 * _NUDGE), "int64")
        if self.is_64_bit:
            return convert(total >> convert(rest + 32, "int64"), "int32")
        return convert(total >> wide(32), "int32") >> rest


class ConditionalRescaling(Rescaling):
    """For a CPU that moves on a condition: one test tells whether a result is past either limit."""

    def narrowed(self, code: Code, steps: Sequence[Expr], how: Requantization) -> Expr:
        if not how.only_saturates:
            return super().narrowed(code, steps, how)
        (step,) = steps
        above_least = code.let(step + (how.zero_point - how.low))
        is_inside = convert(above_least, "uint32") < tirx.const(256, "uint32")
        limit = ~(above_least >> index(31))
        return convert(tirx.Select(is_inside, above_least, limit) ^ index(-how.low), how.dtype)


class MipsRescaling(ConditionalRescaling):
    """LLVM would keep the addend as a spilled accumulator, and load that for every sum."""

    def rescaled(
        self, code: Code, sums: Expr, factors: Sequence[Expr], how: Requantization
    ) -> Expr:
        multiplier, rest, half = factors
        if not how.rounds_twice:
            return super().rescaled(code, sums, factors, how)
        nudge = index(_NUDGE)
        if how.lowers_negative_ties:
            nudge |= sums & index(-2 * _NUDGE)
            half += sums >> index(31)
        lines = ["mtlo $3", "mthi $4", "madd $1, $2", "mfhi $0"]
        return pure_assembly(code, lines, [sums, multiplier, nudge, half], ["hi", "lo"]) >> rest
