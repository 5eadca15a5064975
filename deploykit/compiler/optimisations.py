"""The passes that a model compiles without, and the level from which each runs."""

from collections.abc import Iterable
from dataclasses import dataclass

from deploykit.errors import InputError, suggest

HIGHEST_LEVEL = 3
LEVELS = {
    "CanonicalizeBindings": 1,
    "RewriteDataflowReshape": 1,
    "StaticPlanBlockMemory": 1,
    "Schedule": 1,
    "IntegerOnly": 1,
    "FuseOps": 2,
    "PackIntegers": 2,
    "Attention": 2,
    "Approximate": 3,
    "Winograd": 3,
    "NarrowSums": 3,
    "Float16": 3,
}


@dataclass(frozen=True)
class Optimisations:
    disabled: frozenset[str] = frozenset()

    def runs(self, name: str) -> bool:
        return name not in self.disabled

    @property
    def is_integer_only(self) -> bool:
        return self.runs("IntegerOnly")


def suspects(disabled: frozenset[str]) -> list[str]:
    """The passes that still run, those that are cheapest to do without first."""
    return [name for name in reversed(LEVELS) if name not in disabled]


def disabled_passes(level: int, names: Iterable[str]) -> frozenset[str]:
    if not 0 <= level <= HIGHEST_LEVEL:
        raise InputError(f"--opt-level must be from 0 to {HIGHEST_LEVEL}, not {level}")
    by_folded = {name.casefold(): name for name in LEVELS}
    disabled = {name for name, least in LEVELS.items() if level < least}
    for name in names:
        if name.casefold() not in by_folded:
            raise InputError(f"--disable-pass: no pass '{name}' is optional", suggest(name, LEVELS))
        disabled.add(by_folded[name.casefold()])
    return frozenset(disabled)
