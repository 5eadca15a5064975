"""The integer arithmetic around a micro-kernel, in a form that any CPU can run.

An instruction set that has better ways overrides these, with the same results.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx

from deploykit.compiler.microkernels.requantization import Requantization
from deploykit.compiler.tir.code import (
    Code,
    convert,
    element_type,
    filled,
    joined,
    lanes_of,
    shuffle,
    splat,
    split,
    vector_type,
)
from deploykit.compiler.tir.stages import Expr


@dataclass(frozen=True)
class Arithmetic:
    lanes: int
    """Of int32, in a register."""
    registers_per_load: int = 1
    """How many registers' worth of bytes are best loaded, or stored, together."""

    @property
    def feature(self) -> str | None:
        """What it needs of the CPU, beyond what the multiplying does."""
        return None

    @property
    def load_lanes(self) -> int:
        return self.lanes * self.registers_per_load

    def repeated(self, code: Code, lhs: Expr, first: int, count: int, times: int) -> Expr:
        """`count` lanes of `lhs`, so many times over."""
        if lanes_of(lhs) == 1:
            return splat(lhs, times)
        if count == 4 and lanes_of(lhs) > 4:
            # As a lane of words, which an instruction can name.
            words = tirx.reinterpret(vector_type("int32", lanes_of(lhs) // 4), lhs)
            copies = shuffle([words], [first // 4] * times)
            return tirx.reinterpret(vector_type(element_type(lhs), 4 * times), copies)
        return shuffle([lhs], [*range(first, first + count)] * times)

    def centred(self, code: Code, values: Expr, zero_point: int) -> list[Expr]:
        """Bytes less their zero point, as a factor of `multiply_add` for each register."""
        widened = convert(values, "int32")
        return split(code.let(widened - filled(zero_point, widened)), self.lanes)

    def weights(self, code: Code, values: Expr) -> list[Expr]:
        """Values of int16, as the other factor."""
        return split(code.let(convert(values, "int32")), self.lanes)

    def multiply_add(self, accumulators: Expr, lhs: Expr, rhs: Expr) -> Expr:
        return accumulators + convert(lhs, "int32") * convert(rhs, "int32")

    def factors(
        self, code: Code, multipliers: Expr, shifts: Expr, how: Requantization
    ) -> Sequence[Expr]:
        """What `rescaled` needs, which is the same for every row. Each shift is at least 33."""
        rest = code.let(shifts - filled(32, shifts))
        half = code.let(filled(1, rest) << (rest - filled(1, rest)))
        return multipliers, rest, half

    def rescaled(
        self, code: Code, sums: Expr, factors: Sequence[Expr], how: Requantization
    ) -> Expr:
        """With ties rounded up, unless it rounds twice. Only the product's upper half is kept."""
        multipliers, rest, half = factors
        product = convert(sums, "int64") * convert(multipliers, "int64")
        if how.lowers_negative_ties:
            # 2**30 with the sign of the sum.
            nudge = (sums & filled(-(2**31), sums)) | filled(2**30, sums)
            product += convert(nudge, "int64")
        elif how.rounds_twice:
            product += filled(2**30, product)
        return (convert(product >> filled(32, product), "int32") + half) >> rest

    def narrowed(self, code: Code, steps: Sequence[Expr], how: Requantization) -> Expr:
        """Registers of rescaled sums, as one vector of bytes."""
        values = joined(steps)
        return convert(clamped(values + filled(how.zero_point, values), how), how.dtype)


def clamped(values: Expr, how: Requantization) -> Expr:
    return tirx.Min(tirx.Max(values, filled(how.low, values)), filled(how.high, values))
