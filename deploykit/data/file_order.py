"""The order of the files in a dataset's folder."""

import re
from collections import Counter
from collections.abc import Sequence
from decimal import Decimal
from pathlib import PurePath

_INTEGER = re.compile(r"([0-9]+)")
_DECIMAL = re.compile(r"((?<![0-9.])[0-9]+\.[0-9]+(?![0-9]|\.[0-9])|[0-9]+)")
_LEADING_NUMBER = re.compile(r"([^0-9]*)([0-9]+)[-_. ]")


def in_order(names: Sequence[str]) -> list[str]:
    """Numbered files go by their numbers, and any others as `sorted` has them."""
    if not _are_numbered(names):
        return sorted(names)
    return by_numbers(names, with_fractions=_have_fractions(names))


def by_numbers(names: Sequence[str], with_fractions: bool = False) -> list[str]:
    """Natural order, in which 10 comes after 9. With fractions, 1.25 comes before 1.5."""
    pattern = _DECIMAL if with_fractions else _INTEGER

    def key(name: str) -> tuple[list[str | Decimal], str]:
        parts = pattern.split(name.lower())
        return [Decimal(part) if i % 2 else part for i, part in enumerate(parts)], name

    return sorted(names, key=key)


def _are_numbered(names: Sequence[str]) -> bool:
    """Whether their digits count something, as those of a hash do not."""
    leading = [found.groups() for name in names if (found := _LEADING_NUMBER.match(name))]
    if len({prefix for prefix, _ in leading}) == 1 and len(set(leading)) == len(names):
        return True
    patterns = Counter(_INTEGER.sub("0", PurePath(name).stem.lower()) for name in names)
    if len(patterns) > 1 and len({len(name) for name in names}) == 1:
        return False
    shared = sum(count for count in patterns.values() if count > 1)
    return 2 * shared > len(names)


def _have_fractions(names: Sequence[str]) -> bool:
    """A counter after a dot, as in 1.9 and 1.10, gives itself away by a needless zero."""
    numbers = (number for name in names for number in _DECIMAL.findall(name))
    fractions = [number.partition(".")[2] for number in numbers if "." in number]
    return not any(len(digits) > 1 and digits.endswith("0") for digits in fractions)
