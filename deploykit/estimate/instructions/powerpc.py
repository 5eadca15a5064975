"""PowerPC, without vectors."""

import re

from deploykit.estimate.instructions.operation import FIRST_FLOAT, FLAGS, Address, Operation
from deploykit.estimate.instructions.syntax import displaced, kind_of, split_operands, step_of

_BANKS = {"r": 0, "f": FIRST_FLOAT, "cr": FLAGS}
_KINDS = {
    "branch": r"b.*",
    "prefetch": r"dcbt(st)?",
    "float_load": r"lf.*",
    "float_store": r"stf.*",
    "load": r"l(?!is?$|wsync).*",
    "store": r"st.*",
    "multiply": r"mul.*",
    "divide": r"div.*",
    "float_multiply_add": r"fn?m(add|sub).*",
    "float_divide": r"f(div|sqrt).*",
    "float": r"f.*|ef.*",
}


def _registers(text: str) -> list[int]:
    return [_BANKS[bank] + int(number) for bank, number in re.findall(r"\b(r|f|cr)(\d+)", text)]


def decode(name: str, text: str) -> Operation:
    kind = kind_of(name, _KINDS, "alu")
    first, *others = split_operands(text) or [""]
    writes, reads = _registers(first), _registers(", ".join(others))
    if kind == "branch":
        is_conditional = re.match(r"b(eq|ne|lt|le|gt|ge)", name)
        return Operation(kind, reads=writes or ([FLAGS] if is_conditional else []))
    if kind == "prefetch":
        address = Address(reads[0], 0) if reads and not writes else None
        return Operation(kind, reads=writes + reads, address=address)
    if kind.endswith(("load", "store")):
        size = 4 * (32 - writes[0]) if name.endswith("mw") else 4
        access = Operation(kind, reads=reads, size=size, address=displaced(others[0], _registers))
        if re.search(r"ux?$", name):
            access = access._replace(updates=reads[:1], stepped=access.address)
        return (
            access._replace(writes=writes) if "load" in kind else access._replace(late_reads=writes)
        )
    if name.startswith("mt") or (name.startswith("cmp") and not first.startswith("cr")):
        return Operation(kind, [FLAGS] if name.startswith("cmp") else [], writes + reads)
    stepped = step_of(writes, reads, others[-1]) if name == "addi" else None
    late = writes if name.startswith("rlwimi") else []
    if name.endswith("."):
        writes = [*writes, FLAGS]
    return Operation(kind, writes, reads, late, stepped=stepped)
