"""32-bit ARM and Thumb, with VFP and NEON."""

import re

from deploykit.estimate.instructions.operation import FIRST_FLOAT, FLAGS, Operation
from deploykit.estimate.instructions.syntax import bracketed, kind_of, split_operands, step_of

_PC, _SP = 15, 13
_ALIASES = {"sb": 9, "sl": 10, "fp": 11, "ip": 12, "sp": _SP, "lr": 14, "pc": _PC}
_FLOAT_FLAGS = FLAGS + 1
_WORDS = {"s": 1, "d": 2, "q": 4}
_CONDITION = "eq|ne|cs|hs|cc|lo|mi|pl|vs|vc|hi|ls|ge|lt|gt|le"
_IF = f"(?:{_CONDITION})?"
# These end in the letters of a condition.
_UNCONDITIONAL = r"teq|svc|.*mls|[su]?m(ul|la)l?s|(mov|lsl|adc|bic|sbc|rsc)s|vfn?ms|va?c[egl][eqt]"
_INTEGER_KINDS = {
    "multiply_16": r"sm(ul|la)[btw][bt]|sm[ul][as]dx?|usada?8",
    "multiply_long": r"[su]m(ul|la|aa)ls?|smlal[bt][bt]|sml[as]ldx?",
    "multiply": r"muls?|ml[as]s?|smm(ul|la|ls)r?",
    "divide": r"[su]div",
}
_FLOAT_KINDS = {
    "float_multiply_add": rf"v(n?ml[as]|fn?m[as]){_IF}",
    "float_multiply": rf"vn?mul{_IF}",
    "float_divide": rf"v(div|sqrt){_IF}",
    "float_move": rf"v(mov|abs|neg|cmpe?){_IF}",
}
_VECTOR_FLOAT_KINDS = {
    "vector_float_multiply_add": r"v(ml[as]|fm[as]|recps|rsqrts)",
    "vector_float_multiply": r"vmul",
    "vector_convert": r"v(cvt.?|rint.|recpe|rsqrte)",
    "vector": r"vmov",
}
_VECTOR_KINDS = {
    "vector_dot": r"v[su]dot",
    "vector_multiply_long": r"v(qd)?(mull|mlal|mlsl)",
    "vector_multiply": r"v(mul|ml[as]|qr?dmulh)",
    "vector_accumulate": r"v(padal|abal?|r?sra)",
    "vector_narrow": r"v(qmovu?n|q?r?shru?n|r?(add|sub)hn)",
    "vector_shift": r"v(q?r?sh[lr][lu]?|movl|s[lr]i)",
    "vector_widen": r"v((add|sub|abd)[lw]|p(add|max|min)l?|q(add|sub)|abd)",
    "vector_table": r"vtb[lx]",
    "vector_permute": r"v(zip|uzp|trn|ext|rev\d+|dup|swp|movn)",
}
_ACCUMULATES = rf"v(n?ml[as]l?|qdml[as]l|fn?m[as]|[su]dot|padal|abal?|r?sra|bsl|bi[tf]|s[lr]i){_IF}"


def _registers(text: str) -> list[int]:
    """A float register is one number for each of its words, since they overlap."""
    numbers: list[int] = []
    for bank, number, alias in re.findall(r"\b(?:([rsdq])(\d+)|(s[blp]|[fi]p|lr|pc))\b", text):
        if alias or bank == "r":
            numbers.append(_ALIASES[alias] if alias else int(number))
        else:
            first = FIRST_FLOAT + int(number) * _WORDS[bank]
            numbers += range(first, first + _WORDS[bank])
    return numbers


def decode(mnemonic: str, text: str) -> Operation:
    name, _, data_type = mnemonic.partition(".")
    operands = split_operands(text)
    is_conditional = bool(re.search(f".({_CONDITION})$", name))
    if is_conditional := is_conditional and not re.fullmatch(_UNCONDITIONAL, name):
        name = name[:-2]
    if re.fullmatch(r"b|bl|bx|blx|cbn?z|tb[bh]", name):
        operation = Operation("branch", reads=_registers(text))
    elif re.match(r"v?(ld|st|push|pop)|pl[di]", name):
        operation = _access(name, data_type, operands)
    elif not _registers(text) and name != "vmrs":
        operation = Operation("alu")
    elif name.startswith("v"):
        operation = _float(name, data_type, operands)
    else:
        operation = _integer(name, operands)
    if is_conditional:
        operation = operation._replace(late_reads=[*operation.late_reads, FLAGS])
    return operation._replace(writes=[number for number in operation.writes if number != _PC])


