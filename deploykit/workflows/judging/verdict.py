"""Compares the sides' outputs, and says whether they pass and whose fault it is if not."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from deploykit.data.noise import Exact
from deploykit.data.tensors import Array, Tensors
from deploykit.workflows.judging.comparison import (
    Tolerance,
    compare,
    compare_within_noise,
    is_swamped,
)
from deploykit.workflows.results.verify import Comparison, Fault, OutputCheck
from deploykit.workflows.shared.cases import Case, describe_tensors

DEVICE, HOST, REFERENCE, PUBLISHED = "device", "host", "reference", "published"
FLOAT64 = "float64"
PAIRS = ((DEVICE, REFERENCE), (DEVICE, HOST), (HOST, REFERENCE), (DEVICE, PUBLISHED))


@dataclass(frozen=True)
class Outcome:
    case: Case
    on_device: Tensors
    on_host: Tensors
    checks: Sequence[OutputCheck]
    wrong_inside: str | None = None
    """The first value inside the model that differs, if the outputs do not."""


def check_case(
    case: Case,
    device: Tensors,
    host: Tensors,
    tolerance: Tolerance,
    precisions: Mapping[str, str],
    room: float = 1,
) -> list[OutputCheck]:
    """The case's rounding is allowed for, unless the user chose a tolerance.

    `room` multiplies the tolerance of the values that have no noise to widen it.
    """
    sides = {REFERENCE: case.reference, PUBLISHED: case.published, HOST: host, DEVICE: device}
    is_default = tolerance == Tolerance()

    def limits_for(name: str, expected: Array) -> tuple[float, float]:
        rtol, atol = tolerance.resolve(expected, precisions.get(name))
        factor = 1 if name in case.noise and case.noise[name].largest else room
        return factor * rtol, factor * atol

    checks = []
    for output in describe_tensors(device or host):
        arrays = {side: found[output.name] for side, found in sides.items() if output.name in found}
        # One tolerance for all pairs, from the most independent side there is.
        limits = limits_for(output.name, next(iter(arrays.values())))
        noise = case.noise.get(output.name) if is_default else None
        comparisons = [
            compare_within_noise(pair, arrays[pair[0]], arrays[pair[1]], limits, noise)
            if noise
            else compare(pair, arrays[pair[0]], arrays[pair[1]], *limits)
            for pair in PAIRS
            if set(pair) <= arrays.keys()
        ]
        if (exact := case.exact.get(output.name)) and not all(c.passed for c in comparisons):
            exact_limits = limits_for(output.name, exact.values)
            comparisons = _judged_by_float64(comparisons, arrays, exact, exact_limits, is_default)
        checks.append(OutputCheck(case.name, output, tuple(comparisons)))
    return checks


def _judged_by_float64(
    comparisons: Sequence[Comparison],
    arrays: Tensors,
    exact: Exact,
    limits: tuple[float, float],
    allows_rounding: bool,
) -> list[Comparison]:
    """A side is right if it agrees with the reference or with float64. Right sides may differ."""
    allowance = exact.allowance if allows_rounding else None
    judged = {}
    for comparison in comparisons:
        side, other = comparison.actual, comparison.expected
        judged[side, other] = comparison
        if other == REFERENCE and not comparison.passed:
            second = compare((side, FLOAT64), arrays[side], exact.values, *limits, allowance)
            judged[side, other] = second if second.passed else comparison
    right = {side for side, other in judged if other == REFERENCE and judged[side, other].passed}
    if PUBLISHED in arrays:
        published = arrays[PUBLISHED]
        if (
            compare(("", ""), published, arrays[REFERENCE], *limits).passed
            or compare(("", ""), published, exact.values, *limits, allowance).passed
        ):
            right.add(PUBLISHED)
    return [c for pair, c in judged.items() if c.passed or not set(pair) <= right]


def without_swamped(case: Case, tolerance: Tolerance, precisions: Mapping[str, str]) -> Case:
    """Rounding is no excuse where it could explain anything, unless the inputs are our own."""
    exact = dict(case.exact)
    for name, answer in case.exact.items():
        limits = tolerance.resolve(answer.values, precisions.get(name))
        if not case.searched and is_swamped(answer, limits):
            exact[name] = replace(answer, allowance=np.zeros_like(answer.allowance))
    return replace(case, exact=exact)


def failed_pairs(checks: Sequence[OutputCheck]) -> set[tuple[str, str]]:
    return {(c.actual, c.expected) for check in checks for c in check.comparisons if not c.passed}


def judge(
    checks: Sequence[OutputCheck], reference: str | None, generated: bool = False
) -> tuple[Fault | None, str]:
    """`generated` if the inputs are deploykit's own, in which case each must give numbers."""
    made = {(c.actual, c.expected) for check in checks for c in check.comparisons}
    by_float64 = (DEVICE, FLOAT64) in made
    if by_float64:
        made.add((DEVICE, REFERENCE))
    failed = failed_pairs(checks)
    if (DEVICE, HOST) in failed:
        if (HOST, REFERENCE) in failed:
            return "mismatch", f"The device, TVM on the host and {reference} all differ."
        return "target", "The device differs from TVM on the host: the fault is in the target."
    if (DEVICE, REFERENCE) in failed and (DEVICE, HOST) not in made:
        return "mismatch", f"The device differs from {reference}."
    if failed & {(DEVICE, REFERENCE), (HOST, REFERENCE)}:
        return "compiler", (
            f"The device agrees with TVM on the host, but {reference} differs: "
            "the fault is in the compiler, not the target."
        )
    if failed:
        return "published", "The device differs from the outputs that came with the inputs."
    if not made & {(DEVICE, REFERENCE), (DEVICE, PUBLISHED)}:
        return "nothing compared", "No reference could run the model, so nothing is proved."
    if check := _only_nan(checks, generated):
        advice = "No generated inputs avoid that. Give real ones" if generated else "Give others"
        return "nothing compared", (
            f"The model itself gives nothing but NaN in '{check.output.name}' on {check.case}. "
            f"{advice} with --inputs."
        )
    independent = reference if (DEVICE, REFERENCE) in made else "the published outputs"
    if by_float64:
        return None, (
            f"The device agrees with {independent} or, where they differ, is as near to a float64 "
            "evaluation as rounding allows."
        )
    others = " and with TVM on the host" if (DEVICE, HOST) in made else ""
    return None, f"The device agrees with {independent}{others}."


def _only_nan(checks: Sequence[OutputCheck], in_any_case: bool) -> OutputCheck | None:
    """An empty output, such as no detections, is an answer. One that is all NaN is not."""
    compared = {c.output.name for c in checks if any(pair.compared for pair in c.comparisons)}
    for check in checks:
        has_numbers = any(comparison.compared for comparison in check.comparisons)
        is_nan = bool(check.comparisons) and not has_numbers and 0 not in check.output.shape
        if is_nan and (in_any_case or check.output.name not in compared):
            return check
    return None
