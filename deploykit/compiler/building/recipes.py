"""How some values were made, for a reader that can do that work itself.

A Slice, say, emits its kernel and leaves a recipe. A layer that follows the recipe reads the
Slice's input. If all readers do, nothing needs the kernel, and it is dropped.
"""

from dataclasses import dataclass

from deploykit.compiler.building.values import Computed


@dataclass(frozen=True)
class Recipe:
    """Its axes are those of memory, so that a Transpose changes nothing."""


@dataclass(frozen=True)
class Span:
    """A stretch of a tensor's last axis."""

    tensor: Computed
    first: int
    count: int


@dataclass(frozen=True)
class Joined(Recipe):
    """Along the last axis."""

    spans: tuple[Span, ...]


@dataclass(frozen=True)
class Padded(Recipe):
    tensor: Computed
    widths: tuple[tuple[int, int], ...]
    """Before and after each axis."""
    fill: float
