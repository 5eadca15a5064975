"""The evaluate verb."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

from deploykit.data.datasets import Clips, DatasetSource, Samples, open_dataset
from deploykit.data.distance import Distance
from deploykit.data.labels import Labels, LabelsSource, class_folders
from deploykit.data.scoring import Agreement, Tally, scores_name
from deploykit.data.steps import CLASSES
from deploykit.data.tensors import Array, Tensors
from deploykit.data.user_metric import MetricSource, UserMetric
from deploykit.device.selection import reached
from deploykit.errors import InputError
from deploykit.frontend.quantized_ends import scales_of
from deploykit.package.bundle import folder
from deploykit.package.bundle.folder import Bundle
from deploykit.package.bundle.manifest import Manifest
from deploykit.support import progress
from deploykit.support.files import PathLike, check_readable
from deploykit.workflows.bundles.subjects import Subject, check_threads, resolve_subject
from deploykit.workflows.evaluation.limits import check_min_metric, limits_for
from deploykit.workflows.evaluation.listening import Alarm, Listener, by_clips, has_one_score
from deploykit.workflows.evaluation.other_model import OtherModel
from deploykit.workflows.evaluation.scorecard import (
    ClassesSource,
    Scorecard,
    Scoring,
    class_names,
    implied_labels,
)
from deploykit.workflows.options import Options
from deploykit.workflows.results.measures import Alarms, Difference
from deploykit.workflows.shared.cases import samples_for
from deploykit.workflows.shared.programs import program_of
from deploykit.workflows.shared.streaming import take_step
from deploykit.workflows.verification.streams import stream_notes

MOST_CLASSES_IN_MATRIX = 256
_MOST_MISTAKES = 20


@dataclass(frozen=True)
class Mistake:
    label: int
    answer: int
    count: int


@dataclass(frozen=True)
class OutputError:
    """How far the device's values of an output are from the other model's."""

    name: str
    max_abs_error: float
    """Infinite if either had a NaN, or if their shapes differed."""
    rms_error: float
    snr_db: float
    """Of its worst part, against that part's own size. Infinite if the two are equal."""
    worst: str
    """The sample with the largest error."""
    worst_part: str | None
    """None if no part is worse than the whole."""
    score_error: float | None
    """The largest error of any probability in it. None if it holds none."""


@dataclass(frozen=True)
class EvaluateResult:
    passed: bool
    profile: str
    device: str
    emulated: bool
    samples: int
    scores: str
    """The output that gives the class."""
    accuracy: float | None
    """Top-1, from 0 to 1. None without labels."""
    top5_accuracy: float | None
    min_accuracy: float | None
    classes: tuple[int, ...]
    confusion: tuple[tuple[int, ...], ...]
    """A row for each of `classes` as the label, and a column for each as the answer."""
    mistakes: tuple[Mistake, ...]
    """The commonest first."""
    against: str | None
    against_accuracy: float | None
    agreement: float | None
    """How often both models give the same class. None if the output is no classifier's."""
    errors: tuple[OutputError, ...]
    """Of each output but those that a pipeline decodes."""
    measures: dict[str, float]
    """Of boxes, masks and `--metric`, by their keys."""
    against_measures: dict[str, float]
    """The other model's, against the labels."""
    metric_key: str
    """That of the figure which sums up the run."""
    metric: float | None
    metric_function: str | None
    min_metric: float | None
    shortfall: str | None
    """How it missed `min_metric`."""
    differences: tuple[Difference, ...]
    alarms: Alarms | None
    notes: tuple[str, ...]


