"""From registers of sums to stored bytes, with the results of `arm.Neon`."""

from collections.abc import Sequence

import numpy as np

from deploykit.compiler.microkernels.neon.assembler import LOWER, UPPER, Assembler
from deploykit.compiler.microkernels.requantization import Requantization
from deploykit.compiler.tir.code import pieces


def least_shift(how: Requantization) -> int:
    """Below it, a multiplication and a rounding shift are not exact."""
    return 31 if how.rounds_twice and not how.lowers_negative_ties else 32


class Requantizer:
    def __init__(self, asm: Assembler, how: Requantization) -> None:
        self._asm, self._how = asm, how
        # After a ReLU, the zero point can be added to bytes, of which a register holds more.
        is_relu = how.low >= how.zero_point
        self._is_signed = how.dtype == "int8" and not is_relu
        self._early, late = (0, how.zero_point) if is_relu else (how.zero_point, 0)
        limits, sign = (np.iinfo("int8"), "s") if self._is_signed else (np.iinfo("uint8"), "u")
        steps = [
            (f"{sign}max", how.low - late, limits.min),
            (f"{sign}min", how.high - late, limits.max),
            ("add", late, 0),
        ]
        self._steps = [(name, number) for name, number, idle in steps if number != idle]
        self._constants: Sequence[int] = ()

    @property
    def constants(self) -> int:
        """How many registers they take."""
        return len(self._steps) + bool(self._early)

    def fill_constants(self, registers: Sequence[int]) -> None:
        self._constants = registers
        for register, (_, number) in zip(registers, self._steps, strict=False):
            self._asm.fill(register, 8, number)
        if self._early:
            self._asm.fill(registers[len(self._steps)], 16, self._early)

    def multiply(self, sums: int, multipliers: int) -> None:
        name = "sqrdmulh" if self._how.rounds_twice else "sqdmulh"
        self._asm.lanewise(name, 32, sums, sums, multipliers)
        if self._how.lowers_negative_ties:
            self._asm.lower_negatives(sums)

    def shift(self, sums: int, left_shifts: int) -> None:
        self._asm.lanewise("srshl", 32, sums, sums, left_shifts)

    def narrow(self, registers: Sequence[int]) -> None:
        """Up to four, into bytes in the first."""
        asm, first = self._asm, registers[0]
        for number, register in enumerate(registers):
            asm.narrow(16, registers[number - number % 2], number % 2, register, is_signed=True)
        for half, register in zip((LOWER, UPPER), registers[::2], strict=False):
            if self._early:
                asm.lanewise("sqadd", 16, register, register, self._constants[len(self._steps)])
            asm.narrow(8, first, half, register, self._is_signed)
        for (name, _), constant in zip(self._steps, self._constants, strict=False):
            asm.lanewise(name, 8, first, first, constant, 16 if len(registers) > 2 else 8)


def store_row(
    asm: Assembler, registers: Sequence[int], count: int, pointer: str, step: str, spare: int
) -> None:
    """So many bytes, sixteen from each register. The last store moves the pointer by `step`."""
    for start, width in pieces(count, 16):
        register, last_step = registers[start // 16], step if start + width == count else None
        if width >= 8:
            asm.store(register, pointer, 8, width, last_step)
        else:
            asm.store_bytes(register, start % 16, width, pointer, last_step, spare)


def last_store(count: int) -> int:
    """Where it starts, in a row of so many bytes."""
    return pieces(count, 16)[-1][0]
