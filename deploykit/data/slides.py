"""What --slide says of an input: it is a window, of which each run takes only the newest rows."""

import re
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import NamedTuple

from deploykit.errors import InputError


class Slide(NamedTuple):
    axis: int
    step: int
    """How many rows are new in each run."""


Slides = Mapping[str, str | Sequence[int]]
"""By input, 'AXIS:STEP' or those two numbers."""


def parse_slides(given: Slides) -> dict[str, Slide]:
    if not isinstance(given, Mapping):
        raise InputError("'slide' must give an axis and a step by name, as in {'x': (1, 8)}")
    return {name: _parsed(name, written) for name, written in given.items()}


def _parsed(name: str, written: object) -> Slide:
    numbers = written
    if isinstance(written, str):
        found = re.fullmatch(r"\s*(-?\d{1,9})\s*:\s*(-?\d{1,18})\s*", written)
        numbers = found and [int(number) for number in found.groups()]
    match numbers:
        case [Integral() as axis, Integral() as step] if int(step) > 0:
            return Slide(int(axis), int(step))
    raise InputError(
        f"--slide {name}={written}: not an axis and a step of at least 1",
        "Write it as NAME=AXIS:STEP, such as mel=1:8 for 8 new rows along axis 1.",
    )
