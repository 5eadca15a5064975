"""Reads a likely cause from the numbers that a kernel was given and gave."""

from collections.abc import Callable, Iterable, Sequence

import ml_dtypes
import numpy as np

from deploykit.data.plausibility import looks_swapped, swapped
from deploykit.data.tensors import Array, is_float
from deploykit.workflows.diagnosis.judges import Finding
from deploykit.workflows.diagnosis.walk import Operand, Step
from deploykit.workflows.results.verify import Cause

Explained = tuple[Cause, str]


def of_arrival(operand: Operand) -> Explained:
    """For an operand that is not intact."""
    what = operand.source or "the result of an earlier kernel"
    if is_swap_of(operand.on_device, operand.on_host):
        return "swapped bytes", f"On the device, {what} has its bytes in the wrong order."
    if operand.source:
        return "damaged data", f"On the device, {what} is not what was sent."
    return "damaged data", f"On the device, {what} was overwritten before it was read."


def of_departure(
    step: Step, finding: Finding, operands: Sequence[Array], on_device: bool
) -> Explained:
    pairs = [
        (a, e) for a, e in zip(finding.actual, finding.expected, strict=True) if a.shape == e.shape
    ]
    if len(pairs) < len(finding.actual):
        return "wrong kernel", "Its result has the wrong shape."
    if any(is_swap_of(*pair) for pair in pairs):
        return "swapped bytes", "Its result is right but for the order of its bytes."
    if _flushes(step, finding, operands, on_device):
        return "denormals", "It treats denormal numbers as zero, as ARMv7's NEON and some FPUs do."
    if found := _swapped_operand(step):
        return found
    if _count(finding.actual, np.isnan) > _count(finding.expected, np.isnan):
        return "NaN", "It makes NaN where there should be numbers."
    if _count(finding.actual, np.isinf) > _count(finding.expected, np.isinf):
        return "overflow", "It overflows to infinity where there should be numbers."
    return "wrong kernel", f"Its result is off by {finding.own_error:.2g} of its largest magnitude."


def of_first_non_finite(
    step: Step, operands: Sequence[Array], results: Sequence[Array]
) -> Explained | None:
    """Whether the first NaN, or an infinity from finite numbers, appears here."""
    if not _count(results, lambda a: ~np.isfinite(a)):
        return None
    if found := _swapped_operand(step):
        return found
    for operand, array in zip(step.operands, operands, strict=True):
        if operand.source and _count([array], np.isnan):
            return "NaN", f"The NaN comes in with {operand.source}."
    if _count(results, np.isnan) and not _count(operands, np.isnan):
        return "NaN", "The first NaN appears there."
    if not _count(operands, lambda a: ~np.isfinite(a)):
        return "overflow", "An infinity appears there, from finite inputs."
    return None


def has_nan(arrays: Iterable[Array]) -> bool:
    return _count(arrays, np.isnan) > 0


def is_swap_of(actual: Array, expected: Array) -> bool:
    """Wherever the two differ, swapping the bytes brings them together."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype) or actual.itemsize == 1:
        return False
    with np.errstate(all="ignore"):
        given, turned, wanted = (a.astype(float) for a in (actual, swapped(actual), expected))
        atol = 1e-4 * np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        wrong = ~np.isclose(given, wanted, 1e-2, atol, equal_nan=True)
        # A tiny expected value is close to any denormal, and proves nothing.
        telling = wrong & (np.abs(wanted) > atol)
        return bool(telling.any() and np.isclose(turned, wanted, 1e-2, atol)[wrong].mean() > 0.95)


def _swapped_operand(step: Step) -> Explained | None:
    for operand in step.operands:
        if operand.source and looks_swapped(operand.on_host):
            return "swapped bytes", f"The values of {operand.source} look byte-swapped."
    return None


def _flushes(step: Step, finding: Finding, operands: Sequence[Array], on_device: bool) -> bool:
    def agree(expected: Sequence[Array]) -> bool:
        pairs = zip(finding.actual, expected, strict=True)
        return all(
            np.allclose(a.astype(float), _flushed(e).astype(float), 1e-3, 0, True) for a, e in pairs
        )

    if _count(finding.expected, _is_denormal) and agree(finding.expected):
        return True
    return (
        on_device
        and bool(_count(operands, _is_denormal))
        and agree(step.on_host_given(list(map(_flushed, operands))))
    )


def _is_denormal(array: Array) -> Array:
    found: Array = (array != 0) & (np.abs(array) < ml_dtypes.finfo(array.dtype).tiny)
    return found


def _flushed(array: Array) -> Array:
    return (
        np.where(_is_denormal(array), 0, array).astype(array.dtype)
        if is_float(array.dtype.name)
        else array
    )


def _count(arrays: Iterable[Array], test: Callable[[Array], Array]) -> int:
    return sum(int(np.count_nonzero(test(a))) for a in arrays if is_float(a.dtype.name))
