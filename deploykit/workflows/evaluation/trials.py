"""Runs a float model and its quantized forms in ONNX Runtime, on the two halves of a dataset."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from deploykit.data.datasets import Samples
from deploykit.data.distance import Distance
from deploykit.data.labels import Labels
from deploykit.data.scoring import Tally
from deploykit.data.state import carried
from deploykit.data.tensors import Tensors, is_float
from deploykit.errors import InputError, ToolError
from deploykit.frontend.runner import ReferenceFailure
from deploykit.quantization import heads
from deploykit.reference.onnx_runtimes import ONNX_RUNTIME, Reference

MOST_CALIBRATED = 1000
# Each layer's loss takes two passes over the probes, so large outputs get few of them.
_MOST_PROBES, _FEWEST_PROBES, _PROBED_VALUES = 64, 4, 100_000
_MOST_KEPT_BYTES = 2**28
_BYTES_WORTH_THREADS = 100_000


@dataclass(frozen=True)
class Judgement:
    distances: Mapping[str, Distance]
    """Of each output that is no state."""
    tally: Tally | None


class Trials:
    """With state, each model runs the whole stream and carries its own, whichever steps count."""

    def __init__(
        self, model: onnx.ModelProto, samples: Samples, labels: Labels | None, scores: str
    ) -> None:
        if len(samples) < 2:
            raise InputError(
                f"{samples.dataset.origin}: it holds one sample",
                "A model is calibrated and judged on different ones. A few hundred are usual.",
            )
        self.samples, self._float, self._labels, self._scores = samples, model, labels, scores
        states, judged = (
            {state.output for state in samples.rules.states},
            heads.judged_values(model),
        )
        self.compared = [name for name in judged if name not in states] or judged
        makers = heads.makers_of(model)
        self._with_scores = {name for name in judged if heads.score_makers(makers, name)}
        self._threads = 1 if model.ByteSize() < _BYTES_WORTH_THREADS else 0
        self.set_aside(())

    def set_aside(self, strays: Collection[int]) -> None:
        """Draws the halves at random from the others, since a dataset may be sorted by class."""
        self.numbers = [number for number in range(len(self.samples)) if number not in strays]
        order = np.random.default_rng(0).permutation(self.numbers)
        count = min(len(order) // 2, MOST_CALIBRATED)
        self.calibrated: list[int] = np.sort(order[:count]).tolist()
        self.judged: list[int] = np.sort(order[count:]).tolist()
        self._kept: dict[tuple[int, ...], list[Tensors]] = {}

    def float_values(
        self, names: Sequence[str], numbers: Sequence[int], model: onnx.ModelProto | None = None
    ) -> Iterator[Tensors]:
        """Those values, the inputs and the outputs of the float model, or of one equal to it."""
        return self._steps(model or self._float, names, numbers, is_users=True)

    def float_tally(self) -> Tally | None:
        """On the judged samples, once all of them have shown that the labels fit."""
        if not self._labels:
            return None
        whole = self._tally(self.float_values((), self.numbers), self.numbers)
        self._labels.check_fit(whole, self.numbers)
        return self._tally(self.float_values((), self.judged), self.judged)

    def judge(self, model: onnx.ModelProto, numbers: Sequence[int]) -> Judgement:
        distances = {name: Distance(name in self._with_scores) for name in self.compared}

        def measured() -> Iterator[Tensors]:
            steps = self._steps(model, self.compared, numbers, is_users=False)
            for values, wanted in zip(steps, self._expected(numbers), strict=True):
                for name, distance in distances.items():
                    distance.add(values[name], wanted[name])
                yield values

        if self._labels:
            return Judgement(distances, self._tally(measured(), numbers))
        for _ in measured():
            pass
        return Judgement(distances, None)

    def probes(self, judgement: Judgement) -> list[int]:
        """A few of the judged samples: those that fared worst, and others from first to last."""
        distances = judgement.distances.values()
        # Class numbers seldom change, so they take every sample to show a loss.
        if all(distance.is_class_numbers for distance in distances):
            return self.judged
        size = sum(distance.count for distance in distances) / len(self.judged)
        count = int(np.clip(_PROBED_VALUES / max(size, 1), _FEWEST_PROBES, _MOST_PROBES))
        if self.samples.rules.states:
            return self.judged[:_MOST_PROBES]
        noises = np.array([[noise for _, noise in each.samples] for each in distances]).clip(
            0, 1e30
        )
        shares = (noises / (noises.sum(1, keepdims=True) + 1e-300)).max(0)
        worst = [self.judged[row] for row in np.argsort(-shares, kind="stable")[: count // 2]]
        return sorted({*worst, *spread(self.judged, count // 2)})

    def _tally(self, steps: Iterable[Tensors], numbers: Sequence[int]) -> Tally:
        assert self._labels
        tally = self._labels.tally(self._scores)
        for values, labels in zip(steps, self._labels.take(numbers), strict=True):
            tally.add(values[self._scores], labels)
        return tally

    def _expected(self, numbers: Sequence[int]) -> Iterator[Tensors]:
        """The float model's answers, which are kept for the next trial if they are not too many."""
        if tuple(numbers) in self._kept:
            yield from self._kept[tuple(numbers)]
            return
        kept: list[Tensors] = []
        for values in self.float_values(self.compared, numbers):
            wanted = {name: values[name] for name in self.compared}
            if sum(array.nbytes for array in wanted.values()) * len(numbers) <= _MOST_KEPT_BYTES:
                kept.append(wanted)
            yield wanted
        if len(kept) == len(numbers):
            self._kept[tuple(numbers)] = kept

    def _steps(
        self, model: onnx.ModelProto, names: Sequence[str], numbers: Sequence[int], is_users: bool
    ) -> Iterator[Tensors]:
        samples, rules, wanted = self.samples, self.samples.rules, set(numbers)
        run = [n for n in self.numbers if n <= numbers[-1]] if rules.states else numbers
        try:
            model = _exposing(model, names)
            outputs_wanted = [value.name for value in model.graph.output]
            reference = Reference(model, outputs_wanted, ONNX_RUNTIME, self._threads)
        except ReferenceFailure as failure:
            raise _our_fault(failure) from failure
        steps = carried(reference.run, samples.take(run), rules.states, rules.afresh)
        for number in run:
            try:
                inputs, outputs = next(steps)
            except ReferenceFailure as failure:
                if not is_users:
                    raise _our_fault(failure) from failure
                message = f"the model cannot take these inputs: {failure}"
                raise InputError(f"{samples.name_of(number)}: {message}") from failure
            if is_users:
                self._check_has_no_nan(number, {name: outputs[name] for name in self._outputs})
            if number in wanted:
                yield {**inputs, **outputs}

    @property
    def _outputs(self) -> list[str]:
        return [value.name for value in self._float.graph.output]

    def _check_has_no_nan(self, number: int, outputs: Tensors) -> None:
        for name, array in outputs.items():
            if is_float(array.dtype.name) and np.isnan(array).any():
                raise InputError(
                    f"{self.samples.dataset.origin}, {self.samples.name_of(number)}: the float "
                    f"model's output '{name}' has a NaN, so nothing can be held to it",
                    "Mend that sample, or leave it out.",
                )


def spread(numbers: Sequence[int], most: int) -> list[int]:
    return list(numbers[:: math.ceil(len(numbers) / most)])


def _exposing(model: onnx.ModelProto, names: Sequence[str]) -> onnx.ModelProto:
    given = {value.name for value in (*model.graph.input, *model.graph.output)}
    if not (hidden := [name for name in dict.fromkeys(names) if name not in given]):
        return model
    exposed = onnx.ModelProto.FromString(model.SerializeToString())
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in hidden)
    return exposed


def _our_fault(failure: ReferenceFailure) -> ToolError:
    return ToolError(
        f"the quantized model does not run: {failure}",
        "This is a fault in deploykit, not in the model.",
    )
