"""What a model is scored by, for `evaluate` and `quantize` alike, and the card that sums it up."""

import itertools
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from deploykit.data.columns import UNNAMED
from deploykit.data.datasets import Samples
from deploykit.data.label_files import read_class_names
from deploykit.data.labels import Labels, LabelsSource, StoredLabels, class_folders
from deploykit.data.spool import Spool
from deploykit.data.steps import Steps
from deploykit.data.tensors import Tensors, TensorSpec
from deploykit.data.text_tables import is_number
from deploykit.data.user_metric import UserMetric
from deploykit.errors import InputError
from deploykit.support.files import PathLike
from deploykit.workflows.evaluation.measures import MEASURES, Truth, measured
from deploykit.workflows.results.measures import BESIDE_ANOTHER, METRIC

ClassesSource = PathLike | Sequence[str]


class Scoring:
    """Labels are read as the results ask: as boxes, as masks, as classes, or as they are."""

    def __init__(
        self,
        samples: Samples,
        steps: Steps,
        labels: LabelsSource | None,
        names: Sequence[str],
        metric: UserMetric | None,
        wants_accuracy: bool,
    ) -> None:
        """Beside a `metric`, labels are only taken for classes if it `wants_accuracy`."""
        self.samples, self.metric, self.names = samples, metric, names
        self.decoded = measured(steps)
        self.measure = MEASURES[self.decoded.kind] if self.decoded else None
        self.truth: Truth | None = None
        self.classes: Labels | None = None
        self._stored: StoredLabels | None = None
        if labels is None:
            return
        if self.measure and self.decoded:
            self.truth = self.measure.read_labels(labels, samples, self.decoded.class_count, names)
            self.names = self.truth.names or names
            return
        if metric:
            self._stored = StoredLabels(labels, samples)
        if wants_accuracy or not metric:
            self.classes = Labels(labels, samples, names)

    @property
    def arrays_used(self) -> list[str]:
        parts = (self.truth, self.classes, self._stored)
        return [name for part in parts if part for name in part.arrays_used]

    @property
    def notes(self) -> Sequence[str]:
        return self.truth.notes if self.truth else ()

    @property
    def main_figure(self) -> str:
        """The one that `--min-metric` is about."""
        if self.metric:
            return METRIC
        if self.measure:
            return self.measure.with_labels if self.truth else self.measure.with_other
        return "accuracy" if self.classes else "agreement"

    @property
    def has_labels(self) -> bool:
        """Whether a scorecard has any."""
        return bool(self.truth or self._stored)

    def is_by_labels(self, key: str) -> bool:
        """Whether that figure means something without another model."""
        return self.has_labels and key not in BESIDE_ANOTHER

    def labels(self, numbers: Sequence[int]) -> Iterator[Tensors | None]:
        if self._stored:
            return ({UNNAMED: label} for label in self._stored.take(numbers))
        return self.truth.take(numbers) if self.truth else itertools.repeat(None)


class Scorecard:
    """Takes one model's results for each of those samples in turn."""

    def __init__(
        self,
        scoring: Scoring,
        numbers: Sequence[int],
        is_quick: bool = False,
        may_fail: bool = False,
    ) -> None:
        """A quick one has no use for labels, nor for the user's metric.

        That metric `may_fail` for a model beside itself, since it may divide by the error.
        """
        self._may_fail = may_fail
        self._numbers = iter(numbers)
        self._labels = itertools.repeat(None) if is_quick else scoring.labels(numbers)
        self._metric = None if is_quick else scoring.metric
        self._spools = (Spool(), Spool()) if self._metric else None
        self._figures: dict[str, float] | None = None
        self.differences: list[float] = []
        """How much each sample differs from the other model's, by the measure."""
        self.scorer = None
        if scoring.measure and scoring.decoded:
            self.scorer = scoring.measure.scorer(scoring.samples, scoring.decoded, scoring.names)

    def add(self, ours: Tensors, theirs: Tensors | None) -> None:
        number, label = next(self._numbers), next(self._labels)
        if self.scorer:
            self.differences.append(self.scorer.add(number, ours, theirs, label))
        if self._spools:
            position = len(self._spools[0])
            self._spools[0].offer(position, ours)
            self._spools[1].offer(position, label or theirs or {})

    @property
    def figures(self) -> Mapping[str, float]:
        """Once every sample is in."""
        if self._figures is None:
            self._figures = self.scorer.figures() if self.scorer else {}
            if self._metric and self._spools:
                with ExitStack() as stack:
                    if self._may_fail:
                        stack.enter_context(suppress(InputError))
                        stack.enter_context(warnings.catch_warnings(action="ignore"))
                    self._figures[METRIC] = self._metric(*self._spools)
                self._spools = None
        return self._figures


def class_names(
    given: ClassesSource | None, stored: Mapping[str, Sequence[Any]], scores: str
) -> Sequence[str]:
    """Those of `--classes`, or else those that the model has `stored`, if they are names."""
    if given is None:
        own = stored.get(scores) or next(iter(stored.values()), ())
        return own if all(isinstance(name, str) for name in own) else ()
    names = list(given) if isinstance(given, list | tuple) else read_class_names(Path(str(given)))
    if not names:
        raise InputError(f"--classes: {given} names no class")
    return names


def implied_labels(
    samples: Samples, scores: TensorSpec, steps: Steps, names: Sequence[str]
) -> Path | None:
    """The dataset's own folder, if its subfolders can be the model's classes."""
    folders = set(class_folders(samples.dataset))
    ranked, sizes = steps.of_kind("classes"), [n for n in scores.shape if isinstance(n, int)]
    class_count = ranked.class_count if ranked else max(sizes, default=0)
    if not folders or measured(steps) or (not ranked and class_count != math.prod(sizes)):
        return None
    if names:
        fits = folders <= set(names)
    elif all(map(is_number, folders)):
        fits = all(name.isdigit() and int(name) < max(class_count, 2) for name in folders)
    else:
        fits = len(folders) == max(class_count, 2)
    return samples.dataset.folder if fits else None
