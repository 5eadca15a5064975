"""Finds where to cut a model whose last operators cannot be compiled."""

import json
from collections.abc import Collection, Sequence
from typing import NamedTuple

from deploykit.support.terminal import one_line


class Step(NamedTuple):
    """An operator, in any format."""

    inputs: Sequence[str]
    outputs: Sequence[str]
    is_refused: bool
    is_layer: bool


def values_before_tail(
    steps: Sequence[Step], inputs: Collection[str], outputs: Sequence[str]
) -> list[str]:
    """What is left to give if the refused steps go, and all after them. Empty if a layer would."""
    computed, lost, wanted = set(inputs), set[str](), list[str]()
    for step in steps:
        if step.is_refused or lost.intersection(step.inputs):
            if step.is_layer or set(inputs).intersection(step.inputs):
                return []
            lost.update(step.outputs)
            wanted += [name for name in step.inputs if name in computed]
        elif computed.intersection(step.inputs):
            computed.update(step.outputs)
    kept = [name for name in outputs if name not in lost]
    return list(dict.fromkeys(wanted + kept)) if wanted else []


def cutting_advice(values: Sequence[str]) -> str | None:
    if not values:
        return None
    return (
        "They are at the model's end, so a pipeline file can cut them off. Give this one in the "
        "model's place:\n  model: THE_MODEL\n"
        f"  outputs: {one_line(json.dumps(list(values), ensure_ascii=False))}\n"
        "It can decode detections too, as docs/pipelines.md describes."
    )
