"""Gives a case the answers of a float64 evaluation, and how far rounding can stray from them."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from deploykit.data.noise import Exact
from deploykit.data.tensors import Array, is_float, is_half
from deploykit.frontend.half_sums import sums_in_float16
from deploykit.frontend.preparation import Graph
from deploykit.frontend.runner import ReferenceFailure
from deploykit.package.bundle.manifest import Manifest
from deploykit.reference.float64 import Float64Reference
from deploykit.reference.inner_values import run_watching
from deploykit.reference.interpreter import Compute
from deploykit.reference.sensitivity import Key, allowances
from deploykit.workflows.judging.comparison import Tolerance, compare, limits_of
from deploykit.workflows.shared.cases import Case

Values = Mapping[Key, Array]
"""By 'output' or 'inner', and name."""

# An error of this share of the tolerance on one side makes a larger one likely on another.
_WARNING_SHARE = 0.25


def has_half_sums(manifest: Manifest, graph: Graph) -> bool:
    """Whether what was built sums any products in float16."""
    if not any(map(is_half, manifest.precisions.values())):
        return False
    return sums_in_float16(manifest.profile, graph, manifest.options.disabled_passes)


class Float64Judge:
    """If an evaluation fails, a case comes back as it was, and so nothing is excused."""

    def __init__(self, reference: Float64Reference, is_quantized: bool) -> None:
        self._reference = reference
        # A quantized model's steps dwarf other rounding, and have a stricter rule of their own.
        self._is_quantized = is_quantized

    def settled(self, case: Case, passes: Callable[[Case], bool]) -> Case:
        """The case with exact values and, if it `passes` only then, with allowances."""
        with suppress(ReferenceFailure):
            values = self._exact_values(case)
            case = _with_exact(case, values, _zeros(values))
            if not self._is_quantized and not passes(case):
                case = _with_exact(case, values, self._allowances(case, values))
        return case

    def foreseen(self, case: Case) -> Case:
        """For a bundle: the case with what a right device may need, though none has run yet."""
        expected = _expected(case)

        def doubtful(values: Values, spread: Values) -> Values:
            return {
                key: exact
                for key, exact in values.items()
                if _is_in_doubt(expected[key], exact, spread[key])
                or (not self._is_quantized and _integers_differ(expected[key], exact))
            }

        with suppress(ReferenceFailure):
            values = self._exact_values(case)
            spread = _zeros(values)
            if not self._is_quantized and doubtful(values, self._allowances(case, values, runs=1)):
                spread = self._allowances(case, values)
            case = _with_exact(case, doubtful(values, spread), spread)
        return case

    def _exact_values(self, case: Case) -> Values:
        expected = _expected(case)
        with np.errstate(over="ignore", invalid="ignore"):
            return {
                key: array.astype(expected[key].dtype)
                for key, array in self._evaluate(case, self._reference.compute).items()
                if key in expected and array.shape == expected[key].shape
            }

    def _allowances(self, case: Case, values: Values, **effort: int) -> Values:
        return allowances(self._reference, partial(self._evaluate, case), values, **effort)

    def _evaluate(self, case: Case, compute: Compute) -> Values:
        interpreter = self._reference.interpreter
        names = case.inside.reference if case.inside else {}
        outputs, inner = run_watching(interpreter, case.inputs, names, False, compute)
        if self._is_quantized and names:
            _, inner = run_watching(interpreter, case.inputs, names, True, compute, forced=names)
        return _keyed(outputs, inner)


def _keyed(outputs: Mapping[str, Array], inner: Mapping[str, Array]) -> Values:
    values = {("output", name): array for name, array in outputs.items()}
    return values | {("inner", name): array for name, array in inner.items()}


def _expected(case: Case) -> Values:
    return _keyed(case.reference, case.inside.reference if case.inside else {})


def _zeros(values: Values) -> Values:
    return {key: np.zeros(array.shape, np.float32) for key, array in values.items()}


def _with_exact(case: Case, values: Values, spread: Values) -> Case:
    def part(wanted: str) -> dict[str, Exact]:
        return {
            name: Exact(array, spread[kind, name])
            for (kind, name), array in values.items()
            if kind == wanted
        }

    inside = case.inside and replace(case.inside, exact=part("inner"))
    return replace(case, exact=part("output"), inside=inside)


def _integers_differ(expected: Array, exact: Array) -> bool:
    return not is_float(exact.dtype.name) and not np.array_equal(expected, exact)


def _is_in_doubt(expected: Array, exact: Array, allowance: Array) -> bool:
    """Whether a right implementation might break the plain rule."""
    if not is_float(exact.dtype.name):
        return bool((allowance >= 1).any())
    rtol, atol = Tolerance().resolve(exact, None)
    if not compare(("", ""), expected, exact, rtol * _WARNING_SHARE, atol * _WARNING_SHARE).passed:
        return True
    return bool(atol and (allowance > limits_of(exact, rtol, atol)).any())
