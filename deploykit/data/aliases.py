"""Inputs that have two names, as a TFLite tensor has its own and its signature's."""

from collections.abc import Mapping
from typing import TypeVar

from deploykit.errors import InputError

_Value = TypeVar("_Value")


def by_own_name(
    given: Mapping[str, _Value], aliases: Mapping[str, str], option: str
) -> dict[str, _Value]:
    """An option's values by each input's own name. No input may have one under each name."""
    called: dict[str, str] = {}
    for name in given:
        own = aliases.get(name, name)
        if own in called:
            raise InputError(f"{option} is given twice: '{called[own]}' and '{name}' are one input")
        called[own] = name
    return {own: given[name] for own, name in called.items()}
