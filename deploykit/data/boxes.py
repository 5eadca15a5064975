"""Sums up a detector's boxes over a dataset: against labels, or against another model's."""

from array import array
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from deploykit.data.steps import BOXES, CLASSES, SCORES
from deploykit.data.tensors import Array, Tensors

LEAST_IOU = 0.5
"""Two boxes of one class that overlap so much are the same detection."""

# Over so small a range of scores, boxes lie about evenly.
_NEAR = 0.15
# Any rounding may cost a box that passes by less.
_KNIFE_EDGE = 0.01
# COCO's settings.
_IOUS, _RECALLS, _MOST_OF_A_CLASS = np.linspace(0.5, 0.95, 10), np.linspace(0, 1, 101), 100
_FALSE, _TRUE, _IGNORED = 0, 1, 2


@dataclass(frozen=True)
class Boxes:
    corners: Array
    """Left, top, right and bottom."""
    classes: Array
    scores: Array
    are_crowds: Array

    @classmethod
    def of(cls, outputs: Tensors) -> "Boxes":
        """From a pipeline's outputs, or from labels, which have `crowds` and no scores."""
        classes = outputs[CLASSES].astype(np.int64)
        return cls(
            outputs[BOXES].astype(np.float64).reshape(-1, 4),
            classes,
            outputs.get(SCORES, np.ones(len(classes))).astype(np.float64),
            outputs.get("crowds", np.zeros(len(classes), bool)),
        )

    def __len__(self) -> int:
        return len(self.classes)

    def __getitem__(self, rows: Array) -> "Boxes":
        return Boxes(
            self.corners[rows], self.classes[rows], self.scores[rows], self.are_crowds[rows]
        )


def ious(ours: Boxes, theirs: Boxes) -> Array:
    """Intersection over union, with a row for each of ours. Beside a crowd, over our area."""
    one, other = ours.corners[:, np.newaxis], theirs.corners[np.newaxis]
    sides = np.minimum(one[..., 2:], other[..., 2:]) - np.maximum(one[..., :2], other[..., :2])
    shared = sides.clip(0).prod(-1)
    our_area, their_area = ((box[..., 2:] - box[..., :2]).clip(0).prod(-1) for box in (one, other))
    union = np.where(theirs.are_crowds, our_area, our_area + their_area - shared)
    # A box that was clipped at an edge may have no area, and still equals itself.
    are_equal = (one == other).all(-1).astype(np.float64)
    return np.asarray(np.divide(shared, union, out=are_equal, where=union > 0))


def pairs_of(ours: Boxes, theirs: Boxes) -> list[tuple[int, int, float]]:
    """Our row, theirs and their overlap, for each detection that both have."""
    overlaps = ious(ours, theirs) * (ours.classes[:, np.newaxis] == theirs.classes)
    found = []
    while overlaps.size and (best := float(np.nanmax(overlaps, initial=0))) >= LEAST_IOU:
        row, column = np.argwhere(overlaps == best)[0].tolist()
        found.append((row, column, best))
        overlaps[row], overlaps[:, column] = 0, 0
    return found


@dataclass
class BoxAgreement:
    """Counts the other model's boxes that ours has too."""

    min_score: float
    theirs: int = 0
    kept: int = 0
    added: int = 0
    overlap_sum: float = 0
    noise: float = 0
    """The power of the errors of scores and edges, which varies where the counts do not."""
    _near: int = 0
    _plainly_lost: int = 0
    _lost_near: int = 0
    _doubtful_errors: "array[float]" = field(default_factory=lambda: array("d"))

    def add(self, ours: Boxes, theirs: Boxes) -> float:
        """Returns how much they differ: 1 or more for each box that only one has."""
        pairs = np.array(pairs_of(ours, theirs)).reshape(-1, 3)
        (rows, columns), overlaps = pairs[:, :2].T.astype(int), pairs[:, 2]
        self.theirs += len(theirs)
        self.kept += len(pairs)
        self.added += len(ours) - len(pairs)
        self.overlap_sum += float(overlaps.sum())
        # The score of a box that is not given has fallen to the threshold at least.
        margins = theirs.scores - self.min_score
        errors = -margins
        errors[columns] = ours.scores[rows] - theirs.scores[columns]
        self._near += int((margins < _NEAR).sum())
        lost = np.delete(margins, columns)
        self._plainly_lost += int((lost >= _NEAR).sum())
        self._lost_near += int(((lost >= _KNIFE_EDGE) & (lost < _NEAR)).sum())
        self._doubtful_errors.extend(errors[margins < 2 * _NEAR])
        surplus = np.delete(ours.scores, rows) - self.min_score
        noise = float(np.square([*errors, *surplus, *(1 - overlaps) / 4]).sum())
        self.noise += noise
        return len(ours) + len(theirs) - 2 * len(pairs) + noise

    @property
    def expected_share(self) -> float:
        """Of the boxes that are kept in other samples like these.

        Whether a score crosses the threshold is chance, so a count of few says little. How many
        scores lie near it, times how far such scores fall, is steadier. That misses rare long
        falls, which the count does show.
        """
        errors = np.asarray(self._doubtful_errors or [0])
        fall = max(np.abs(errors).mean() / 2, (-errors).clip(0).mean())
        lost = self._plainly_lost + max(self._near * min(float(fall) / _NEAR, 1), self._lost_near)
        return 1 - lost / self.theirs