def evaluate(
    source: PathLike,
    *,
    dataset: DatasetSource,
    profile: PathLike | None = None,
    labels: LabelsSource | None = None,
    against: PathLike | None = None,
    scores: str | None = None,
    classes: ClassesSource | None = None,
    min_accuracy: float | None = None,
    metric: MetricSource | None = None,
    min_metric: float | None = None,
    threshold: float | None = None,
    positive: str | None = None,
    threads: int | None = None,
    **options: Unpack[Options],
) -> EvaluateResult:
    """Runs a dataset on a device, and scores the answers against labels or another model.

    `against` runs in this machine's reference. `scores` names the output that gives the class. The
    result has not `passed` if the top-1 accuracy is below `min_accuracy`, which is from 0 to 1,
    or if `metric`, or else the measure that suits the model, is below `min_metric`.

    For recordings, an alarm is a score that reaches `threshold`. Those with the label `positive`
    should raise one, and the others none.
    """
    check_threads(threads)
    check_min_metric(min_metric, metric is not None)
    is_alone = against is None and metric is None
    wants_alarms = threshold is not None or positive is not None
    has_labels = labels is not None or min_accuracy is not None
    stored = by_clips(open_dataset(dataset, labels), wants_alarms, has_labels, against is not None)
    if labels is None and class_folders(stored) and (is_alone or min_accuracy is not None):
        labels = stored.folder
    _check_goal(labels is not None, wants_alarms or not is_alone, min_accuracy)
    function = None if metric is None else UserMetric(metric)
    if against is not None:
        check_readable(Path(against), "model of --against")
    subject = resolve_subject(source, profile, options)
    with subject.as_bundle(stored) as bundle:
        manifest = bundle.manifest
        samples = samples_for(stored, manifest)
        scored = scores_name(program_of(bundle).step_outputs, manifest.state, scores)
        names = class_names(classes, manifest.classes, scored)
        if labels is None and function is None:
            spec = next(each for each in manifest.outputs if each.name == scored)
            labels = implied_labels(samples, spec, manifest.steps, names)
        listener = Listener(samples, stored) if isinstance(stored, Clips) else None
        if listener and (wants_alarms or (function is None and has_one_score(bundle, scored))):
            if (min_accuracy, metric, min_metric) != (None, None, None):
                raise InputError("misses and false alarms take no --metric, and no limit")
            listener.alarm = Alarm(bundle, scored, samples, labels, names, threshold, positive)
            labels = None
        scoring = Scoring(
            samples, manifest.steps, labels, names, function, min_accuracy is not None
        )
        if min_accuracy is not None and not scoring.classes:
            raise InputError(
                "--min-accuracy is for classes", "For boxes or masks, give --min-metric."
            )
        other = None if against is None else _other_model(Path(against), subject, bundle, samples)
        board = _Scoreboard(manifest, scored, scoring, other)
        with reached(subject.profile, subject.request) as device, device.open() as session:
            session.use_threads(threads)
            model = session.load(program_of(bundle))
            with progress.step(f"Running on {session.device}", len(samples)) as advance:
                for number, sample in enumerate(samples):
                    if listener:
                        outputs = listener.hear(model, number)
                    else:
                        outputs = take_step(model, samples, number, sample)
                    board.add(outputs, samples.name_of(number))
                    advance(1)
    tally, card = board.ours, board.card
    if scoring.classes and tally:
        scoring.classes.check_fit(tally, range(len(samples)))
    if card.scorer:
        card.scorer.check_fit()
    seen = tally.classes_seen() if tally else []
    notes = [*board.notes(), *scoring.notes, *stream_notes(manifest, samples, board.arrays_used)]
    if len(seen) > MOST_CLASSES_IN_MATRIX:
        notes.append(f"With over {MOST_CLASSES_IN_MATRIX} classes, there is no confusion matrix.")
        seen = []
    accuracy = tally.accuracy if tally else None
    figures = {"accuracy": accuracy, "agreement": board.agreement.share, **card.figures}
    name = function.name if function else None
    missed = [
        f"It has {limit.shortfall(figures.get(limit.key), name)}."
        for limit in ([] if min_metric is None else limits_for(scoring.main_figure, min_metric))
        if not limit.is_kept(figures.get(limit.key))
    ]
    is_accurate = accuracy is None or min_accuracy is None or accuracy >= min_accuracy
    return EvaluateResult(
        passed=is_accurate and not missed,
        profile=subject.profile.name,
        device=session.device,
        emulated=session.emulated,
        samples=len(samples),
        scores=board.scores,
        accuracy=accuracy,
        top5_accuracy=tally.top5_accuracy if tally else None,
        min_accuracy=min_accuracy,
        classes=tuple(seen),
        confusion=tally.matrix(seen) if tally else (),
        mistakes=tuple(Mistake(*m) for m in tally.mistakes()[:_MOST_MISTAKES]) if tally else (),
        against=None if against is None else str(against),
        against_accuracy=board.theirs.accuracy if board.theirs else None,
        agreement=board.agreement.share,
        errors=tuple(_output_error(name, found) for name, found in board.distances.items()),
        measures=dict(card.figures),
        against_measures=dict(board.their_card.figures) if board.their_card else {},
        metric_key=scoring.main_figure,
        metric=figures.get(scoring.main_figure),
        metric_function=name,
        min_metric=min_metric,
        shortfall=missed[0] if missed else None,
        differences=card.scorer.differences if card.scorer else (),
        alarms=listener.alarm.result() if listener and listener.alarm else None,
        notes=tuple(notes),
    )