def _integer(name: str, operands: list[str]) -> Operation:
    kind = kind_of(name, _INTEGER_KINDS, "alu")
    results = 2 if kind == "multiply_long" else 1
    writes = _registers(", ".join(operands[:results]))
    reads, late = _registers(", ".join(operands[results:])), []
    if name in ("cmp", "cmn", "tst", "teq"):
        return Operation("alu", [FLAGS], writes + reads)
    if (kind == "multiply_long" and "mull" not in name) or name in ("movt", "bfi", "bfc"):
        late = writes
    elif kind.startswith("multiply") and len(reads) == 3:
        reads, late = reads[:2], reads[2:]
    elif len(operands) == 2 and not re.match(r"mov|mvn|[su]xt|clz|rev|rbit|adr|rrx|mrs", name):
        # Thumb's short form, whose result is an operand too.
        reads = writes + reads
    stepped = None
    if re.fullmatch(r"(add|sub)[sw]?", name):
        stepped = step_of(writes, reads, operands[-1], 1 if "add" in name else -1)
    if kind == "alu" and re.match(r"lsl|lsr|asr|ror", operands[-1]):
        kind = "alu_shifted"
    elif kind == "alu" and len(reads) > 1:
        kind = "alu_two_registers"
    if re.match(r"adc|sbc|rsc|rrx|sel", name):
        late = [FLAGS]
    if name.endswith("s") and not name.endswith("mls"):
        writes = [*writes, FLAGS]
    return Operation(kind, writes, reads, late, stepped=stepped)


def _float(name: str, data_type: str, operands: list[str]) -> Operation:
    if name == "vmrs":
        return Operation("from_float_register", _registers(operands[0]) or [FLAGS], [_FLOAT_FLAGS])
    each = [_registers(operand) for operand in operands]
    integers = [number for numbers in each for number in numbers if number < FIRST_FLOAT]
    floats = [number for numbers in each for number in numbers if number >= FIRST_FLOAT]
    if integers and each[0] and each[0][0] < FIRST_FLOAT:
        return Operation("from_float_register", integers, floats)
    if integers:
        kept = floats if "[" in operands[0] else []
        return Operation("to_float_register", floats, integers, kept, 4 * len(floats))
    writes, reads = each[0], floats[len(each[0]) :]
    late = writes if re.fullmatch(_ACCUMULATES, name) else []
    if name in ("vzip", "vuzp", "vtrn", "vswp"):
        return Operation("vector_permute", floats, floats, size=4 * len(floats))
    size = 4 * len(writes)
    if "f64" in data_type or any(operand.startswith("s") for operand in operands):
        if name.startswith("vcmp"):
            writes, reads = [_FLOAT_FLAGS], floats
        return Operation(kind_of(name, _FLOAT_KINDS, "float"), writes, reads, late, size)
    if "f" in data_type:
        kind = kind_of(name, _VECTOR_FLOAT_KINDS, "vector_float")
    else:
        kind = kind_of(name, _VECTOR_KINDS, "vector")
    if kind in ("vector_multiply", "vector_multiply_long") and data_type.endswith("32"):
        size = 8 if kind == "vector_multiply_long" else size
        kind = "vector_multiply_32"
    return Operation(kind, writes, reads, late, size)


def _access(name: str, data_type: str, operands: list[str]) -> Operation:
    if name.startswith("pl"):
        return bracketed(Operation("prefetch"), operands, _registers)
    kind = "store" if re.match(r"v?(st|push)", name) else "load"
    is_multiple = operands[-1].startswith("{")
    place = next((i for i, text in enumerate(operands) if text.startswith("[")), len(operands))
    data = _registers(operands[-1] if is_multiple else ", ".join(operands[:place]))
    size, kept = 4 * len(data), []
    if re.fullmatch(r"v(ld|st)\d", name) and "[" in operands[0]:
        size = int(name[-1]) * int(data_type) // 8
        kept = [] if "[]" in operands[0] else data
        kind = "vector_load_lane" if kind == "load" else "vector_store"
    elif re.fullmatch(r"v(ld|st)\d", name):
        kind = f"vector_{kind}" if name.endswith("1") else f"vector_{kind}_interleaved"
    elif name.startswith("v"):
        kind = f"float_{kind}"
    if "store" in kind:
        access = Operation(kind, late_reads=data, size=size)
    else:
        access = Operation(kind, data, late_reads=kept, size=size)
    if not is_multiple:
        return bracketed(access, operands[place:], _registers)
    base = operands[0] if len(operands) > 1 else "sp!"
    place_of_first = f"[{base.rstrip('!')}]" + ("!" if base.endswith("!") else "")
    return bracketed(access, [place_of_first], _registers)
