"""The table of measures: how a pipeline's results are held to labels, and to another model's."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from deploykit.data.box_labels import BoxLabels
from deploykit.data.boxes import AveragePrecision, BoxAgreement, Boxes, pairs_of
from deploykit.data.datasets import Samples
from deploykit.data.labels import CLASSES_HINT, LabelsSource, is_far_better
from deploykit.data.masks import UNLABELLED, MaskLabels, MaskOverlap
from deploykit.data.steps import MASK, Decoded, Steps
from deploykit.data.tensors import Tensors
from deploykit.errors import InputError
from deploykit.workflows.evaluation.limits import Limit
from deploykit.workflows.results.measures import Box, Difference

_MOST_DRAWN = 6
_KEPT, _MOST_DOUBT = 0.97, 0.02
# So few boxes cross the threshold by chance, however few there are.
_LOST_BY_CHANCE = 2


class Truth(Protocol):
    """Labels, in the form of the results that they judge."""

    @property
    def arrays_used(self) -> Sequence[str]: ...

    @property
    def names(self) -> Sequence[str]: ...

    @property
    def notes(self) -> Sequence[str]: ...

    def take(self, numbers: Sequence[int]) -> Iterator[Tensors]: ...


class Scorer(ABC):
    """Sums up one model's results."""

    def __init__(self, samples: Samples, decoded: Decoded, names: Sequence[str]) -> None:
        self._samples, self._decoded, self._names = samples, decoded, names

    @abstractmethod
    def add(
        self, number: int, ours: Tensors, theirs: Tensors | None, label: Tensors | None
    ) -> float:
        """Returns how much that sample differs from the other model's."""

    @abstractmethod
    def figures(self) -> dict[str, float]:
        """By their keys in `FIGURES`. One that the samples cannot tell is left out."""

    @abstractmethod
    def default_goal(self) -> list[Limit]:
        """Asked of the float model's scorer, for `quantize`."""

    def check_fit(self) -> None:  # noqa: B027
        """Refuses labels that the results fit far better when they are read otherwise."""

    def notes(self) -> list[str]:
        return []

    @property
    def noise(self) -> float | None:
        """A power to which each layer adds its share, if it has a better one than the outputs'."""
        return None

    @property
    def differences(self) -> tuple[Difference, ...]:
        return ()


class _BoxScorer(Scorer):
    def __init__(self, samples: Samples, decoded: Decoded, names: Sequence[str]) -> None:
        super().__init__(samples, decoded, names)
        self._agreement = BoxAgreement(decoded.min_score or 0)
        self._precision = AveragePrecision()
        self._is_compared = False
        self._worst: list[tuple[float, int, Boxes, Boxes]] = []

    def add(
        self, number: int, ours: Tensors, theirs: Tensors | None, label: Tensors | None
    ) -> float:
        boxes, other, difference = Boxes.of(ours), None, 0.0
        if label is not None:
            other = Boxes.of(label)
            difference = self._precision.add(self._in_picture(boxes, number), other)
        if theirs is not None:
            self._is_compared, other = True, Boxes.of(theirs)
            difference = self._agreement.add(boxes, other)
        if other is not None and difference > 0:
            self._worst.append((difference, number, boxes, other))
            self._worst.sort(key=lambda entry: -entry[0])
            del self._worst[_MOST_DRAWN:]
        return difference

    def figures(self) -> dict[str, float]:
        found, counts = dict[str, float](), self._agreement
        if self._precision.labelled:
            by_overlap = self._precision.by_overlap()
            found |= {"map": float(by_overlap.mean()), "map50": float(by_overlap[0])}
        if counts.theirs:
            found["boxes_kept"] = counts.kept / counts.theirs
            found["boxes_expected"] = counts.expected_share
            found["boxes_added"] = counts.added / counts.theirs
        if counts.kept:
            found["box_overlap"] = counts.overlap_sum / counts.kept
        return found

    def default_goal(self) -> list[Limit]:
        count = max(self._agreement.theirs, 1)
        # The forecast must pass the goal by about its own standard error.
        doubt = min(math.sqrt(_KEPT * (1 - _KEPT) / count), _MOST_DOUBT)
        chance = _LOST_BY_CHANCE / count
        return [
            Limit("boxes_expected", _KEPT + doubt),
            Limit("boxes_kept", min(_KEPT, 1 - chance)),
            Limit("boxes_added", max(0.05, chance), is_most=True),
            Limit("box_overlap", 0.85),
        ]

    def check_fit(self) -> None:
        found, by_any = self._precision.found, self._precision.found_by_any_class
        if 2 * found < by_any and is_far_better(by_any, found, by_any - found, by_any):
            raise InputError(
                f"--labels: the model finds {by_any:,} of the boxes, but only {found:,} under "
                "their class, so the classes seem to be numbered otherwise, and no mAP is given",
                CLASSES_HINT,
            )

    def notes(self) -> list[str]:
        notes, counts = [], self._agreement
        if self._is_compared:
            notes.append(
                f"Boxes of the other model: {counts.theirs:,}. "
                f"Lost: {counts.theirs - counts.kept:,}. Added: {counts.added:,}."
            )
        if self._precision.labelled and self._decoded.min_score:
            notes.append(
                f"mAP counts the boxes from a score of {self._decoded.min_score:g}. Published "
                "figures count far lower ones."
            )
        return notes

    @property
    def noise(self) -> float:
        return self._agreement.noise

    @property
    def differences(self) -> tuple[Difference, ...]:
        return tuple(self._drawn(*entry[1:]) for entry in self._worst)

    def _drawn(self, number: int, ours: Boxes, theirs: Boxes) -> Difference:
        ours = self._in_picture(ours, number)
        theirs = self._in_picture(theirs, number) if self._is_compared else theirs
        pairs, names = pairs_of(ours, theirs), dict(enumerate(self._names))

        def listed(boxes: Boxes, paired: set[int], has_scores: bool) -> tuple[Box, ...]:
            return tuple(
                Box(
                    tuple(boxes.corners[row].tolist()),
                    names.get(label, str(label) if self._decoded.class_count > 1 else ""),
                    float(boxes.scores[row]) if has_scores else None,
                    row in paired,
                )
                for row, label in enumerate(boxes.classes.tolist())
            )

        return Difference(
            self._samples.name_of(number),
            self._samples.picture(number),
            self._samples.placement(number).size,
            listed(ours, {pair[0] for pair in pairs}, has_scores=True),
            listed(theirs, {pair[1] for pair in pairs}, has_scores=self._is_compared),
        )

    def _in_picture(self, boxes: Boxes, number: int) -> Boxes:
        return replace(boxes, corners=self._samples.placement(number).in_picture(boxes.corners))


