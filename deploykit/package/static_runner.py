"""A model's static library, linked into a program that serves it."""

from dataclasses import dataclass
from pathlib import Path

from deploykit.compiler.backends.aot.frame import Frame


@dataclass(frozen=True, eq=False)
class StaticRunner:
    """A program that holds a model's exported library."""

    path: Path
    frame: Frame
    weight_bytes: int
