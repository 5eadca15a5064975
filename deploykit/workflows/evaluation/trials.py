"""Runs a float model and its quantized forms in ONNX Runtime, on the two halves of a dataset."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx

from deploykit.data.datasets import Labels, Samples
from deploykit.data.scoring import Distance, Tally
from deploykit.data.state import carried
from deploykit.data.tensors import Tensors, is_float
from deploykit.errors import InputError, ToolError
from deploykit.frontend.runner import ReferenceFailure
from deploykit.reference.onnx_runtimes import ONNX_RUNTIME, Reference
from deploykit.support import progress

MOST_CALIBRATED = 1000
# Each layer's loss takes two passes over these.
_MOST_PROBES = 64


@dataclass(frozen=True)
class Halves:
    """The numbers of the samples to calibrate on, and of those to judge on."""

    calibrated: Sequence[int]
    judged: Sequence[int]


def halves_of(samples: Samples) -> Halves:
    """Drawn at random, since a dataset may be sorted by class or alternate between them."""
    if len(samples) < 2:
        raise InputError(
            f"{samples.dataset.origin}: it holds one sample",
            "A model is calibrated and judged on different ones. A few hundred are usual.",
        )
    order = np.random.default_rng(0).permutation(len(samples))
    count = min(len(samples) // 2, MOST_CALIBRATED)
    return Halves(np.sort(order[:count]).tolist(), np.sort(order[count:]).tolist())


class Trials:
    """With state, each model runs the whole stream and carries its own, whichever steps count."""

    def __init__(
        self, model: onnx.ModelProto, samples: Samples, labels: Labels | None, scores: str
    ) -> None:
        self.halves = halves_of(samples)
        self._float, self._samples, self._labels, self._scores = model, samples, labels, scores
        self._outputs = [value.name for value in model.graph.output]
        states = {state.output for state in samples.rules.states}
        self._compared = [name for name in self._outputs if name not in states] or self._outputs

    def calibration_inputs(self) -> Iterator[Tensors]:
        """Each has the state that the float model had reached."""
        numbers = self.halves.calibrated
        with progress.step("Calibrating", len(numbers)) as advance:
            for number, (inputs, outputs) in zip(
                numbers, self._steps(self._float, numbers), strict=True
            ):
                self._check_finite(number, inputs, outputs)
                yield inputs
                advance(1)

    def tally(self, model: onnx.ModelProto) -> Tally:
        assert self._labels
        tally, numbers = Tally(self._scores, self._labels.largest), self.halves.judged
        pairs = zip(self._steps(model, numbers), self._labels.take(numbers), strict=True)
        for (_, outputs), labels in pairs:
            tally.add(outputs[self._scores], labels)
        return tally

    def snr_db(self, model: onnx.ModelProto) -> dict[str, float]:
        """Of each output that is no state, on the judged samples."""
        expected = (outputs for _, outputs in self._steps(self._float, self.halves.judged))
        distances = self._distances(model, self.halves.judged, expected)
        return {name: found.snr_db for name, found in distances.items()}

    def noise(self, model: onnx.ModelProto) -> float:
        """As a share of the signal, summed over the outputs, on a few calibration samples."""
        numbers, expected = self._probes
        distances = self._distances(model, numbers, iter(expected)).values()
        return math.fsum(found.noise / (found.signal or 1) for found in distances)

    @cached_property
    def _probes(self) -> tuple[Sequence[int], list[Tensors]]:
        numbers = self.halves.calibrated
        _, first = next(self._steps(self._float, numbers[:1]))
        # Class numbers seldom change, so they take every sample to show a loss.
        floats = [name for name in self._compared if is_float(first[name].dtype.name)]
        if floats and self._samples.rules.states:
            numbers = numbers[:_MOST_PROBES]
        elif floats:
            numbers = numbers[:: math.ceil(len(numbers) / _MOST_PROBES)]
        steps = self._steps(self._float, numbers)
        return numbers, [{n: outputs[n] for n in floats or self._compared} for _, outputs in steps]

    def _distances(
        self, model: onnx.ModelProto, numbers: Sequence[int], expected: Iterator[Tensors]
    ) -> dict[str, Distance]:
        distances = defaultdict[str, Distance](Distance)
        for (_, outputs), wanted in zip(self._steps(model, numbers), expected, strict=True):
            for name in filter(wanted.__contains__, self._compared):
                distances[name].add(outputs[name], wanted[name])
        return distances

    def _steps(
        self, model: onnx.ModelProto, numbers: Sequence[int]
    ) -> Iterator[tuple[Tensors, Tensors]]:
        """The inputs and outputs at those samples."""
        samples, rules, wanted = self._samples, self._samples.rules, set(numbers)
        run = range(numbers[-1] + 1) if rules.states else numbers
        try:
            reference = Reference(model, self._outputs, ONNX_RUNTIME)
        except ReferenceFailure as failure:
            raise _our_fault(failure) from failure
        steps = carried(reference.run, samples.take(run), rules.states, rules.afresh)
        for number in run:
            try:
                step = next(steps)
            except ReferenceFailure as failure:
                if model is not self._float:
                    raise _our_fault(failure) from failure
                message = f"the model cannot take these inputs: {failure}"
                raise InputError(f"{samples.name_of(number)}: {message}") from failure
            if number in wanted:
                yield step

    def _check_finite(self, number: int, inputs: Tensors, outputs: Tensors) -> None:
        for name, array in itertools.chain(inputs.items(), outputs.items()):
            if is_float(array.dtype.name) and np.isnan(array).any():
                raise InputError(
                    f"{self._samples.dataset.origin}, {self._samples.name_of(number)}: "
                    f"'{name}' has a NaN, so no range can be calibrated"
                )


def _our_fault(failure: ReferenceFailure) -> ToolError:
    return ToolError(
        f"the quantized model does not run: {failure}",
        "This is a fault in deploykit, not in the model.",
    )
