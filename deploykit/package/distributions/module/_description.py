"""What model.json says of the model beside it."""

from __future__ import annotations

import hashlib
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

FOLDER = Path(__file__).parent
FACTS = json.loads((FOLDER / "model.json").read_bytes())


class Tensor(NamedTuple):
    name: str
    dtype: str
    shape: list[int | str | None]
    """A size that is not a number is free."""
    max_shape: list[int]
    room: int
    """In elements."""
    varies: bool
    tensor_name: str
    """In the user's file. A TFLite signature may give it another."""
    scales: list[float]
    zero_points: list[int]
    axis: int


INPUTS, OUTPUTS, STATES = (
    [Tensor(**each) for each in FACTS[part]] for part in ("inputs", "outputs", "states")
)


def check_is_this_model(given: Any) -> None:
    """A program that names another model must not get this one's answers. None names this one."""
    if given is None:
        return
    is_content = isinstance(given, (bytes, bytearray, memoryview))
    path = Path("" if is_content else os.fspath(given))
    if FACTS["sha256"] and (is_content or path.is_file()):
        content = given if is_content else path.read_bytes()
        is_same = hashlib.sha256(content).hexdigest() == FACTS["sha256"]
    else:
        is_same = path.name == FACTS["model"]
    if not is_same:
        what = "that content" if is_content else str(path)
        raise ValueError(
            f"{__package__} was compiled from {FACTS['model']}, and cannot tell that {what} is "
            "the same model. Export that model, or name none."
        )