class _MaskScorer(Scorer):
    def __init__(self, samples: Samples, decoded: Decoded, names: Sequence[str]) -> None:
        super().__init__(samples, decoded, names)
        self._with_labels, self._with_other = MaskOverlap(), MaskOverlap()

    def add(
        self, number: int, ours: Tensors, theirs: Tensors | None, label: Tensors | None
    ) -> float:
        if label is not None:
            mask = self._samples.placement(number).mask_in_picture(ours[MASK], UNLABELLED)
            if mask.shape != label[MASK].shape:
                sizes = ["x".join(map(str, each.shape[::-1])) for each in (label[MASK], mask)]
                raise InputError(
                    f"--labels: the mask of {self._samples.name_of(number)} is {sizes[0]}, and its "
                    f"picture {sizes[1]}"
                )
            self._with_labels.add(mask, label[MASK])
        return 0 if theirs is None else self._with_other.add(ours[MASK], theirs[MASK])

    def figures(self) -> dict[str, float]:
        means = {"mean_iou": self._with_labels.mean, "mask_overlap": self._with_other.mean}
        return {key: mean for key, mean in means.items() if mean is not None}

    def default_goal(self) -> list[Limit]:
        return [Limit("mask_overlap", 0.9)]


@dataclass(frozen=True)
class Measure:
    read_labels: Callable[[LabelsSource, Samples, int, Sequence[str]], Truth]
    """Takes the count of the model's classes, and their names if it has any."""
    scorer: Callable[[Samples, Decoded, Sequence[str]], Scorer]
    with_labels: str
    """The figure that sums it up, against labels."""
    with_other: str
    """And against another model."""
    nothing_to_compare: str
    """Why samples may give no figure."""


MEASURES: Mapping[str, Measure] = {
    "boxes": Measure(
        BoxLabels,
        _BoxScorer,
        with_labels="map",
        with_other="boxes_kept",
        nothing_to_compare="the float model finds no box in them, or they have no labels",
    ),
    "mask": Measure(
        lambda source, samples, count, _: MaskLabels(source, samples, count),
        _MaskScorer,
        with_labels="mean_iou",
        with_other="mask_overlap",
        nothing_to_compare="no pixel of them has a label",
    ),
}
"""By the kind of a pipeline's results. Classes need no pipeline, and have their own `Tally`."""


def measured(steps: Steps) -> Decoded | None:
    """The first of a pipeline's results that the table has a row for."""
    return next((each for each in steps.decoded if each.kind in MEASURES), None)
