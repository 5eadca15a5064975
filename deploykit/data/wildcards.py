"""Names in options, in which * stands for any text. No other character is special."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import TypeVar

from deploykit.errors import InputError

_Value = TypeVar("_Value")


def matches(pattern: str, names: Iterable[str]) -> dict[str, tuple[str, ...]]:
    """The names that fit, each with the text that each * stands for."""
    expression = re.compile("(.*?)".join(map(re.escape, re.split(r"\*+", pattern))), re.DOTALL)
    return {name: found.groups() for name in names if (found := expression.fullmatch(name))}


def is_pattern(text: str, names: Collection[str]) -> bool:
    """A model's own name means itself, even if it holds a *."""
    return "*" in text and text not in names


def merged(
    spelled_out: Mapping[str, _Value], by_pattern: Mapping[str, Mapping[str, _Value]], option: str
) -> dict[str, _Value]:
    """A name that is spelled out overrides the patterns, which must agree with each other."""
    found: dict[str, tuple[str, _Value]] = {}
    for pattern, values in by_pattern.items():
        for name in (name for name in values if name not in spelled_out):
            earlier, value = found.setdefault(name, (pattern, values[name]))
            if value != values[name]:
                raise InputError(f"{option}: '{earlier}' and '{pattern}' disagree about '{name}'")
    return {**{name: value for name, (_, value) in found.items()}, **spelled_out}
