"""Runs recordings that have a label each, and counts the alarms that a score raises in them."""

import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from deploykit.data.datasets import Clips, Dataset, Samples, Sounds
from deploykit.data.labels import LabelsSource, StoredLabels
from deploykit.data.tensors import Array, Tensors, is_float
from deploykit.device.session import LoadedModel
from deploykit.errors import InputError, suggest
from deploykit.frontend.quantized_ends import scales_of
from deploykit.package.bundle import folder
from deploykit.package.bundle.folder import Bundle
from deploykit.support.terminal import one_line
from deploykit.workflows.results.measures import Alarms

_THRESHOLD = 0.5
_USUAL_POSITIVES = ("positive", "1")
_USUAL_NEGATIVES = {"negative", "0"}
_QUIET_SECONDS = 1
"""A score must stay below the threshold for so long to raise another alarm. So much silence also
follows each recording, since a word is found only after its end."""
_MOST_NAMED = 100


def by_clips(stored: Dataset, wants_alarms: bool, has_labels: bool, has_other: bool) -> Dataset:
    """Each file of a folder of recordings is a sample, unless only steps are to be compared."""
    if not isinstance(stored, Sounds):
        if wants_alarms:
            raise InputError("--threshold and --positive are for a dataset of WAV or FLAC files")
        return stored
    if not wants_alarms and (not stored.is_folder or (has_other and not has_labels)):
        return stored
    if has_other:
        hint = "Evaluate with one, and then with the other."
        raise InputError("--against compares steps, and labels score whole recordings", hint)
    return stored.by_file()


def has_one_score(bundle: Bundle, name: str) -> bool:
    return _count_of(bundle, name) == 1 and not bundle.manifest.steps.decoded


class Alarm:
    """Takes the outputs of each step of each recording in turn."""

    def __init__(
        self,
        bundle: Bundle,
        output: str,
        samples: Samples,
        labels: LabelsSource | None,
        names: Sequence[str],
        threshold: float | None,
        positive: str | None,
    ) -> None:
        self._output, self._samples = output, samples
        self._threshold = _THRESHOLD if threshold is None else threshold
        if not math.isfinite(self._threshold):
            raise InputError(f"--threshold must be a number, not {threshold}")
        if bundle.manifest.steps.decoded:
            hint = "Leave 'decode' out of the pipeline."
            raise InputError("an alarm needs the model's own scores, and these are decoded", hint)
        self._scale = _scale_of(bundle, output)
        found = [] if labels is None else list(map(_spelled, StoredLabels(labels, samples)))
        positive = _positive_among(found, positive)
        self._are_positive = [label == positive for label in found] or [False] * len(samples)
        self._column = _column_of(positive, _count_of(bundle, output), names, found)
        self._missed: list[str] = []
        self._false_alarms, self._first_false_alarms = 0, list[str]()
        self._negative_seconds = 0.0

    def add(self, number: int, steps: Iterable[Tensors], period: float, seconds: float) -> None:
        """`period` is the time of a step, and `seconds` that of the recording."""
        name, times, last_above = self._samples.name_of(number), [], -math.inf
        for count, outputs in enumerate(steps, 1):
            scale, zero_point = self._scale
            score = (float(outputs[self._output].flat[self._column]) - zero_point) * scale
            if math.isnan(score):
                raise InputError(f"{name}: the score is NaN at {count * period:.2f} s")
            if score >= self._threshold:
                if (count - last_above - 1) * period >= _QUIET_SECONDS:
                    times.append(count * period)
                last_above = count
        if self._are_positive[number]:
            self._missed += [] if times else [name]
            return
        self._negative_seconds += seconds
        self._false_alarms += len(times)
        self._first_false_alarms += [f"{name} at {time:.2f} s" for time in times]
        del self._first_false_alarms[_MOST_NAMED:]

    def result(self) -> Alarms:
        positives, hours = sum(self._are_positive), self._negative_seconds / 3600
        return Alarms(
            threshold=self._threshold,
            positives=positives,
            missed=tuple(self._missed),
            miss_rate=len(self._missed) / positives if positives else None,
            negative_hours=hours,
            false_alarms=self._false_alarms,
            false_alarms_per_hour=self._false_alarms / hours if hours else None,
            first_false_alarms=tuple(self._first_false_alarms),
        )


class Listener:
    def __init__(self, samples: Samples, clips: Clips) -> None:
        self._rules, self._recordings = samples.rules, clips.recordings
        self.alarm: Alarm | None = None

    def hear(self, model: LoadedModel, number: int) -> Tensors:
        """The outputs at the end of that recording, which starts from the initial state."""
        recordings, sound = self._recordings, self._recordings.sound
        (name,) = self._rules.sounds
        steps = recordings.take(recordings.steps_of(number))
        model.reset()
        outputs = model.step(self._rules.afresh({name: next(steps)}))
        if self.alarm:
            count = math.ceil(_QUIET_SECONDS / sound.seconds)
            silence = itertools.repeat(np.zeros(sound.step, np.int16), count)
            later = (model.step({name: step}) for step in itertools.chain(steps, silence))
            seconds = recordings.lengths[number] / sound.rate
            self.alarm.add(number, itertools.chain([outputs], later), sound.seconds, seconds)
            return {}
        for step in steps:
            outputs = model.step({name: step})
        return outputs


def _count_of(bundle: Bundle, name: str) -> int:
    spec = next(each for each in bundle.manifest.outputs if each.name == name)
    return math.prod(size for size in spec.shape if isinstance(size, int))


def _scale_of(bundle: Bundle, name: str) -> tuple[float, int]:
    if is_float(next(each.dtype for each in bundle.manifest.outputs if each.name == name)):
        return 1, 0
    if not bundle.has_host_part:
        message = f"this copy of the bundle does not say what the integers of '{name}' stand for"
        raise InputError(message, "Evaluate the bundle that 'build' made.")
    return scales_of(bundle.read_onnx(folder.GRAPH)).get(name, (1, 0))


def _spelled(label: Array) -> str:
    if label.size != 1:
        raise InputError("for alarms, each recording's label is one name or number")
    return str(label.item()) if label.dtype.kind == "U" else f"{label.item():g}"


def _positive_among(labels: Sequence[str], given: str | None) -> str | None:
    """With no labels, every recording is a negative one."""
    known = sorted(set(labels))
    if given is not None:
        if known and given not in known:
            raise InputError(f"--positive: no recording is '{given}'", suggest(given, known))
        return given
    usual = next((label for label in _USUAL_POSITIVES if label in known), None)
    if usual is None and set(known) - _USUAL_NEGATIVES:
        hint = f"Name it with --positive. They are {one_line(', '.join(known[:20]))}."
        raise InputError("the labels do not tell which should raise an alarm", hint)
    return usual


def _column_of(positive: str | None, count: int, names: Sequence[str], labels: list[str]) -> int:
    if count == 1:
        return 0
    if not names and positive and positive.isdigit() and int(positive) < count:
        return int(positive)
    classes = list(names) or sorted(set(labels))
    if len(classes) != count or positive not in classes:
        hint = "Name it with --positive, and list all of them in order with --classes."
        raise InputError(f"nothing tells which of the {count} scores raises an alarm", hint)
    return classes.index(positive)
