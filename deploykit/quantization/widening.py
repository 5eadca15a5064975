"""Finds the layers that must be widened for a model to meet a goal, at the least cost."""

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass

from deploykit.quantization.layers import Layers, Precision, Precisions
from deploykit.support import progress

Noises = Mapping[Hashable, float]
"""Powers, by what the goal asks for. Those of different layers add up."""

# Noises add only roughly, so the model is judged again when one should have fallen by this factor.
_LONGEST_STRIDE = 3
# A step that is free must still be worth taking.
_LEAST_COST = 0.002
_MOST_CANDIDATES = 24
_PROBES_DOUBT = 1.05


@dataclass(frozen=True)
class Attempt:
    precisions: Precisions
    excesses: Noises
    """Each noise as a multiple of what the goal allows."""

    @property
    def excess(self) -> float:
        return max(self.excesses.values(), default=0)

    @property
    def passes(self) -> bool:
        return self.excess <= 1


class Search:
    """A greedy knapsack: each step takes away the most noise for its cost."""

    def __init__(
        self,
        layers: Layers,
        cost_of: Callable[[Precisions], float],
        probe: Callable[[Precisions], Noises],
        judge: Callable[[Precisions], Attempt],
    ) -> None:
        """`probe` is quick, and only ranks the layers. `judge` decides."""
        self._layers, self._cost_of, self._judge = layers, cost_of, judge
        self._floats = dict.fromkeys(layers.layers, Precision.FLOAT)
        self._noises: dict[tuple[int, Precision], Noises] = {}
        with progress.step("Measuring what each layer loses", len(layers.layers)) as advance:
            for layer in layers.layers:
                for precision in layers.choices(layer)[:-1]:
                    self._noises[layer, precision] = probe({**self._floats, layer: precision})
                advance(1)

    def widen(self, first: Attempt) -> Attempt:
        """An attempt that passes and has no layer wider than it needs, or else the nearest.

        A model whose every layer with weights is float is not quantized, and so is no answer.
        """
        best = last = first
        with progress.step("Widening the layers that gain most for their cost"):
            while not last.passes and (precisions := self._stride(last)) != last.precisions:
                last = self._judge(precisions)
                best = min(best, last, key=lambda attempt: attempt.excess)
            if not last.passes:
                last = self._judge(self._widest(best))
            if not last.passes:
                return min(best, last, key=lambda attempt: attempt.excess)
            return self._narrowed(last)

    def _stride(self, attempt: Attempt) -> Precisions:
        """With as many steps as should bring one of the noises within the goal."""
        precisions = attempt.precisions
        totals = self._totals(attempt)
        factors = {key: min(attempt.excesses[key], _LONGEST_STRIDE) for key in totals}
        while wider := self._step(precisions, totals):
            precisions = wider
            if any(self._total(wider, key) * factors[key] <= totals[key] for key in totals):
                break
        return precisions

    def _step(self, precisions: Precisions, totals: Noises) -> Precisions | None:
        gains = {
            (layer, wider): self._share(layer, present, totals) - self._share(layer, wider, totals)
            for layer, present in precisions.items()
            for wider in self._layers.choices(layer)
            if wider > present
        }
        cost = self._cost_of(precisions)
        options = []
        for layer, wider in sorted(gains, key=lambda step: -gains[step]):
            changed = {**precisions, layer: wider}
            if gains[layer, wider] > 0 and self._is_quantized(changed):
                added = max(self._cost_of(changed) - cost, 0) + _LEAST_COST
                options.append((gains[layer, wider] / added, changed))
            if len(options) == _MOST_CANDIDATES:
                break
        return max(options, key=lambda option: option[0])[1] if options else None

    def _is_quantized(self, precisions: Precisions) -> bool:
        return any(precisions[layer] != Precision.FLOAT for layer in self._layers.weighted)

    def _widest(self, attempt: Attempt) -> Precisions:
        """Only the quietest layer with weights is in integers."""
        totals = self._totals(attempt)
        steps = [(layer, self._layers.choices(layer)[-2]) for layer in self._layers.weighted]
        layer, precision = min(steps, key=lambda step: self._share(step[0], step[1], totals))
        return {**self._floats, layer: precision}

    def _narrowed(self, attempt: Attempt) -> Attempt:
        """Takes back each widening that later ones made needless, or swaps it for a cheaper one."""
        narrowest = {layer: self._layers.choices(layer)[0] for layer in attempt.precisions}

        def cost_without(layer: int) -> float:
            return self._cost_of({**attempt.precisions, layer: narrowest[layer]})

        widened = [n for n, found in attempt.precisions.items() if found != narrowest[n]]
        for layer in sorted(widened, key=cost_without):
            cost, present = self._cost_of(attempt.precisions), attempt.precisions[layer]
            others = [each for each in self._layers.choices(layer) if each != present]
            changes = [{**attempt.precisions, layer: each} for each in others]
            for precisions in sorted(filter(self._is_quantized, changes), key=self._cost_of):
                slack = _LEAST_COST if precisions[layer] < present else -_LEAST_COST
                is_dearer = self._cost_of(precisions) > cost + slack
                if is_dearer or not self._may_pass(attempt, precisions):
                    continue
                if (tried := self._judge(precisions)).passes:
                    attempt = tried
                    break
        return attempt

    def _may_pass(self, attempt: Attempt, precisions: Precisions) -> bool:
        """Spares the judging of what the probes rule out."""
        return all(
            excess * self._total(precisions, key)
            <= _PROBES_DOUBT * self._total(attempt.precisions, key)
            for key, excess in attempt.excesses.items()
        )

    def _totals(self, attempt: Attempt) -> Noises:
        """What the probes found of each noise that is too large."""
        failing = [key for key, excess in attempt.excesses.items() if excess > 1]
        return {key: total for key in failing if (total := self._total(attempt.precisions, key))}

    def _total(self, precisions: Precisions, key: Hashable) -> float:
        return math.fsum(self._noise(*step, key) for step in precisions.items())

    def _share(self, layer: int, precision: Precision, totals: Noises) -> float:
        return sum(self._noise(layer, precision, key) / total for key, total in totals.items())

    def _noise(self, layer: int, precision: Precision, key: Hashable) -> float:
        """A NaN from one layer must not hide the others."""
        return 0 if precision == Precision.FLOAT else min(self._noises[layer, precision][key], 1e12)
