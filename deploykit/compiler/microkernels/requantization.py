"""How a sum of products becomes a quantized value."""

from dataclasses import dataclass

import numpy as np
from tvm import tirx

from deploykit.compiler.tir import scalars
from deploykit.compiler.tir.rounding import ROUNDINGS, wide
from deploykit.compiler.tir.stages import Expr, named


@dataclass(frozen=True)
class Requantization:
    """`(x * multiplier + offset) / 2**shift`, rounded, plus the zero point, kept within limits."""

    rounding: str
    zero_point: int
    low: int
    high: int
    dtype: str

    def of(self, x: Expr, multiplier: Expr, shift: Expr, offset: Expr | None = None) -> Expr:
        """The definition, in 64 bits."""
        product = scalars.opaque(x.astype("int64") * multiplier.astype("int64"))
        total = product if offset is None else product + offset
        result = ROUNDINGS[self.rounding](total, shift.astype("int64")) + wide(self.zero_point)
        return tirx.min(tirx.max(result, wide(self.low)), wide(self.high)).astype(self.dtype)

    def shifted(self, x: Expr, bits: int) -> Expr:
        """The same in 32 bits, for a multiplier of 1 and a shift from 2 to 30."""

        def rounded(value: Expr) -> Expr:
            whole, half = value >> bits, 1 << (bits - 1)
            if self.rounding == "down":
                return whole
            tie_breaks = {"up": 0, "away": value >> 31, "even": (whole & 1) - 1}
            return whole + (((value & (2 * half - 1)) + tie_breaks[self.rounding] + half) >> bits)

        result = named(scalars.opaque(x), rounded) + self.zero_point
        low, high = max(self.low, -(2**31)), min(self.high, 2**31 - 1)
        return tirx.min(tirx.max(result, low), high).astype(self.dtype)

    @property
    def keeps_sums(self) -> bool:
        return self == NO_REQUANTIZATION

    @property
    def rounds_twice(self) -> bool:
        return self.rounding == "twice"

    @property
    def lowers_negative_ties(self) -> bool:
        """Of the second rounding. After a ReLU, it does not matter which way those go."""
        return self.rounds_twice and self.low < self.zero_point

    @property
    def only_saturates(self) -> bool:
        limits = np.iinfo(self.dtype)
        return (self.low, self.high) == (limits.min, limits.max)


NO_REQUANTIZATION = Requantization("down", 0, -(2**31), 2**31 - 1, "int32")
"""The sums stay as they are."""
