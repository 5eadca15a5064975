"""What a quantized model must keep of the float model's answers."""

import math
from collections.abc import Collection, Hashable, Iterable, Iterator
from dataclasses import astuple, dataclass, replace

import onnx

from deploykit.data.distance import Distance, Part
from deploykit.data.scoring import Tally
from deploykit.errors import InputError
from deploykit.quantization import heads
from deploykit.quantization.operators import SQUASHES
from deploykit.workflows.evaluation.limits import Limit, limits_for
from deploykit.workflows.evaluation.scorecard import Scorecard, Scoring
from deploykit.workflows.evaluation.trials import Judgement
from deploykit.workflows.results.measures import METRIC, figure_text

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
# A whole detector's doubtful scores move further. Only a pipeline tells what that does to boxes.
_DEEP_SCORE_ERROR = 0.2
# Scores that are all near zero have no signal to speak of, so a small error passes too.
_SMALL_SCORE_ERROR = 0.1


@dataclass(frozen=True)
class Wishes:
    """The options that set a goal."""

    max_drop: float | None
    min_snr: float | None
    min_metric: float | None


def check_goal(wishes: Wishes, has_labels: bool) -> None:
    max_drop, min_snr = wishes.max_drop, wishes.min_snr
    if max_drop is not None and min_snr is not None:
        raise InputError("give --max-drop or --min-snr, and not both")
    if wishes.min_metric is not None and (max_drop is not None or min_snr is not None):
        raise InputError("give --min-metric in place of --max-drop or --min-snr, and not beside it")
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


class Goal:
    """`--min-snr` and `--min-metric` replace the default, and `--max-drop` what labels judge."""

    def __init__(
        self,
        model: onnx.ModelProto,
        wishes: Wishes,
        scoring: Scoring,
        scores: str,
        before: Tally | None,
        card: Scorecard,
        undecoded: Collection[str],
    ) -> None:
        """`before` and `card` are the float model's. Signal to noise judges the `undecoded`."""
        self.max_drop, self.min_snr, self.min_metric = astuple(wishes)
        self.scores, self.before, self._undecoded = scores, before, undecoded
        self._figures = {"agreement": 1, **card.figures}
        if before:
            self._figures["accuracy"] = before.accuracy
        self._function = scoring.metric.name if scoring.metric else None
        depth = max(heads.depth(model), 1)
        snr_db = round(_SNR_DB_OF_ONE_PRODUCT - 10 * math.log10(depth))
        self.default_snr_db = max(snr_db, _LEAST_SNR_DB)
        self._is_head = depth <= _DEEPEST_HEAD
        squashes = ("Sigmoid",) if self._is_head else SQUASHES
        self._detections = () if scoring.samples.rules.states else heads.detections(model, squashes)
        self._limits = self._limits_of(scoring, card)

    @property
    def is_beyond_float(self) -> bool:
        known = [limit for limit in self._limits if limit.key in self._figures]
        return not all(limit.is_kept(self._figures[limit.key]) for limit in known)

    def criteria(self, judgement: Judgement) -> list[Criterion]:
        found = [self._within(limit, judgement) for limit in self._limits]
        if self.min_metric is not None:
            return found
        if self.before and judgement.tally and self.min_snr is None:
            found.append(self._accuracy(self.before, judgement.tally, judgement))
        for name, distance in judgement.distances.items():
            if self.min_snr is not None:
                found.append(_snr((name, "parts"), distance.parts(), self.min_snr, "--min-snr"))
            elif name in self._undecoded and (name != self.scores or self.max_drop is None):
                found += self._by_default(name, distance)
        return found

    def _limits_of(self, scoring: Scoring, card: Scorecard) -> list[Limit]:
        measure = scoring.measure
        if self.min_metric is not None:
            limits = limits_for(scoring.main_figure, self.min_metric)
        elif not measure or not card.scorer or self.min_snr is not None:
            return []
        elif self.max_drop is not None:
            least = self._figures.get(measure.with_labels, 0) - self.max_drop / 100
            limits = [Limit(measure.with_labels, least, "the least that --max-drop allows")]
        else:
            limits = card.scorer.default_goal()
        if measure and any(limit.key not in (METRIC, *self._figures) for limit in limits):
            raise InputError(
                f"{scoring.samples.dataset.origin}: the judged samples hold nothing to keep, "
                f"since {measure.nothing_to_compare}",
                "Give samples that show what the model is to find, and check the pipeline's "
                "settings with 'run'.",
            )
        return limits

    def _within(self, limit: Limit, judgement: Judgement) -> Criterion:
        figures = {
            "accuracy": judgement.tally.accuracy if judgement.tally else None,
            "agreement": judgement.agreement.share,
            **judgement.card.figures,
        }
        value, before = figures.get(limit.key), self._figures.get(limit.key)
        scorer = judgement.card.scorer
        noise = scorer.noise if scorer else None
        words = f"it has {limit.shortfall(value, self._function)}"
        if before is not None and not limit.is_kept(before):
            words += f". The float model itself has {figure_text(limit.key, before)}"
        if noise is None:
            noise = sum(_share(each.whole) for each in judgement.distances.values())
        return Criterion(limit.key, limit.excess(value, before), noise, words)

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

    def _by_default(self, name: str, distance: Distance) -> Iterator[Criterion]:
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
        if name in self._detections:
            most = _HEAD_SCORE_ERROR if self._is_head else _DEEP_SCORE_ERROR
            words = f"a score of '{name}' is off by {error:.3g}, and {goal} is {most}"
            yield Criterion((name, "score error"), (error / most) ** 2, error**2, words)
            if self._is_head:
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