@dataclass
class AveragePrecision:
    """COCO's: the mean over classes, over 101 recalls and over ten overlaps from 0.5 to 0.95."""

    labelled: Counter[int] = field(default_factory=Counter)
    found: int = 0
    """Labels that a box of their class overlaps."""
    found_by_any_class: int = 0
    _scores: dict[int, "array[float]"] = field(default_factory=dict)
    _verdicts: dict[int, bytearray] = field(default_factory=dict)

    def add(self, ours: Boxes, labels: Boxes) -> float:
        """Returns how many boxes are false or missed."""
        single = labels[~labels.are_crowds]
        self.labelled.update(single.classes.tolist())
        self.found += (found := len(pairs_of(ours, single)))
        self.found_by_any_class += int((ious(ours, single) >= LEAST_IOU).any(0).sum())
        for number in np.unique(ours.classes).tolist():
            own = ours[ours.classes == number]
            own = own[np.argsort(-own.scores, kind="stable")[:_MOST_OF_A_CLASS]]
            verdicts = _verdicts(own, labels[labels.classes == number])
            self._scores.setdefault(number, array("d")).extend(own.scores)
            self._verdicts.setdefault(number, bytearray()).extend(verdicts.tobytes())
        return len(ours) + len(single) - 2 * found

    def by_overlap(self) -> Array:
        """From 0.5 upwards. Only classes that have labels count."""
        return np.asarray(np.mean([self._of_class(number) for number in self.labelled], axis=0))

    def _of_class(self, number: int) -> list[float]:
        if number not in self._scores:
            return [0] * len(_IOUS)
        order = np.argsort(-np.asarray(self._scores[number]), kind="stable")
        verdicts = np.frombuffer(bytes(self._verdicts[number]), np.uint8).reshape(-1, len(_IOUS))
        found = []
        for column in verdicts[order].T:
            right = np.cumsum(column[column != _IGNORED] == _TRUE)
            precisions = right / np.arange(1, len(right) + 1)
            best_from_here = np.append(np.maximum.accumulate(precisions[::-1])[::-1], 0)
            reached = np.searchsorted(right / self.labelled[number], _RECALLS)
            found.append(float(best_from_here[reached].mean()))
        return found


def _verdicts(ours: Boxes, labels: Boxes) -> Array:
    """For each box, best first, and each overlap. A crowd excuses any number of boxes."""
    verdicts = np.full((len(ours), len(_IOUS)), _FALSE, np.uint8)
    if not len(labels):
        return verdicts
    are_free = np.tile(~labels.are_crowds, (len(_IOUS), 1))
    for row, overlaps in enumerate(ious(ours, labels)):
        are_near = overlaps >= _IOUS[:, np.newaxis]
        verdicts[row, (are_near & labels.are_crowds).any(1)] = _IGNORED
        candidates = np.where(are_near & are_free, overlaps, -1)
        # Of two that are as near, COCO takes the later.
        nearest = len(labels) - 1 - candidates[:, ::-1].argmax(1)
        are_found = candidates.max(1) >= 0
        verdicts[row, are_found] = _TRUE
        are_free[are_found, nearest[are_found]] = False
    return verdicts
