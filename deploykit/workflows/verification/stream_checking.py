"""Compares the sides over many samples, each with its own state, and keeps only a summary."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from deploykit.data.noise import ChannelNoise
from deploykit.data.tensors import Array, Tensors
from deploykit.device.session import LoadedModel
from deploykit.package.bundle.manifest import Manifest
from deploykit.reference.coverage.gaps import output_gap
from deploykit.reference.streams import Stream
from deploykit.support import progress
from deploykit.workflows.judging.choices import ChoiceJudge, Ruling
from deploykit.workflows.judging.comparison import Tolerance
from deploykit.workflows.judging.verdict import (
    DEVICE,
    HOST,
    check_case,
    failed_pairs,
    without_swamped,
)
from deploykit.workflows.results.verify import OutputCheck, StreamCheck
from deploykit.workflows.shared.cases import Case
from deploykit.workflows.shared.streaming import take_step
from deploykit.workflows.suites.stream_rounding import StreamJudge

_MOST_POINTS = 1000
# Judging a sample takes up to seven slow evaluations, and after so many failures changes nothing.
_MOST_JUDGED_FAILURES = 20


@dataclass(frozen=True)
class Expectation:
    """A stream, and what its outputs should be."""

    stream: Stream
    answers: Iterable[Tensors]
    """For each step. They are empty where there is no reference."""
    judge: StreamJudge | None = None
    noise: Mapping[str, ChannelNoise] = field(default_factory=dict)
    """What a bundle has recorded in place of a judge."""


@dataclass(frozen=True)
class StreamOutcome:
    summary: StreamCheck
    checks: Sequence[OutputCheck]
    """Of the first step that failed, and of the worst."""
    first_failure: Case | None
    """That step as a case of its own, with the state before it, if that is known."""
    output_gaps: Mapping[str, str | None]
    notes: Sequence[str]


@dataclass(frozen=True)
class _Step:
    name: str
    checks: Sequence[OutputCheck]
    failed: bool
    error: float


class StreamChecker:
    def __init__(
        self, expected: Expectation, manifest: Manifest, tolerance: Tolerance, choices: ChoiceJudge
    ) -> None:
        self._choices = choices
        self._expected = expected
        self._manifest = manifest
        self._tolerance = tolerance
        self._steps_per_point = math.ceil(len(expected.stream) / _MOST_POINTS)
        self._errors: dict[str, list[float]] = {}
        self._witnesses: dict[str, list[Array]] = {}
        """For each output, the few values that best show that it moves."""
        self._gaps: dict[str, str | None] = {}
        self._failures = self._excused = 0

    def run(self, device: LoadedModel, host: LoadedModel | None) -> StreamOutcome:
        stream = self._expected.stream
        first, worst, case_of_first = None, None, None
        before: Tensors = {}
        what = "a stream" if self._manifest.state else "the dataset"
        with progress.step(f"Running {what} on {device.session.device}", len(stream)) as advance:
            pairs = zip(stream, self._expected.answers, strict=False)
            for number, (sample, answer) in enumerate(pairs):
                on_device = take_step(device, stream, number, sample)
                on_host = take_step(host, stream, number, sample) if host else {}
                expected = {name: answer[name] for name in on_device if name in answer}
                case = Case(stream.name_of(number), sample, expected)
                # Choices are judged by running the step again, which takes its state.
                alone = self._as_case(number, case, answer, before) if self._choices.names else None
                ruling = self._choices.rule(alone or case, on_device, on_host)
                step = self._checked(number, case, on_device, on_host, ruling)
                if step.failed and not first:
                    first, case_of_first = step, self._as_case(number, case, answer, before)
                if not worst or (step.failed, step.error) > (worst.failed, worst.error):
                    worst = step
                self._note_movement(expected or on_device)
                before = answer or on_host
                advance(1)
        assert worst
        summary = StreamCheck(
            samples=len(stream),
            has_state=bool(self._manifest.state),
            failed=self._failures,
            first_failure=first.name if first else None,
            worst=worst.name,
            max_abs_error=max(map(max, self._errors.values())),
            steps_per_point=self._steps_per_point,
            errors={name: tuple(points) for name, points in self._errors.items()},
        )
        checks = [*(first.checks if first and first is not worst else ()), *worst.checks]
        return StreamOutcome(summary, checks, case_of_first, self._gaps, self._notes())

    def _checked(
        self, number: int, case: Case, on_device: Tensors, on_host: Tensors, ruling: Ruling
    ) -> _Step:
        precisions, judge = self._manifest.precisions, self._expected.judge
        sides = self._choices.others(on_device), self._choices.others(on_host)

        def checked(variant: Case) -> list[OutputCheck]:
            variant = without_swamped(variant, self._tolerance, precisions)
            return check_case(variant, *sides, self._tolerance, precisions)

        checks = checked(case)
        errors = {check.output.name: _device_error(check) for check in (*ruling.checks, *checks)}
        is_excused = ruling.is_near_tie
        if failed_pairs(checks):
            case = replace(case, noise=self._expected.noise)
            if judge and case.reference and self._failures < _MOST_JUDGED_FAILURES:
                case = judge.settled(number, case, lambda found: not failed_pairs(checked(found)))
            checks = checked(case)
            is_excused = True
        checks = [*ruling.checks, *checks]
        failed = bool(failed_pairs(checks))
        self._excused += is_excused and not failed
        self._failures += failed
        for name, error in errors.items():
            points = self._errors.setdefault(name, [])
            if number % self._steps_per_point == 0:
                points.append(0)
            points[-1] = max(points[-1], error)
        return _Step(case.name, checks, failed, max(errors.values()))

    def _as_case(self, number: int, case: Case, answer: Tensors, before: Tensors) -> Case | None:
        states = self._manifest.state if number else ()
        if any(state.output not in before for state in states):
            return None
        inputs = {**case.inputs, **{state.input: state.next_input(before) for state in states}}
        return Case(case.name, self._expected.stream.rules.afresh(inputs), answer)

    def _note_movement(self, outputs: Tensors) -> None:
        for name, array in outputs.items():
            if name not in self._manifest.steps.constant_outputs and self._gaps.get(name, True):
                witnesses = self._witnesses.setdefault(name, [])
                gap = output_gap(name, [*witnesses, array])
                if not witnesses or gap != self._gaps[name]:
                    witnesses.append(array)
                    self._gaps[name] = gap

    def _notes(self) -> list[str]:
        notes = []
        if self._excused:
            notes.append(
                f"In {self._excused:,} of {len(self._expected.stream):,} samples the sides differ "
                "by more than the tolerance, but the device agrees with a float64 evaluation, or "
                "is within what rounding explains."
            )
        if self._expected.judge and self._failures > _MOST_JUDGED_FAILURES:
            notes.append(f"After {_MOST_JUDGED_FAILURES} failures, rounding was not allowed for.")
        return notes


def _device_error(check: OutputCheck) -> float:
    """From the reference or, if there is none, from the host. A NaN is infinitely far."""
    ours = [comparison for comparison in check.comparisons if comparison.actual == DEVICE]
    independent = [comparison for comparison in ours if comparison.expected != HOST]
    errors = (math.inf if c.problem else c.max_abs_error or 0 for c in independent or ours)
    return max(errors, default=0)
