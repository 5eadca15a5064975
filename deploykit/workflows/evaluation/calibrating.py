"""From a float model and a dataset to layers with ranges. Data that would mislead is refused."""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx

from deploykit.data.datasets import Samples
from deploykit.data.tensors import Array, Tensors, is_float
from deploykit.errors import InputError
from deploykit.quantization import heads, mixing
from deploykit.quantization.calibration import Survey
from deploykit.quantization.compensation import compensated_weights
from deploykit.quantization.cross_layer import with_even_channels
from deploykit.quantization.equalization import equalized
from deploykit.quantization.halves import HalfLayers
from deploykit.quantization.layers import LOGITS, Layers, Precision
from deploykit.quantization.low_bit import LowBitLayers
from deploykit.support import progress
from deploykit.workflows.evaluation.trials import Trials, spread

_FEW = 64
_MOST_NAMED = 5
_REAL_DATA = "Calibrate on a few hundred real inputs, prepared as they will be on the device."


class Calibration:
    def __init__(self, model: onnx.ModelProto, trials: Trials, narrowest: Precision) -> None:
        self._trials, self._model, self._clips = trials, model, narrowest == Precision.INT8
        _check_are_finite(trials.samples)
        self.survey = self._surveyed()
        # Only int8 clips a stray. float16 would overflow, so every sample must fit it.
        self.strays = self.survey.strays(model) if self._clips else []
        trials.set_aside(self.strays)
        self.added: list[int] = []
        """The judged samples that calibrate too."""
        self._check_says_something()
        if narrowest == Precision.FLOAT16:
            self.layers: Layers = self._half_layers()
            return
        if narrowest == Precision.INT4:
            ranges = self.survey.ranges(trials.calibrated)
            self.layers = LowBitLayers(
                model,
                ranges,
                trials.samples.rules.states,
                lambda names: trials.float_values(names, trials.calibrated),
            )
            return
        self._model, self._unequal = equalized(
            model,
            self.survey.ranges(trials.calibrated),
            lambda names: trials.float_values(names, trials.calibrated),
        )
        self._model = with_even_channels(self._model, self._watch_few)
        if self._model is not model or (self.strays and trials.samples.rules.states):
            self.survey = self._surveyed()
        with progress.step("Rounding the weights"):
            self._compensated = compensated_weights(self._model, self._watch_few)
        self._needed = trials.needed_ranges(spread(trials.calibrated, _FEW))
        self.layers = self._layers(trials.calibrated)

    def with_rare_values(self) -> Layers | None:
        """Layers whose ranges hold the few judged samples that go far beyond the others."""
        if not self._clips:
            return None
        beyond = self.survey.beyond(self._trials.judged, self._trials.calibrated)
        self.added = beyond
        return self._layers(sorted([*self._trials.calibrated, *beyond])) if beyond else None

    def notes(self) -> list[str]:
        notes = []
        if self.strays:
            notes.append(
                f"Set aside as stray, with values hundreds of times the others': "
                f"{self._named(self.strays)}. The quantized model clips such values."
            )
        if self.added:
            notes.append(
                f"These judged samples hold rare values, and so calibrated too: "
                f"{self._named(self.added)}."
            )
        return notes

    def _named(self, numbers: Sequence[int]) -> str:
        names = ", ".join(map(self._trials.samples.name_of, numbers[:_MOST_NAMED]))
        more = len(numbers) - _MOST_NAMED
        return f"{names} and {more:,} more" if more > 0 else names

    def _watch_few(self, names: Sequence[str]) -> Iterator[Tensors]:
        return self._trials.float_values(names, spread(self._trials.calibrated, _FEW), self._model)

    def _surveyed(self) -> Survey:
        names, numbers = heads.float_values(self._model), self._trials.numbers
        with progress.step("Calibrating", len(numbers)) as advance:

            def steps() -> Iterator[Tensors]:
                for values in self._trials.float_values(names, numbers, self._model):
                    yield values
                    advance(1)

            return Survey(names, numbers, steps())

    def _layers(self, numbers: Sequence[int]) -> Layers:
        model, ranges = self._model, self.survey.ranges(numbers)
        for output, (low, high) in self._needed.items():
            for name in heads.moved_into(model, output) & ranges.keys():
                ranges[name] = max(ranges[name][0], low), min(ranges[name][1], high)
        for output in self._trials.logits:
            ranges |= dict.fromkeys(heads.moved_into(model, output) & ranges.keys(), LOGITS)
        few = spread(numbers, _FEW)
        steps = self._trials.float_values(mixing.suspects(model), few, model)
        # No scale can be found for an input that was always zero.
        streamed = self._trials.samples.rules.streamed
        unseen = {spec.name for spec in streamed if ranges.get(spec.name) == (0, 0)}
        mixed = mixing.mixed_values(model, ranges, steps) | self._unequal | unseen
        return Layers(model, ranges, self._trials.samples.rules.states, mixed, self._compensated)

    def _half_layers(self) -> HalfLayers:
        model, trials = self._model, self._trials
        ranges = self.survey.ranges(trials.numbers)
        mixed = mixing.mixed_values(model, ranges, self._watch_few(mixing.suspects(model)))
        return HalfLayers(model, ranges, self.survey.shapes, trials.samples.rules.states, mixed)

    def _check_says_something(self) -> None:
        trials = self._trials
        numbers = trials.calibrated if len(trials.calibrated) > 1 else trials.numbers
        origin, samples = trials.samples.dataset.origin, trials.samples.take(numbers)
        first = next(samples)
        if all(np.array_equal(each[name], first[name]) for each in samples for name in first):
            kind = "the same" if any(array.any() for array in first.values()) else "zero"
            raise InputError(
                f"{origin}: the samples that calibrate are all {kind}, so they show no range",
                _REAL_DATA,
            )
        if not self.survey.do_products_vary(self._model, numbers):
            raise InputError(
                f"{origin}: the model's layers give the same values for every sample", _REAL_DATA
            )


def _check_are_finite(samples: Samples) -> None:
    for number, sample in enumerate(samples):
        for name, array in sample.items():
            if is_float(array.dtype.name) and not np.isfinite(array).all() and not _is_mask(array):
                kind = "a NaN" if np.isnan(array).any() else "an infinity"
                raise InputError(
                    f"{samples.dataset.origin}, {samples.name_of(number)}: '{name}' has {kind}, "
                    "which no integer can hold",
                    "Mend that sample, or leave it out.",
                )


def _is_mask(array: Array) -> bool:
    """Attention takes one of zeros and minus infinities."""
    return bool(((array == 0) | (array == -np.inf)).all())
