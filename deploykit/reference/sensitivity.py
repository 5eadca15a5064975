"""Measures how far from the float64 answer a right implementation may be, element by element.

It is Monte Carlo arithmetic: the model runs in float64 several times, and each node's result is
moved by about as much as rounding would move it. Where a sum cancels, or a logarithm magnifies,
the runs spread. Nothing here depends on what the device computed.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

import ml_dtypes
import numpy as np

from deploykit.data.tensors import Array, dtype_name
from deploykit.frontend.analysis import result_type
from deploykit.frontend.traits import traits_of
from deploykit.reference.coverage.tracing import terms_per_result
from deploykit.reference.float64 import NARROW_FLOATS, Float64Reference
from deploykit.reference.interpreter import Compute, Operands, Step

_RUNS = 6
_PIECE = 2**13
_MARGIN = 4
"""The allowance, in standard deviations of the runs."""
_UNIT = 2.0**-24
"""The largest relative error of one rounding to float32."""
# IEEE 754 rounds these correctly. Other functions are a few units further off.
_CORRECTLY_ROUNDED = {"Add", "Sub", "Mul", "Div", "Sqrt", "Reciprocal", "Cast", "CastLike"}

Name = TypeVar("Name")
Key = tuple[str, str]
Evaluate = Callable[[Compute], Mapping[Key, Array]]
"""Runs one case with nodes computed so, and gives the values that are of interest."""


def allowances(
    reference: Float64Reference, evaluate: Evaluate, exact: Mapping[Key, Array], runs: int = _RUNS
) -> dict[Key, Array]:
    """How far rounding can move each of the `exact` values. One run gives a rough idea of it."""
    return spread_of(exact, map(evaluate, roundings(reference, runs)))


def roundings(reference: Float64Reference, runs: int = _RUNS) -> list[Compute]:
    """How each of so many runs computes a node."""
    # The last run only rounds, as a graph of correctly rounded operators does on any machine.
    return [_Rounding(reference, seed if seed < _RUNS - 1 else None) for seed in range(runs)]


def spread_of(
    exact: Mapping[Name, Array], results: Iterable[Mapping[Name, Array]]
) -> dict[Name, Array]:
    """The allowances that follow from those runs' results."""
    squares = {name: np.zeros(array.shape) for name, array in exact.items()}
    runs = 0
    for values in results:
        runs += 1
        for name, array in exact.items():
            if name in values and values[name].shape == array.shape:
                with np.errstate(all="ignore"):
                    moves = values[name].astype(np.float64) - array.astype(np.float64)
                    squares[name] += np.square(np.where(np.isfinite(moves), moves, 0))
    # Some FPUs flush what is below the least normal number to zero.
    least, most = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)
    return {
        name: np.asarray(np.clip(_MARGIN * np.sqrt(total / runs), _MARGIN * least, most), "float32")
        for name, total in squares.items()
    }


class _Rounding:
    """Computes a node in float64, disturbs its results, and rounds them to their own type."""

    def __init__(self, reference: Float64Reference, seed: int | None) -> None:
        self._reference = reference
        self._random = None if seed is None else np.random.default_rng(seed)

    def __call__(self, step: Step, operands: Operands) -> list[Array]:
        types = ["" if operand is None else dtype_name(operand.dtype) for operand in operands]
        dtype = result_type(step.node, types)
        if dtype not in (*NARROW_FLOATS, "float64"):
            dtype = "float32"
        is_narrow = bool(types) and types[0] in NARROW_FLOATS
        if (
            self._random
            and is_narrow
            and traits_of(step.op_type).is_compound
            and not _counts(step, operands)
        ):
            operands = [self._moved(step, operands, self._random), *operands[1:]]
        return [
            self._rounded(step, result, dtype) if result.dtype == np.float64 else result
            for result in self._reference.compute(step, operands)
        ]

    def _moved(self, step: Step, operands: Operands, random: np.random.Generator) -> Array:
        """The first operand, moved as by a sum's errors, which grow like a random walk."""
        arrays = [np.zeros(0) if operand is None else operand for operand in operands]
        units = min(max(0.4 * math.sqrt(terms_per_result(step, arrays)), 2), 12)

        def moved(values: Array) -> Array:
            noise = random.uniform(-1, 1, values.shape) * (math.sqrt(3) * units * _UNIT)
            return np.asarray(values.astype(np.float64) * (1 + noise))

        return _in_pieces(moved, arrays[0], "float64")

    def _rounded(self, step: Step, result: Array, dtype: str) -> Array:
        rounded = result.astype(dtype)
        if self._random is None or dtype == "float64" or np.array_equal(rounded, result):
            return rounded
        units = 2 if step.op_type in _CORRECTLY_ROUNDED or dtype != "float32" else 6
        size = units * float(ml_dtypes.finfo(dtype).eps) / 2
        key = self._random.integers(2**64, size=2, dtype=np.uint64)

        def disturbed(values: Array) -> Array:
            nearest, moved = values.astype(dtype), values * (1 + size * _hashed(values, key))
            # What needs no rounding, such as a copy or a whole number, comes out right everywhere.
            return np.where(nearest == values, nearest, moved.astype(dtype))

        return _in_pieces(disturbed, result, dtype)


def _in_pieces(function: Callable[[Array], Array], values: Array, dtype: str) -> Array:
    """For a function of each element, whose intermediate arrays then stay in the cache."""
    flat, result = values.ravel(), np.empty(values.size, dtype)
    for start in range(0, values.size, _PIECE):
        result[start : start + _PIECE] = function(flat[start : start + _PIECE])
    return result.reshape(values.shape)


def _counts(step: Step, operands: Operands) -> bool:
    """A small sum of whole numbers is exact in any order, and often decides a length."""
    terms = operands[0]
    if step.op_type not in ("CumSum", "ReduceSum") or terms is None:
        return False
    wide = terms.astype(np.float64)
    return bool((wide == np.rint(wide)).all() and np.abs(wide).sum() <= 1 / _UNIT)


def _hashed(values: Array, key: Array) -> Array:
    """Random numbers from -1 to 1. Equal values get equal ones, since they round alike."""
    salt, factor = key
    bits = (values.view(np.uint64) ^ salt) * (factor | np.uint64(1))
    return np.asarray(bits.view(np.int64) / 2.0**63)
