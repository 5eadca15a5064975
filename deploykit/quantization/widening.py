"""Finds the few layers that must be wider than int8 for a model to keep its accuracy."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from deploykit.quantization.layers import Layers, Precision
from deploykit.support import progress

Precisions = Mapping[int, Precision]

# Where 16-bit activations leave more than this share of a layer's noise, its weights are at fault.
_WORTH_16_BITS = 0.25


@dataclass(frozen=True)
class Attempt:
    precisions: Precisions
    drop: float
    """In points of accuracy, or as the noise in decibels above the signal."""


def widen(
    layers: Layers,
    first: Attempt,
    goal: float,
    noise_of: Callable[[Precisions], float],
    drop_of: Callable[[Precisions], float],
) -> Attempt:
    """An attempt that meets the goal and has no layer wider than it needs, or else the nearest.

    A model whose every layer with weights is float is not quantized, and so is no answer.
    """
    floats = dict.fromkeys(layers.layers, Precision.FLOAT)
    noises = {}
    with progress.step("Measuring what each layer loses", len(layers.layers)) as advance:
        for layer in layers.layers:
            for precision in (Precision.INT8, Precision.INT16):
                noises[layer, precision] = noise_of({**floats, layer: precision})
            advance(1)
    best = last = first
    with progress.step("Widening the layers that lose most"):
        while last.drop > goal:
            precisions = _wider(layers, last.precisions, noises)
            if precisions is None:
                return best
            last = Attempt(precisions, drop_of(precisions))
            best = min(best, last, key=lambda attempt: attempt.drop)
        return _narrowed(last, goal, noises, drop_of)


def _wider(
    layers: Layers, precisions: Precisions, noises: Mapping[tuple[int, Precision], float]
) -> Precisions | None:
    """With one more step for the layer that loses most at its present precision."""
    integers = [layer for layer in layers.layers if precisions[layer] != Precision.FLOAT]
    for layer in sorted(integers, key=lambda layer: -noises[layer, precisions[layer]]):
        helps = noises[layer, Precision.INT16] < _WORTH_16_BITS * noises[layer, precisions[layer]]
        wider = {**precisions, layer: Precision.INT16 if helps else Precision.FLOAT}
        if any(wider[other] != Precision.FLOAT for other in layers.weighted):
            return wider
    return None


def _narrowed(
    attempt: Attempt,
    goal: float,
    noises: Mapping[tuple[int, Precision], float],
    drop_of: Callable[[Precisions], float],
) -> Attempt:
    """Takes back each widening that later ones made needless, from the least lossy layer on."""
    widened = [layer for layer, found in attempt.precisions.items() if found != Precision.INT8]
    for layer in sorted(widened, key=lambda layer: noises[layer, Precision.INT8]):
        for precision in (Precision.INT8, Precision.INT16):
            if precision < attempt.precisions[layer]:
                precisions = {**attempt.precisions, layer: precision}
                if (drop := drop_of(precisions)) <= goal:
                    attempt = Attempt(precisions, drop)
    return attempt
