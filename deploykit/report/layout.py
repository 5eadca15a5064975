"""Plain-text layout. Lines are never wrapped or cut, so that logs can be searched."""

import math
from collections.abc import Iterable, Mapping, Sequence

from deploykit.support.terminal import one_line
from deploykit.workflows.results.build import Tensor

ON_GENERATED_INPUTS = " (on generated inputs; depends on the data)"
"""Follows a figure that may be far too low."""


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"


def rough(value: float) -> str:
    """To three digits, where more would claim a precision that the figure lacks."""
    return figure(float(f"{value:.3g}"))


def size(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} KB"


def percent(share: float) -> str:
    return f"{share:.2%}"


def decibels(value: float) -> str:
    return "exact" if value == math.inf else f"{value:.1f} dB"


def place(profile: str, device: str, emulated: bool) -> str:
    return f"{profile} ({device}{', emulated' if emulated else ''})"


def tensor(described: Tensor) -> str:
    return f"{one_line(described.name)} {described.dtype} [{', '.join(map(str, described.shape))}]"


def few(names: Sequence[str], most: int = 3) -> str:
    """A layer is known by its Conv, not by the conversions around it, so those come last."""
    ordered = sorted(names, key=lambda name: "quantizelinear" in name.lower())
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return one_line(", ".join(ordered[:most])) + rest


def counts(by_name: Mapping[str, int]) -> str:
    """The commonest first."""
    ordered = sorted(by_name.items(), key=lambda item: -item[1])
    return ", ".join(f"{count:,} {name}" for name, count in ordered)


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    rows = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [("  " + "  ".join(map(str.ljust, row, widths))).rstrip() for row in rows]


def notes(texts: Iterable[str]) -> list[str]:
    return [f"Note: {text}" for text in texts]


def lines(*texts: str) -> str:
    return "\n".join(texts)
