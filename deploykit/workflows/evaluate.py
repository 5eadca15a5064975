"""The evaluate verb."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

from deploykit.data.datasets import DatasetSource, Samples, open_dataset
from deploykit.data.distance import Distance
from deploykit.data.labels import Labels, LabelsSource
from deploykit.data.scoring import Agreement, scores_name
from deploykit.data.tensors import Array, Tensors
from deploykit.device.selection import reached
from deploykit.errors import InputError
from deploykit.frontend.quantized_ends import scales_of
from deploykit.package.bundle import folder
from deploykit.package.bundle.folder import Bundle
from deploykit.package.bundle.manifest import Manifest
from deploykit.support import progress
from deploykit.support.files import PathLike, check_readable
from deploykit.workflows.bundles.subjects import Subject, check_threads, resolve_subject
from deploykit.workflows.evaluation.other_model import OtherModel
from deploykit.workflows.options import Options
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
    notes: tuple[str, ...]


def evaluate(
    source: PathLike,
    *,
    dataset: DatasetSource,
    profile: PathLike | None = None,
    labels: LabelsSource | None = None,
    against: PathLike | None = None,
    scores: str | None = None,
    min_accuracy: float | None = None,
    threads: int | None = None,
    **options: Unpack[Options],
) -> EvaluateResult:
    """Runs a dataset on a device, and scores the answers against labels or another model.

    `against` runs in this machine's reference. `scores` names the output that gives the class. The
    result has not `passed` if the top-1 accuracy is below `min_accuracy`, which is from 0 to 1.
    """
    check_threads(threads)
    _check_goal(labels is not None, against is not None, min_accuracy)
    stored = open_dataset(dataset, labels)
    if against is not None:
        check_readable(Path(against), "model of --against")
    subject = resolve_subject(source, profile, options)
    with subject.as_bundle(stored) as bundle:
        manifest = bundle.manifest
        samples = samples_for(stored, manifest)
        known = None if labels is None else Labels(labels, samples)
        board = _Scoreboard(
            manifest,
            scores_name(program_of(bundle).step_outputs, manifest.state, scores),
            known,
            None if against is None else _other_model(Path(against), subject, bundle, samples),
        )
        with reached(subject.profile, subject.request) as device, device.open() as session:
            session.use_threads(threads)
            model = session.load(program_of(bundle))
            with progress.step(f"Running on {session.device}", len(samples)) as advance:
                for number, sample in enumerate(samples):
                    board.add(take_step(model, samples, number, sample), samples.name_of(number))
                    advance(1)
    tally = board.ours
    if known and tally:
        known.check_fit(tally, range(len(samples)))
    classes = tally.classes_seen() if tally else []
    notes = [*board.notes(), *stream_notes(manifest, samples, board.arrays_used)]
    if len(classes) > MOST_CLASSES_IN_MATRIX:
        notes.append(f"With over {MOST_CLASSES_IN_MATRIX} classes, there is no confusion matrix.")
        classes = []
    return EvaluateResult(
        passed=tally is None or min_accuracy is None or tally.accuracy >= min_accuracy,
        profile=subject.profile.name,
        device=session.device,
        emulated=session.emulated,
        samples=len(samples),
        scores=board.scores,
        accuracy=tally.accuracy if tally else None,
        top5_accuracy=tally.top5_accuracy if tally else None,
        min_accuracy=min_accuracy,
        classes=tuple(classes),
        confusion=tally.matrix(classes) if tally else (),
        mistakes=tuple(Mistake(*m) for m in tally.mistakes()[:_MOST_MISTAKES]) if tally else (),
        against=None if against is None else str(against),
        against_accuracy=board.theirs.accuracy if board.theirs else None,
        agreement=board.agreement.share,
        errors=tuple(_output_error(name, found) for name, found in board.distances.items()),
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
        self, manifest: Manifest, scores: str, labels: Labels | None, other: OtherModel | None
    ) -> None:
        self.scores, self._other = scores, other
        self.arrays_used = [name for part in (labels, other) if part for name in part.arrays_used]
        self._unpaired = [n for n in manifest.output_names if other and n not in other.outputs]
        self.ours = self.theirs = None
        self._labels: Iterator[Array | None] = itertools.repeat(None)
        if labels:
            self._labels = iter(labels)
            self.ours = labels.tally(scores, manifest.classes.get(scores, ()))
            if other and scores in other.outputs:
                self.theirs = labels.tally(scores, manifest.classes.get(scores, ()))
        self._answers: Iterator[Tensors] = other.answers() if other else itertools.repeat({})
        self.agreement = Agreement(scores)
        self.distances = dict[str, Distance]()

    def add(self, outputs: Tensors, sample: str) -> None:
        labels, answers = next(self._labels), next(self._answers)
        for name, array in outputs.items():
            if self._other and name in answers:
                pair = self._other.in_one_unit(name, array, answers[name])
                if name not in self.distances:
                    self.distances[name] = Distance(self._other.has_scores(name))
                self.distances[name].add(*pair, sample)
        for tally, given in ((self.ours, outputs), (self.theirs, answers)):
            if tally and labels is not None:
                tally.add(given[self.scores], labels)
        if self.scores in answers:
            rows = None if labels is None else labels.size
            self.agreement.add(outputs[self.scores], answers[self.scores], rows)

    def notes(self) -> list[str]:
        notes = [f"The other model has no output like '{name}'." for name in self._unpaired]
        for name, found in self.distances.items():
            if found.problem:
                notes.append(f"Output '{name}' {found.problem} on {found.worst}.")
        if self.ours and self.ours.unanswered:
            notes.append(f"{self.ours.unanswered:,} answers had a NaN, and count as wrong.")
        return notes
