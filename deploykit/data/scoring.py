"""Sums up a model's answers over a dataset: against labels, or against another model's."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from deploykit.data.state import State
from deploykit.data.tensors import Array, format_shape, is_float
from deploykit.errors import InputError, suggest

NO_ANSWER = -1
"""The class of a row with a NaN in it."""
CLASS_NUMBER_TYPES = ("bool", "int32", "int64", "uint32", "uint64")


def scores_name(outputs: Sequence[str], states: Sequence[State], chosen: str | None) -> str:
    """The output that says which class a sample is in: by default the first that is no state."""
    if chosen is None:
        carried = {state.output for state in states}
        return next((name for name in outputs if name not in carried), outputs[0])
    if chosen not in outputs:
        raise InputError(f"--scores: the model has no output '{chosen}'", suggest(chosen, outputs))
    return chosen


def best_classes(name: str, scores: Array, rows: int) -> tuple[Array, int | None]:
    """For each of so many rows, up to five classes, best first. And how many classes there are.

    An output may hold a score for each class, a class number, or the probability of class 1.
    """
    if scores.size == rows and scores.dtype.name in CLASS_NUMBER_TYPES:
        return scores.astype(np.int64).reshape(rows, 1), None
    wide = scores.astype(np.float64)
    if scores.size == rows > 1 and scores.shape[-1] == rows:
        raise InputError(
            f"a sample has {rows:,} labels, as many as output '{name}' has scores",
            "A label is one class number, or a one-hot row. For other labels, give --metric.",
        )
    if scores.size == rows:
        positive = _as_probability(name, wide, scores.dtype.name).reshape(rows, 1)
        wide = np.hstack([1 - positive, positive])
    elif rows == 1 and scores.size and max(scores.shape) == scores.size:
        wide = wide.reshape(1, -1)
    elif scores.ndim > 1 and scores.size and scores.size == rows * scores.shape[-1]:
        wide = wide.reshape(rows, -1)
    else:
        raise InputError(
            f"output '{name}' has shape {format_shape(scores.shape)}, which is not a score for "
            f"each class of {rows:,} label{'s' if rows > 1 else ''}",
            "Classes must be on its last axis. --scores names another output.",
        )
    best = np.argsort(-wide, axis=1, kind="stable")[:, :5]
    best[np.isnan(wide).any(axis=1)] = NO_ANSWER
    return best, wide.shape[1]


def _as_probability(name: str, wide: Array, dtype: str) -> Array:
    if not is_float(dtype):
        limits = np.iinfo(dtype)
        return np.asarray((wide - limits.min) / (limits.max - limits.min))
    if (wide < 0).any() or (wide > 1).any():
        raise InputError(
            f"output '{name}' has one value for each label, which is not a probability",
            "End the model with a Sigmoid. --scores names another output.",
        )
    return wide


@dataclass
class Tally:
    """Counts one output's answers against labels."""

    output: str
    largest_label: int
    columns: Sequence[int | str] = ()
    """The class of each column of scores, where the model says. Names count by position."""
    smallest_label: int = 0
    answers: list[int] = field(default_factory=list)
    """To each sample that has one label."""
    confusion: Counter[tuple[int, int]] = field(default_factory=Counter)
    """By label and answer."""
    in_top5: int = 0
    classes: int | None = None
    """None if the output is a class number."""
    is_ranking: bool = False
    """Whether the output is a pipeline's best classes, out of `classes`."""
    _ranks: int = 5

    def add(self, scores: Array, labels: Array) -> None:
        if self.is_ranking and labels.size == 1:
            best, self._ranks = scores.reshape(1, -1)[:, :5], scores.size
        else:
            best, self.classes = best_classes(self.output, scores, labels.size)
        is_numbered = all(isinstance(column, int) for column in self.columns)
        if is_numbered and len(self.columns) == self.classes:
            best = np.where(best == NO_ANSWER, NO_ANSWER, np.array(self.columns)[best])
        elif self.classes is not None and self.largest_label >= self.classes:
            is_from_one = self.smallest_label > 0 and self.largest_label == self.classes
            cause = "the labels seem to start from 1: " if is_from_one else ""
            raise InputError(
                f"{cause}a label is {self.largest_label}, but output '{self.output}' has "
                f"{self.classes} classes",
                "Class numbers start at 0. --scores names another output.",
            )
        self.confusion.update(zip(labels.tolist(), best[:, 0].tolist(), strict=True))
        if labels.size == 1:
            self.answers.append(int(best[0, 0]))
        self.in_top5 += int((best == labels[:, np.newaxis]).sum())

    @property
    def right(self) -> int:
        return sum(count for (label, answer), count in self.confusion.items() if label == answer)

    @property
    def unanswered(self) -> int:
        if self.classes is None:
            return 0
        return sum(count for (_, answer), count in self.confusion.items() if answer == NO_ANSWER)

    @property
    def accuracy(self) -> float:
        return self.right / self.confusion.total()

    @property
    def top5_accuracy(self) -> float | None:
        is_known = self.classes is not None and self._ranks >= min(5, self.classes)
        return self.in_top5 / self.confusion.total() if is_known else None

    def classes_seen(self) -> list[int]:
        """The columns of the scores if they are the classes, and any label or answer besides."""
        seen = {number for pair in self.confusion for number in pair if number != NO_ANSWER}
        return sorted(seen.union(() if self.columns else range(self.classes or 0)))

    def matrix(self, classes: Sequence[int]) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(self.confusion[row, column] for column in classes) for row in classes)

    def mistakes(self) -> list[tuple[int, int, int]]:
        """Label, answer and count, the commonest first."""
        return [
            (label, answer, count)
            for (label, answer), count in self.confusion.most_common()
            if answer not in (label, NO_ANSWER)
        ]


@dataclass
class Agreement:
    """Counts how often two models give the same class."""

    output: str
    same: int = 0
    total: int = 0
    is_classifier: bool = True

    def add(self, ours: Array, theirs: Array, rows: int | None) -> None:
        """Without labels to count the `rows`, only a vector or a matrix is taken for scores."""
        if rows is None and ours.dtype.name in CLASS_NUMBER_TYPES:
            rows = ours.size
        elif rows is None and ours.ndim == 2:
            rows = len(ours)
        elif rows is None and ours.size == max(ours.shape, default=1):
            rows = 1
        try:
            answers = [best_classes(self.output, x, rows or 0)[0][:, 0] for x in (ours, theirs)]
        except InputError:
            self.is_classifier = False
            return
        self.same += int(((answers[0] == answers[1]) & (answers[0] != NO_ANSWER)).sum())
        self.total += answers[0].size

    @property
    def share(self) -> float | None:
        return self.same / self.total if self.is_classifier and self.total else None
