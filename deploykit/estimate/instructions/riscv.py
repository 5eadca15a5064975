"""RV64GC."""

import re

from deploykit.estimate.instructions.operation import FIRST_FLOAT, Operation
from deploykit.estimate.instructions.syntax import displaced, kind_of, split_operands, step_of

_INTEGERS = (
    "zero ra sp gp tp t0 t1 t2 s0 s1 a0 a1 a2 a3 a4 a5 a6 a7 s2 s3 s4 s5 s6 s7 s8 s9 s10 s11 "
    "t3 t4 t5 t6"
)
_FLOATS = (
    "ft0 ft1 ft2 ft3 ft4 ft5 ft6 ft7 fs0 fs1 fa0 fa1 fa2 fa3 fa4 fa5 fa6 fa7 fs2 fs3 fs4 fs5 fs6 "
    "fs7 fs8 fs9 fs10 fs11 ft8 ft9 ft10 ft11"
)
_NUMBERS = {name: number for number, name in enumerate(_INTEGERS.split()) if number}
_NUMBERS |= {name: number for number, name in enumerate(_FLOATS.split(), FIRST_FLOAT)}
_KINDS = {
    "branch": r"b(eq|ne|[lg][te])[uz]?|j|jr|jalr?|ret",
    "float_load": r"fl[wd](sp)?",
    "float_store": r"fs[wd](sp)?",
    "load": r"l[bhwd]u?(sp)?",
    "store": r"s[bhwd](sp)?",
    "multiply": r"mul.*",
    "divide": r"(div|rem).*",
    "to_float_register": r"fmv\..\.x",
    "from_float_register": r"fmv\.x\..",
    "float_divide": r"f(div|sqrt)\..",
    "float": r"f(n?m(add|sub)|add|sub|mul)\..",
    "float_move": r"f.*\..*",
}


def _registers(text: str) -> list[int]:
    return [_NUMBERS[name] for name in re.findall(r"\w+", text) if name in _NUMBERS]


def decode(mnemonic: str, text: str) -> Operation:
    name = mnemonic.removeprefix("c.")
    kind = kind_of(name, _KINDS, "alu")
    first, *others = split_operands(text) or [""]
    writes, reads = _registers(first), _registers(", ".join(others))
    if kind == "branch":
        return Operation(kind, late_reads=writes + reads)
    if kind.endswith("load"):
        return Operation(kind, writes, reads, address=displaced(others[0], _registers))
    if kind.endswith("store"):
        return Operation(kind, (), reads, writes, address=displaced(others[0], _registers))
    if name != mnemonic and name not in ("mv", "li", "lui", "addi4spn"):
        # A compressed instruction's result is an operand too.
        reads = writes + reads
    stepped = step_of(writes, reads, others[-1]) if name == "addi" else None
    if kind == "alu":
        return Operation(kind, writes, late_reads=reads, stepped=stepped)
    return Operation(kind, writes, reads)


def decode_unknown(code: bytes) -> Operation:
    """Capstone lacks Zba and Zbb, which have the formats of `add` and `addi`."""
    word = int.from_bytes(code, "little")
    result, first, second = (word >> shift & 31 for shift in (7, 15, 20))
    has_second = word >> 5 & 1
    return Operation("alu", {result} - {0}, late_reads={first, second * has_second} - {0})
