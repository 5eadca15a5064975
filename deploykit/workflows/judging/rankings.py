"""Whether a list of detections, or of best classes, is one that the candidates could give.

Near a tie, the last bit of a score decides which box passes a threshold, comes first or suppresses
another, and the lists of two right sides then differ in length and order. So suppression is
replayed along the given list, with each candidate known only to within its slack.
"""

from dataclasses import dataclass

import numpy as np

from deploykit.data.noise import Exact
from deploykit.data.steps import BOXES, CLASSES, SCORES, Decoded, Frame
from deploykit.data.tensors import Array, Tensors

_TINY = 1e-30

Answer = dict[str, Exact]
"""By output: the candidates' own values in a side's order, and how far each may be from them."""


class Impossible(Exception):
    """Says why no rounding gives that list."""


@dataclass(frozen=True)
class Anchors:
    boxes: Array
    scores: Array
    """Of each class."""
    box_slack: Array
    score_slack: Array
    """Both have a number for each anchor."""


def explain_classes(classes: Array, ranked: Array, slack: float, decoded: Decoded) -> Answer:
    """`ranked` has the number by which each class is put in order."""
    is_in_range = ((classes >= 0) & (classes < len(ranked))).all()
    if classes.shape != (decoded.max_count,) or not is_in_range or len({*classes}) < len(classes):
        raise Impossible(f"it is no list of {decoded.max_count} different classes")
    best = -np.sort(-ranked.astype(np.float64))[: len(classes)]
    if (wrong := np.flatnonzero(~(np.abs(ranked[classes] - best) <= 2 * slack))).size:
        raise Impossible(f"class {classes[wrong[0]]} does not belong in place {wrong[0]}")
    return {CLASSES: Exact(classes, np.zeros(classes.shape))}


def explain_detections(given: Tensors, anchors: Anchors, decoded: Decoded, frame: Frame) -> Answer:
    boxes, scores, classes = (given[name] for name in (BOXES, SCORES, CLASSES))
    count = len(scores)
    if (boxes.shape, classes.shape) != ((count, 4), (count,)) or count > decoded.max_count:
        raise Impossible("its boxes, scores and classes are no list of detections")
    if (np.diff(scores) > 0).any() or not (scores > np.float32(decoded.min_score)).all():
        raise Impossible("its scores are out of order, or below min_score")
    replay = _Suppression(anchors, decoded, frame)
    rows = [replay.take(n, *row) for n, row in enumerate(zip(boxes, scores, classes, strict=True))]
    if count < decoded.max_count and (missed := replay.best_certain()) is not None:
        raise Impossible(f"it lacks a box whose score is {missed:.4g}")
    table = np.reshape(rows, (count, 10))
    return {
        BOXES: Exact(table[:, :4].astype(boxes.dtype), table[:, 4:8]),
        SCORES: Exact(table[:, 8].astype(scores.dtype), table[:, 9]),
        CLASSES: Exact(classes, np.zeros(count)),
    }


class _Suppression:
    def __init__(self, anchors: Anchors, decoded: Decoded, frame: Frame) -> None:
        self._decoded, self._limits = decoded, np.array([frame.width, frame.height] * 2)
        least = decoded.min_score or 0
        rows = anchors.scores.max(1) + anchors.score_slack > least
        self._boxes, self._scores = (a[rows].astype(float) for a in (anchors.boxes, anchors.scores))
        self._box_slack, self._slack = anchors.box_slack[rows], anchors.score_slack[rows]
        self._best = self._scores.max(1)
        self._may_have = self._scores >= (self._best - 2 * self._slack)[:, None]
        """The classes that each may have."""
        self._is_possible = np.ones(len(self._best), bool)
        self._is_certain = self._best - self._slack > least
        """Of each: that it passed the threshold, and that nothing has suppressed it."""

    def best_certain(self) -> float | None:
        """The least that the next score can be."""
        lowest = (self._best - self._slack)[self._is_certain]
        return float(lowest.max()) if lowest.size else None

    def take(self, number: int, box: Array, score: float, label: int) -> Array:
        """Finds the next detection's anchor. Gives its box and its score, each with its slack."""
        if not 0 <= label < self._scores.shape[1]:
            raise Impossible(f"detection {number} has the class {label}")
        if (floor := self.best_certain()) is not None and score < floor:
            raise Impossible(f"it lacks a box whose score is {floor:.4g}")
        fits = self._is_possible & self._may_have[:, label]
        fits &= np.abs(self._best - score) <= self._slack
        found = []
        for anchor in np.flatnonzero(fits).tolist():
            expected, slack = self._box_of(anchor, label)
            errors = np.abs(expected.clip(0, self._limits) - box)
            if (errors <= slack).all():
                unlike = abs(self._best[anchor] - score) / (self._slack[anchor] + _TINY)
                found.append((unlike + (errors / (slack + _TINY)).max(), anchor, expected, slack))
        if not found:
            raise Impossible(f"no anchor that is left gives detection {number}")
        _, anchor, expected, slack = min(found, key=lambda each: each[:2])
        # Under noise, the anchor may be only a neighbour of the true one.
        is_seen = (box > 0) & (box < self._limits) & (not self._decoded.blends)
        surely, perhaps = self._suppressed(
            np.where(is_seen, box, self._boxes[anchor]), anchor, label
        )
        self._is_possible &= ~surely
        self._is_certain &= ~perhaps
        scores = self._best[anchor], self._slack[anchor]
        return np.concatenate([expected.clip(0, self._limits), slack, scores])

    def _box_of(self, anchor: int, label: int) -> tuple[Array, Array]:
        if not self._decoded.blends:
            return self._boxes[anchor], np.full(4, self._box_slack[anchor])
        surely, perhaps = self._suppressed(self._boxes[anchor], anchor, label)
        members = surely & self._is_certain
        members[anchor] = True
        others = perhaps & self._is_possible & ~members
        mean = np.average(self._boxes[members], 0, self._best[members])
        doubts = np.where(members, self._slack, np.where(others, self._best + self._slack, 0))
        pull = doubts @ np.abs(self._boxes - mean) / self._best[members].sum()
        return mean, pull + self._box_slack[members | others].max()

    def _suppressed(self, box: Array, anchor: int, label: int) -> tuple[Array, Array]:
        """The anchors that this one suppresses for certain, and those that it may."""
        least, most = (self._overlaps(box, self._box_slack[anchor], sign) for sign in (-1, 1))
        surely, perhaps = least > self._decoded.max_iou, most > self._decoded.max_iou
        if self._decoded.per_class:
            surely &= self._may_have[:, label] & (self._may_have.sum(1) == 1)
            perhaps &= self._may_have[:, label]
        surely[anchor] = perhaps[anchor] = True
        return surely, perhaps

    def _overlaps(self, box: Array, slack: float, sign: int) -> Array:
        """With every box: the least that the slack allows for a `sign` of -1, the most for 1."""
        grown = 2 * sign * np.maximum(self._box_slack, slack)[:, None]

        def area(starts: Array, ends: Array, growth: Array) -> Array:
            return np.asarray((ends - starts + growth).clip(0).prod(-1))

        starts, ends = self._boxes[:, :2], self._boxes[:, 2:]
        common = area(np.maximum(starts, box[:2]), np.minimum(ends, box[2:]), grown)
        union = area(starts, ends, -grown) + area(box[:2], box[2:], -grown) - common
        return np.asarray(common / np.maximum(union, _TINY))