def _output_error(name: str, found: Distance) -> OutputError:
    part = found.worst_part
    return OutputError(
        name, found.largest, found.rms, part.snr_db, found.worst, part.name, found.score_error
    )


def _check_goal(has_labels: bool, has_other: bool, min_accuracy: float | None) -> None:
    if not has_labels and not has_other:
        raise InputError(
            "evaluate needs --labels, --against or both",
            "'run --dataset' only runs the samples, and 'verify --dataset' checks the device.",
        )
    if min_accuracy is not None and not has_labels:
        raise InputError("--min-accuracy needs --labels")
    if min_accuracy is not None and not 0 <= min_accuracy <= 1:
        raise InputError(
            f"--min-accuracy must be from 0 to 1, not {min_accuracy:g}", "Write 97% as 0.97."
        )


def _other_model(path: Path, subject: Subject, bundle: Bundle, samples: Samples) -> OtherModel:
    scales = scales_of(bundle.read_onnx(folder.GRAPH)) if bundle.has_host_part else {}
    constants = subject.compile_options.get("constants") or {}
    return OtherModel(path, bundle.manifest, samples, scales, constants)


class _Scoreboard:
    """Takes the device's outputs for each sample in turn."""

    def __init__(
        self, manifest: Manifest, scores: str, scoring: Scoring, other: OtherModel | None
    ) -> None:
        self.scores, self._other, labels = scores, other, scoring.classes
        self.arrays_used = [*scoring.arrays_used, *(other.arrays_used if other else ())]
        self._unpaired = [n for n in manifest.output_names if other and n not in other.outputs]
        self._decoded = {name for each in manifest.steps.decoded for name in each.outputs}
        self._ranked = manifest.steps.of_kind("classes") if scores == CLASSES else None
        self.ours = self.theirs = None
        self._labels: Iterator[Array | None] = itertools.repeat(None)
        if labels:
            self._labels = iter(labels)
            self.ours = self._tally(labels, manifest)
            if other and scores in other.outputs:
                self.theirs = self._tally(labels, manifest)
        numbers = range(len(scoring.samples))
        self.card = Scorecard(scoring, numbers)
        self.their_card = Scorecard(scoring, numbers) if other and scoring.has_labels else None
        self._answers: Iterator[Tensors] = other.answers() if other else itertools.repeat({})
        self.agreement = Agreement(scores)
        self.distances = dict[str, Distance]()

    def add(self, outputs: Tensors, sample: str) -> None:
        labels, answers = next(self._labels), next(self._answers)
        ours, theirs = dict(outputs), dict(answers)
        for name, array in outputs.items():
            if self._other and name in answers and name not in self._decoded:
                ours[name], theirs[name] = self._other.in_one_unit(name, array, answers[name])
                if name not in self.distances:
                    self.distances[name] = Distance(self._other.has_scores(name))
                self.distances[name].add(ours[name], theirs[name], sample)
        self.card.add(ours, theirs if self._other else None)
        if self.their_card:
            self.their_card.add(theirs, None)
        for tally, given in ((self.ours, outputs), (self.theirs, answers)):
            if tally and labels is not None:
                tally.add(given[self.scores], labels)
        if self._ranked and answers:
            self.agreement.add(outputs[CLASSES][:1], answers[CLASSES][:1], 1)
        elif self.scores in answers and self.scores not in self._decoded:
            rows = None if labels is None else labels.size
            self.agreement.add(outputs[self.scores], answers[self.scores], rows)

    def _tally(self, labels: Labels, manifest: Manifest) -> Tally:
        if self.scores in self._decoded and not self._ranked:
            raise InputError(f"--scores: a pipeline gives its best classes in '{CLASSES}'")
        tally = labels.tally(self.scores, manifest.classes.get(self.scores, ()))
        if self._ranked:
            tally.is_ranking, tally.classes = True, self._ranked.class_count
        return tally

    def notes(self) -> list[str]:
        notes = [f"The other model has no output like '{name}'." for name in self._unpaired]
        if self.card.scorer:
            notes += self.card.scorer.notes()
        for name, found in self.distances.items():
            if found.problem:
                notes.append(f"Output '{name}' {found.problem} on {found.worst}.")
        if self.ours and self.ours.unanswered:
            notes.append(f"{self.ours.unanswered:,} answers had a NaN, and count as wrong.")
        return notes
