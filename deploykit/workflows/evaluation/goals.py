"""What a quantized model must keep of the float model's answers."""

import math
from collections.abc import Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace

import onnx

from deploykit.data.distance import Distance, Part
from deploykit.data.scoring import Tally
from deploykit.errors import InputError
from deploykit.quantization import heads
from deploykit.workflows.evaluation.trials import Judgement

# Each product on a path adds its noise, so a deep model in good health is the noisier. The default
# goal lies well below what such a model keeps, and well above what a ruined one does.
_SNR_DB_OF_ONE_PRODUCT, _LEAST_SNR_DB = 25, 10
# A rare class has few scores, and a doubtful one among them weighs much.
_ALLOWANCE_FOR_ONE_CLASS_DB = 8
_DEEPEST_HEAD = 16
_DEFAULT_DROP = 2
# Fewer changed answers than this are chance, however few the samples.
_LEAST_LOST_ANSWERS = 2
_MOST_CHANGED_CLASSES = 0.05
# For every score to be within 0.05 on other samples too, those of the judged ones must be nearer.
_HEAD_SCORE_ERROR = 0.035
# Scores that are all near zero have no signal to speak of, so a small error passes too.
_SMALL_SCORE_ERROR = 0.1


def check_goal(has_labels: bool, max_drop: float | None, min_snr: float | None) -> None:
    if max_drop is not None and min_snr is not None:
        raise InputError("give --max-drop or --min-snr, and not both")
    if max_drop is not None and not has_labels:
        raise InputError("--max-drop needs --labels", "Without labels, set a goal with --min-snr.")
    if max_drop is not None and not 0 <= max_drop < math.inf:
        raise InputError(f"--max-drop must be 0 or more points, not {max_drop:g}")
    if min_snr is not None and not -1000 <= min_snr <= 1000:
        raise InputError(f"--min-snr must be a number of decibels, not {min_snr:g}")


@dataclass(frozen=True)
class Criterion:
    key: Hashable
    excess: float
    """What was found, as a multiple of what is allowed."""
    noise: float
    """A power that grows with the excess, and to which each layer adds its share."""
    shortfall: str
    """In words, for when it is missed."""


@dataclass(frozen=True)
class Goal:
    max_drop: float | None
    min_snr: float | None
    scores: str
    before: Tally | None
    default_snr_db: float
    detections: Collection[str]
    """The outputs that hold the scores of a detector's head."""

    @classmethod
    def of(
        cls,
        model: onnx.ModelProto,
        max_drop: float | None,
        min_snr: float | None,
        scores: str,
        before: Tally | None,
        has_state: bool,
    ) -> "Goal":
        depth = max(heads.depth(model), 1)
        snr_db = max(round(_SNR_DB_OF_ONE_PRODUCT - 10 * math.log10(depth)), _LEAST_SNR_DB)
        is_head = depth <= _DEEPEST_HEAD and not has_state
        detections = heads.detections(model) if is_head else ()
        return cls(max_drop, min_snr, scores, before, snr_db, detections)

    def criteria(self, judgement: Judgement) -> list[Criterion]:
        """`--min-snr` replaces the default goal, and `--max-drop` what that asks of the scores."""
        found = []
        if self.before and judgement.tally and self.min_snr is None:
            found.append(self._accuracy(self.before, judgement.tally, judgement))
        for name, distance in judgement.distances.items():
            if self.min_snr is not None:
                found.append(_snr((name, "parts"), distance.parts(), self.min_snr, "--min-snr"))
            elif name != self.scores or self.max_drop is None:
                found += self._by_default(name, distance, name in self.detections)
        return found

    def _accuracy(self, before: Tally, after: Tally, judgement: Judgement) -> Criterion:
        total, lost = before.confusion.total(), before.right - after.right
        if self.max_drop is None:
            allowed = max(_DEFAULT_DROP * total / 100, _LEAST_LOST_ANSWERS)
            goal = f"the default goal is {_DEFAULT_DROP}"
        else:
            allowed, goal = self.max_drop * total / 100, f"--max-drop is {self.max_drop:g}"
        distances = judgement.distances
        floats = [each for each in distances.values() if not each.is_class_numbers]
        own = [each for each in floats if each is distances.get(self.scores)]
        noise = sum(_share(each.whole) for each in own or floats or distances.values())
        words = f"the accuracy drops by {100 * lost / total:.2f} points, and {goal}"
        return Criterion("accuracy", (lost + 1) / (math.floor(allowed + 1e-9) + 1), noise, words)

    def _by_default(self, name: str, distance: Distance, is_head: bool) -> Iterator[Criterion]:
        if distance.is_class_numbers:
            changed = 1 if distance.problem else distance.changed / max(distance.count, 1)
            allowed = max(_MOST_CHANGED_CLASSES, _LEAST_LOST_ANSWERS / max(distance.count, 4))
            words = (
                f"{changed:.1%} of '{name}' changes, and the default goal is "
                f"{_MOST_CHANGED_CLASSES:.0%}"
            )
            yield Criterion((name, "classes"), changed / allowed, changed, words)
            return
        parts, goal, least_db = distance.parts(), "the default goal", self.default_snr_db
        yield _snr((name, "parts"), (part for part in parts if not part.is_scores), least_db, goal)
        error = distance.score_error or 0
        if is_head:
            words = f"a score of '{name}' is off by {error:.3g}, and {goal} is {_HEAD_SCORE_ERROR}"
            yield Criterion((name, "scores"), (error / _HEAD_SCORE_ERROR) ** 2, error**2, words)
            return
        together = [part for part in parts if part.is_scores and not part.is_channel]
        alone = [part for part in parts if part.is_scores and part.is_channel]
        for found in (
            _snr((name, "scores"), together, least_db, goal),
            _snr((name, "class"), alone, least_db - _ALLOWANCE_FOR_ONE_CLASS_DB, goal),
        ):
            yield replace(found, excess=min(found.excess, (error / _SMALL_SCORE_ERROR) ** 2))


def _snr(key: tuple[str, str], parts: Iterable[Part], least_db: float, goal: str) -> Criterion:
    worst = max(parts, key=_share, default=Part(None, 1, 0))
    place = f"{worst.name} of '{key[0]}'" if worst.name else f"'{key[0]}'"
    words = f"the signal to noise is {worst.snr_db:.1f} dB in {place}, and {goal} is {least_db:g}"
    return Criterion(key, _share(worst) * 10 ** (least_db / 10), _share(worst), words)


def _share(part: Part) -> float:
    return 10 ** (-part.snr_db / 10)
