"""Runs a float model and its quantized forms in ONNX Runtime, on the two halves of a dataset."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from deploykit.data.datasets import Samples
from deploykit.data.distance import Distance
from deploykit.data.scoring import Agreement, Tally
from deploykit.data.spool import Spool
from deploykit.data.state import carried
from deploykit.data.tensors import Tensors, is_float
from deploykit.errors import InputError, ToolError
from deploykit.frontend.runner import ReferenceFailure
from deploykit.quantization import heads
from deploykit.quantization.calibration import Range
from deploykit.reference.onnx_runtimes import ONNX_RUNTIME, Reference
from deploykit.workflows.evaluation.piping import MOST_SPOOLED_BYTES, Decoder
from deploykit.workflows.evaluation.scorecard import Scorecard, Scoring

MOST_CALIBRATED = 1000
# Each layer's loss takes two passes over the probes, so large outputs get few of them.
_MOST_PROBES, _FEWEST_PROBES, _PROBED_VALUES = 64, 4, 100_000
# A picture holds a box or two, however large the outputs that they come from.
_MEASURED_PROBES = 12
_BYTES_WORTH_THREADS = 100_000

Run = Callable[[Tensors], Tensors]


@dataclass(frozen=True)
class Judgement:
    distances: Mapping[str, Distance]
    """Of each output that is no state."""
    tally: Tally | None
    card: Scorecard
    agreement: Agreement


class Trials:
    """With state, each model runs the whole stream and carries its own, whichever steps count."""

    def __init__(
        self,
        model: onnx.ModelProto,
        samples: Samples,
        scoring: Scoring,
        scores: str,
        decoder: Decoder | None,
    ) -> None:
        """Of a pipeline, `model` and `samples` are the bare model's, and `scoring` the whole's."""
        if len(samples) < 2:
            raise InputError(
                f"{samples.dataset.origin}: it holds one sample",
                "A model is calibrated and judged on different ones. A few hundred are usual.",
            )
        self.samples, self._float, self._scores = samples, model, scores
        self._scoring, self._labels, self._decoder = scoring, scoring.classes, decoder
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
        self._kept = Spool(MOST_SPOOLED_BYTES)

    def float_values(
        self, names: Sequence[str], numbers: Sequence[int], model: onnx.ModelProto | None = None
    ) -> Iterator[Tensors]:
        """Those values, the inputs and the outputs of the float model, or of one equal to it."""
        yield from self._steps(self._loaded(model or self._float, names), numbers, is_users=True)

    def float_tally(self) -> Tally | None:
        """On the judged samples, once all of them have shown that the labels fit."""
        if not self._labels:
            return None
        whole = self._tally(self.float_values((), self.numbers), self.numbers)
        self._labels.check_fit(whole, self.numbers)
        return self._tally(self.float_values((), self.judged), self.judged)

    @property
    def logits(self) -> Sequence[str]:
        """The outputs that a pipeline takes the Sigmoid of."""
        return self._decoder.logits if self._decoder else ()

    def needed_ranges(self, numbers: Sequence[int]) -> dict[str, Range]:
        """Of a detector's outputs: beyond these, their values make no difference."""
        if not self._decoder or not self._scoring.decoded or self._scoring.decoded.kind != "boxes":
            return {}
        return self._decoder.needed_ranges(self.float_values((), numbers))

    def float_card(self) -> Scorecard:
        """Of the float model on the judged samples, beside itself."""
        card = Scorecard(self._scoring, self.judged, may_fail=not self._scoring.has_labels)
        if self._is_carded:
            for wanted in map(self._results, self._expected(self.judged)):
                card.add(wanted, wanted)
        if card.scorer:
            card.scorer.check_fit()
        return card

    def load(self, model: onnx.ModelProto) -> Run:
        """A quantized model, to be judged."""
        return self._loaded(model, self.compared)

    def judge(self, run: Run, numbers: Sequence[int], is_probe: bool = False) -> Judgement:
        distances = {name: Distance(name in self._with_scores) for name in self.compared}
        card, agreement = Scorecard(self._scoring, numbers, is_probe), Agreement(self._scores)

        def measured() -> Iterator[Tensors]:
            steps = self._steps(run, numbers, is_users=False)
            for values, wanted in zip(steps, self._expected(numbers), strict=True):
                for name, distance in distances.items():
                    distance.add(values[name], wanted[name])
                if self._is_carded:
                    card.add(self._results(values), self._results(wanted))
                elif not is_probe:
                    agreement.add(values[self._scores], wanted[self._scores], None)
                yield values

        if self._labels:
            return Judgement(distances, self._tally(measured(), numbers), card, agreement)
        for _ in measured():
            pass
        return Judgement(distances, None, card, agreement)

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
        if differences := judgement.card.differences:
            rows = np.argsort(-np.array(differences), kind="stable")[: _MEASURED_PROBES // 2]
            worst = [self.judged[row] for row in rows]
            return sorted({*worst, *spread(self.judged, _MEASURED_PROBES // 2)})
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

    @property
    def _is_carded(self) -> bool:
        return bool(self._scoring.measure or self._scoring.metric)

    def _results(self, values: Tensors) -> Tensors:
        """What the user's own model or pipeline gives."""
        return self._decoder(values) if self._decoder else {n: values[n] for n in self._outputs}

    def _expected(self, numbers: Sequence[int]) -> Iterator[Tensors]:
        """The float model's answers, which are kept for the next trial while there is room."""
        missing = {number: None for number in numbers if number not in self._kept}
        steps = self.float_values(self.compared, list(missing))
        for number in numbers:
            if number in missing:
                values = next(steps)
                wanted = {name: values[name] for name in (*self.compared, *self._outputs)}
                self._kept.offer(number, wanted)
            yield wanted if number in missing else self._kept[number]

    def _loaded(self, model: onnx.ModelProto, names: Sequence[str]) -> Run:
        model = _exposing(model, names)
        outputs = [value.name for value in model.graph.output]
        try:
            return Reference(model, outputs, ONNX_RUNTIME, self._threads).run
        except ReferenceFailure as failure:
            raise _our_fault(failure) from failure

    def _steps(self, run: Run, numbers: Sequence[int], is_users: bool) -> Iterator[Tensors]:
        samples, rules, wanted = self.samples, self.samples.rules, set(numbers)
        taken = [n for n in self.numbers if n <= numbers[-1]] if rules.states else numbers
        steps = carried(run, samples.take(taken), rules.states, rules.afresh)
        for number in taken:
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
