"""Checks a case's outputs: by the plain rule, then by float64, then by a quantized model's rule."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from deploykit.data.tensors import Tensors, is_float
from deploykit.package.bundle.manifest import Manifest
from deploykit.reference.coverage.gaps import output_gap
from deploykit.workflows.diagnosis.setup import Setup
from deploykit.workflows.diagnosis.survey import survey
from deploykit.workflows.judging.choices import NEAR_TIE_NOTE, ChoiceJudge
from deploykit.workflows.judging.comparison import Tolerance, compare, is_swamped
from deploykit.workflows.judging.verdict import (
    DEVICE,
    FLOAT64,
    HOST,
    Outcome,
    check_case,
    failed_pairs,
    without_swamped,
)
from deploykit.workflows.results.verify import OutputCheck
from deploykit.workflows.shared.cases import Case
from deploykit.workflows.suites.suite import Suite

_REASONS = {
    "reference": "The reference is the less exact side.",
    "rounding": "The model magnifies rounding there, and the device is within what that explains.",
    "swamped": "With such inputs rounding swamps the result, so that proves little.",
}


@dataclass(frozen=True)
class _Ruling:
    """An output that passed by float64, and each side's largest distance from it."""

    case: str
    output: str
    reason: str
    device_error: float
    reference_error: float


@dataclass
class Checker:
    suite: Suite
    manifest: Manifest
    tolerance: Tolerance
    setup: Setup | None
    can_inspect: bool
    """Whether the device can pause, so that the values inside the model can be read."""
    choices: ChoiceJudge
    _notes: list[str] = field(default_factory=list)
    _rulings: list[_Ruling] = field(default_factory=list)

    def check(self, case: Case, on_device: Tensors, on_host: Tensors) -> Outcome:
        sides = self.choices.others(on_device), self.choices.others(on_host)

        def checked(variant: Case) -> list[OutputCheck]:
            return check_case(variant, *sides, self.tolerance, self.manifest.precisions)

        def passes(variant: Case) -> bool:
            return not failed_pairs(checked(replace(variant, noise={})))

        checks = checked(replace(case, noise={}, exact={}))
        if failed_pairs(checks):
            if self.suite.judge and case.reference:
                case = self.suite.judge.settled(case, passes)
            case = without_swamped(case, self.tolerance, self.manifest.precisions)
            checks = checked(replace(case, noise={}))
        is_inexcusable = self.manifest.is_integer_only and (DEVICE, HOST) in failed_pairs(checks)
        if failed_pairs(checks) and case.noise and not is_inexcusable:
            lenient = checked(case)
            if not failed_pairs(lenient) and self._is_only_noise(case):
                checks = lenient
        self._rulings += self._by_float64(case, checks)
        return Outcome(case, on_device, on_host, [*self._chosen(case, on_device, on_host), *checks])

    def _chosen(self, case: Case, on_device: Tensors, on_host: Tensors) -> Sequence[OutputCheck]:
        """The values inside a model leave out its decoding, so noise needs each kernel checked."""
        ruling = self.choices.rule(case, on_device, on_host)
        if ruling.needs_noise and not self._is_only_noise(replace(case, inside=None)):
            ruling = self.choices.rule(case, on_device, on_host, allows_noise=False)
        if ruling.is_near_tie and not ruling.needs_noise:
            self._notes.append(NEAR_TIE_NOTE)
        return ruling.checks

    def notes(self) -> list[str]:
        notes = list(self._notes)
        for reason, explanation in _REASONS.items():
            if rulings := [ruling for ruling in self._rulings if ruling.reason == reason]:
                names = ", ".join(dict.fromkeys(f"'{ruling.output}'" for ruling in rulings))
                notes.append(
                    f"A float64 evaluation judged {names}. The device is up to "
                    f"{max(r.device_error for r in rulings):.2g} from it, and "
                    f"{self.manifest.reference} {max(r.reference_error for r in rulings):.2g}. "
                    f"{explanation}"
                )
        return notes

    def gaps(self) -> list[str]:
        """The outputs that say little once the cases that rounding swamps are set aside."""
        swamped = {(r.case, r.output) for r in self._rulings if r.reason == "swamped"}
        found = []
        for name in sorted({name for _, name in swamped}):
            cases = [c for c in self.suite.cases if c.reference and (c.name, name) not in swamped]
            if not cases or output_gap(name, [case.reference[name] for case in cases]):
                found.append(f"output '{name}' moved only in cases where rounding swamps it")
        return found

    def _limits(self, case: Case, name: str) -> tuple[float, float]:
        return self.tolerance.resolve(case.exact[name].values, self.manifest.precisions.get(name))

    def _is_only_noise(self, case: Case) -> bool:
        """Rounding noise excuses outputs only if each kernel is right as well."""
        setup, judge = self.setup, None
        if case.inside and self.suite.forced and self.can_inspect:
            # That is for `inspect` to find, which fails the case if one is not.
            judge = self.manifest.reference
        elif setup:
            if survey(setup, case.inputs, True, setup.model is not None).departure:
                return False
            judge = self.manifest.reference if setup.model else "TVM on the host"
        is_quantized = self.suite.forced or not (self.manifest.by_float64 or self.choices.names)
        what = "is quantized" if is_quantized else "magnifies rounding"
        if "float16" in self.manifest.precisions.values():
            what = "computes in float16"
        note = f"The model {what}. Its outputs differ within its rounding noise"
        if judge:
            note += f", and given the same inputs each kernel agrees with {judge}"
        self._notes.append(f"{note}.")
        return True

    def _by_float64(self, case: Case, checks: Sequence[OutputCheck]) -> Iterator[_Ruling]:
        for check in checks:
            name = check.output.name
            for ours in check.comparisons:
                if (ours.actual, ours.expected) != (DEVICE, FLOAT64):
                    continue
                exact, limits = case.exact[name], self._limits(case, name)
                theirs = compare(("", ""), case.reference[name], exact.values, *limits)
                errors = ours.max_abs_error or 0, theirs.max_abs_error or 0
                if (ours.atol_needed or 0) > ours.atol:
                    reason = "swamped" if is_swamped(exact, limits) else "rounding"
                else:
                    reason = "rounding" if theirs.passed else "reference"
                yield _Ruling(case.name, name, reason, *errors)


def notes_on_outputs(cases: Sequence[Case]) -> list[str]:
    """Says where the reference's own outputs are empty or NaN."""
    notes = []
    for name in cases[0].reference:
        answered = [case for case in cases if name in case.reference]
        if empty := [case.name for case in answered if not case.reference[name].size]:
            notes.append(f"The right result for '{name}' is empty on {'; '.join(empty)}.")
        for case in answered:
            array = case.reference[name]
            if is_float(array.dtype.name) and (count := np.count_nonzero(np.isnan(array))):
                notes.append(
                    f"The reference itself gives {count} NaN values in '{name}' on {case.name}."
                )
    return notes
