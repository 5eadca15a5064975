"""Looks bytes up in a table of 256, which is indexed by their bits as if they had no sign."""

from collections.abc import Callable

from tvm import tirx

from deploykit.compiler.microkernels.arithmetic import Arithmetic
from deploykit.compiler.microkernels.arm import Neon
from deploykit.compiler.tir.code import (
    Code,
    convert,
    filled,
    intrinsic,
    lanes_of,
    load,
    vector_type,
)
from deploykit.compiler.tir.stages import Buffer, Expr

_REGISTER_BYTES = 16
_REGISTERS_PER_TBL = 4


def lookup_lanes(arithmetic: Arithmetic) -> int:
    """ARMv7's VTBL reaches an eighth of the table, and so is slower than a load for each byte."""
    return _REGISTER_BYTES if isinstance(arithmetic, Neon) and arithmetic.is_64_bit else 1


def table_reader(code: Code, table: Buffer, lanes: int) -> Callable[[Expr], Expr]:
    """From so many bytes to their entries. What all lookups share is loaded here."""
    if lanes == 1:
        return lambda byte: load(table, convert(_unsigned(byte), "int32"))
    entries = vector_type(str(table.dtype), lanes)
    registers = [code.let(load(table, start, lanes)) for start in range(0, 256, lanes)]

    def by_tbl(values: Expr) -> Expr:
        places = code.let(_unsigned(values))
        result = intrinsic(entries, "aarch64.neon.tbl4", *registers[:_REGISTERS_PER_TBL], places)
        for first in range(_REGISTERS_PER_TBL, len(registers), _REGISTERS_PER_TBL):
            # TBX leaves alone the lanes whose places are past its quarter of the table.
            quarter = registers[first : first + _REGISTERS_PER_TBL]
            within = places ^ filled(first * lanes, places)
            result = intrinsic(entries, "aarch64.neon.tbx4", result, *quarter, within)
        return result

    return by_tbl


def _unsigned(values: Expr) -> Expr:
    return tirx.reinterpret(vector_type("uint8", lanes_of(values)), values)
