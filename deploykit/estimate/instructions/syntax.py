"""Reading assembly as capstone prints it, which is more exact than its lists of registers."""

import re
from collections.abc import Callable

from deploykit.estimate.instructions.operation import Address, Operation


def split_operands(text: str) -> list[str]:
    """At each comma that is outside brackets and braces."""
    return [part.strip() for part in re.findall(r"(?:\{.*?\}|\[.*?\]|[^,])+", text)]


def constant(text: str) -> int | None:
    found = re.fullmatch(r"#?(-?(?:0x[0-9a-f]+|\d+))", text.strip())
    return int(found[1], 0) if found else None


def kind_of(name: str, patterns: dict[str, str], otherwise: str) -> str:
    """The first kind whose pattern matches the whole name."""
    return next((kind for kind, rule in patterns.items() if re.fullmatch(rule, name)), otherwise)


def step_of(writes: list[int], reads: list[int], amount: str, sign: int = 1) -> Address | None:
    """What an addition does, if it adds a constant to a register in place."""
    value = constant(amount)
    if value is None or len(writes) != 1 or reads != writes:
        return None
    return Address(writes[0], sign * value)


def displaced(text: str, registers: Callable[[str], list[int]]) -> Address | None:
    """An address such as `8(sp)`."""
    offset, _, inside = text.partition("(")
    base, value = registers(inside), constant(offset or "0")
    return Address(base[0], value) if base and value is not None else None


def bracketed(
    access: Operation, operands: list[str], registers: Callable[[str], list[int]]
) -> Operation:
    """Adds an address of ARM's: `[base, offset]`, then any `!` or step."""
    place, *after = operands
    used = registers(", ".join(operands))
    access = access._replace(reads=used)
    if not used or not place.startswith("["):
        return access
    _, _, rest = place.strip("[]!").partition(",")
    offset = constant(rest or "0")
    if offset is not None:
        access = access._replace(address=Address(used[0], offset))
    if not after and not place.endswith("!"):
        return access
    # With no offset, `!` steps by what was moved.
    step = constant(after[0]) if after else offset if rest else access.size
    stepped = None if step is None else Address(used[0], step)
    return access._replace(updates=used[:1], stepped=stepped)
