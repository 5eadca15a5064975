"""AArch64 with Advanced SIMD."""

import re

from deploykit.estimate.instructions.operation import FIRST_FLOAT, FLAGS, Operation
from deploykit.estimate.instructions.syntax import bracketed, kind_of, split_operands, step_of

_BYTES = {"b": 1, "h": 2, "s": 4, "w": 4, "d": 8, "x": 8, "q": 16}
_ALIASES = {"fp": 29, "lr": 30, "sp": 31, "wsp": 31}
_VECTOR_KINDS = {
    "vector_float_multiply_add": r"fml[as]l?2?|frecps|frsqrts",
    "vector_float_multiply": r"fmulx?",
    "vector_float_divide": r"fdiv|fsqrt",
    "vector_convert": r"b?fcvt.*|[su]cvtf|frint.|frecpe|frsqrte",
    "vector_reduce": r"f?[su]?(add|addl|max|min|maxnm|minnm)v",
    "vector_float": r"f(?!mov).*",
    "vector_dot": r".*dot|.*mmla",
    "vector_multiply_long": r"(s|u|p|sqd)(mull|mlal|mlsl)2?",
    "vector_multiply": r"p?mul|ml[as]|sqr?d(mul|mla|mls)h",
    "vector_accumulate": r"[su](adalp|abal?2?|r?sra)",
    "vector_narrow": r"[su]qxtu?n2?|[su]?q?r?shru?n2?|r?(add|sub)hn2?",
    "vector_shift": r"[su]?q?r?sh[lr][lu]?2?|[su]xtl2?|s[lr]i",
    "vector_widen": r"[su](add|sub|abd)[lw][2p]?|[su]?(add|max|min)p|[su]q(add|sub)|[su]abd",
    "vector_table": r"tb[lx]",
    "vector_permute": r"(zip|uzp|trn)[12]|ext|rev\d+|dup|ins|xtn2?",
}
_FLOAT_KINDS = {
    "float_multiply_add": r"fn?m(add|sub)|fml[as]",
    "float_multiply": r"fn?mulx?",
    "float_divide": r"fdiv|fsqrt",
    "float_move": r"fmov|fcsel|fc?cmpe?",
}
_INTEGER_KINDS = {
    "multiply": r"[su]?(mul|madd|msub|mneg)l?",
    "multiply_high": r"[su]mulh",
    "divide": r"[su]div",
}
_ACCUMULATES = (
    r".*ml[as][lh]?2?|.*dot|[su](adalp|abal?2?|r?sra)|b(sl|it|if)|s[lr]i|tbx|.*n2|movk|bf.*"
)


def _registers(text: str) -> list[int]:
    numbers = []
    for bank, number, alias in re.findall(r"\b(?:([wxvbhsdq])(\d+)|(w?sp|fp|lr))\b", text):
        if alias:
            numbers.append(_ALIASES[alias])
        else:
            numbers.append(int(number) + (0 if bank in "wx" else FIRST_FLOAT))
    return numbers


def _size(operand: str) -> int:
    """Bytes in all the registers or lanes that an operand names."""
    if vectors := re.findall(r"v\d+\.(\d*)([bhsdq])", operand):
        return sum(int(lanes or 1) * _BYTES[element] for lanes, element in vectors)
    return _BYTES.get(operand[:1], 8)


def decode(name: str, text: str) -> Operation:
    operands = split_operands(text)
    if re.match(r"ld|st|prfu?m|cas|swp", name):
        return _access(name, operands)
    if re.fullmatch(r"b|bl|br|blr|ret|b\...|[ct]bn?z", name):
        return Operation("branch", late_reads=[FLAGS] if "." in name else _registers(text))
    if not operands:
        return Operation("alu")
    writes, reads = _registers(operands[0]), _registers(", ".join(operands[1:]))
    is_float = any(register >= FIRST_FLOAT for register in writes + reads)
    late = []
    if re.fullmatch(r"f?c?cm(p|n|pe)|tst", name):
        writes, reads = [FLAGS], writes + reads
    elif re.fullmatch(r"(add|sub|and|bic|neg|adc|sbc)s", name):
        writes = [*writes, FLAGS]
    elif re.fullmatch(r"(fn?|[su])?m(add|sub)l?", name):
        reads, late = _registers(", ".join(operands[1:3])), _registers(operands[3])
    elif (re.fullmatch(_ACCUMULATES, name) and not name.startswith("trn")) or "[" in operands[0]:
        late = writes
    if re.fullmatch(r"f?cs(el|et|etm|inc|inv|neg)|c(inc|inv|neg)|f?ccm.*|(adc|sbc)s?", name):
        reads = [*reads, FLAGS]
    if is_float:
        kind, size = _float_kind(name, operands)
        return Operation(kind, writes, reads, late, size)
    kind = kind_of(name, _INTEGER_KINDS, "alu")
    if kind == "multiply" and operands[1].startswith("x"):
        kind = "multiply_long"
    if kind == "alu" and len(reads) > 1 and re.search(r"lsl|lsr|asr|ror|[su]xt", text):
        kind = "alu_shifted"
    stepped = None
    if name in ("add", "sub"):
        stepped = step_of(writes, reads, operands[-1], 1 if name == "add" else -1)
    return Operation(kind, writes, reads, late, stepped=stepped)


def _float_kind(name: str, operands: list[str]) -> tuple[str, int]:
    if operands[0][0] in "wx":
        return "from_float_register", 8
    if len(operands) > 1 and operands[1][0] in "wx":
        return "to_float_register", 8
    if name.startswith("f") and "v" not in operands[0] + operands[1]:
        return kind_of(name, _FLOAT_KINDS, "float"), _size(operands[0])
    kind = kind_of(name, _VECTOR_KINDS, "vector")
    if kind == "vector_table":
        return kind, _size(operands[1])
    if kind in ("vector_convert", "vector_reduce"):
        return kind, max(map(_size, operands[:2]))
    return kind, 8 if kind == "vector_narrow" else _size(operands[0])


def _access(name: str, operands: list[str]) -> Operation:
    # A literal's address is the last operand, and has no brackets.
    place = next((i for i, text in enumerate(operands) if text.startswith("[")), len(operands) - 1)
    if name.startswith("prf"):
        return bracketed(Operation("prefetch"), operands[place:], _registers)
    data, size = _registers(", ".join(operands[:place])), sum(map(_size, operands[:place]))
    kind = "store" if name.startswith("st") else "load"
    is_lane = operands[0].endswith("]")
    if kind == "load" and (is_lane or re.fullmatch(r"ld\dr", name)):
        kind, size = "vector_load_lane", 4 * len(data)
    elif re.fullmatch(r"(ld|st)[234]", name):
        kind = f"vector_{kind}_interleaved"
    elif operands[0][0] not in "wx":
        kind = f"vector_{kind}"
    if "store" in kind:
        access = Operation(kind, late_reads=data, size=size)
    else:
        access = Operation(kind, data, late_reads=data if is_lane else (), size=size)
    return bracketed(access, operands[place:], _registers)
