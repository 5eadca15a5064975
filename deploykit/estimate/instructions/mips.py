"""MIPS32 and MIPS64, before release 6."""

import re

from deploykit.estimate.instructions.operation import FIRST_FLOAT, FLAGS, Operation
from deploykit.estimate.instructions.syntax import displaced, kind_of, split_operands, step_of

_NAMES = (
    "zero at v0 v1 a0 a1 a2 a3 t0 t1 t2 t3 t4 t5 t6 t7 s0 s1 s2 s3 s4 s5 s6 s7 t8 t9 k0 k1 gp sp "
    "fp ra"
)
_NUMBERS = {name: number for number, name in enumerate(_NAMES.split()) if number}
_NUMBERS |= {f"f{number}": FIRST_FLOAT + number for number in range(32)}
_HI_LO = FLAGS + 1
"""The first accumulator. The DSP extension has three more."""
_KINDS = {
    "branch": r"b(?!reak|itrev).*|j.*",
    "prefetch": r"prefx?",
    "float_load": r"l[wdu]x?c1",
    "float_store": r"s[wdu]x?c1",
    "load": r"l[bhwd][ulr]?x?|lld?",
    "store": r"s[bhwd][lr]?|scd?",
    "multiply": r"mul",
    "multiply_hi_lo": r"d?multu?|m(add|sub)u?|dp[as].*",
    "move_hi_lo": r"mf(hi|lo)",
    "divide": r"d?divu?",
    "to_float_register": r"d?mth?c1",
    "from_float_register": r"d?mfh?c1",
    "float_multiply_add": r"n?m(add|sub)\..",
    "float_multiply": r"mul\..",
    "float_divide": r"(div|r?sqrt|recip)\..",
    "float_move": r"(mov.?|c\..*)\..",
    "float": r".*\.[sdwl]",
}


def _registers(text: str) -> list[int]:
    return [_NUMBERS[name] for name in re.findall(r"\$(\w+)", text) if name in _NUMBERS]


def decode(name: str, text: str) -> Operation:
    kind = kind_of(name, _KINDS, "alu")
    first, *others = split_operands(text) or [""]
    writes, reads = _registers(first), _registers(", ".join(others))
    if kind == "branch":
        return Operation(kind, reads=[FLAGS] if name.startswith("bc1") else writes + reads)
    if kind.endswith(("load", "store", "prefetch")):
        access = Operation(kind, reads=reads, address=displaced(others[0], _registers))
        return (
            access._replace(writes=writes) if "load" in kind else access._replace(late_reads=writes)
        )
    named = re.search(r"\$ac(\d)", text)
    accumulator = [_HI_LO + int(named[1]) if named else _HI_LO]
    if kind in ("multiply_hi_lo", "divide") or name in ("mthi", "mtlo"):
        late = accumulator if name.startswith(("madd", "msub", "dpa", "dps")) else []
        return Operation(kind, accumulator, writes + reads, late)
    if kind == "move_hi_lo":
        return Operation(kind, writes, accumulator)
    if kind == "to_float_register":
        return Operation(kind, reads, writes)
    if name.startswith("c."):
        return Operation(kind, [FLAGS], writes + reads)
    if kind == "float_multiply_add":
        return Operation(kind, writes, reads[1:], reads[:1])
    late = writes if re.match(r"mov[nzft]|d?ins", name) else []
    stepped = step_of(writes, reads, others[-1]) if name.endswith("addiu") else None
    return Operation(kind, writes, reads, late, stepped=stepped)
