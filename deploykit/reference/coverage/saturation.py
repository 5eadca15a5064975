"""Activations that are flat over part of their range, where they hide all that came before."""

from collections.abc import Callable

import numpy as np

from deploykit.data.tensors import Array
from deploykit.frontend.traits import Saturation, traits_of
from deploykit.reference.interpreter import Step

_NEARLY_ONE = 0.999
# Below this share of the largest result, the tolerance hides most of a value.
_FAINT = 1e-4


def _probability(x: Array, y: Array) -> Array:
    found: Array = (y < _NEARLY_ONE) & (y > max(1e-30, _FAINT * float(y.max())))
    return found


def _quantized(x: Array, y: Array) -> Array:
    if y.dtype.kind not in "iu":
        return np.ones(y.shape, bool)
    limits = np.iinfo(y.dtype)
    found: Array = (y > limits.min) & (y < limits.max)
    return found


# From the operand and the result, the elements at which the result follows the operand.
_RESPONSIVE: dict[Saturation | None, Callable[[Array, Array], Array]] = {
    "at zero": lambda x, y: y != 0,
    "at bounds": lambda x, y: y == x,
    "probability": _probability,
    "at one": lambda x, y: np.abs(y) < _NEARLY_ONE,
    "gate": lambda x, y: x > -3,
    "exponential": lambda x, y: x > -7,
    "ramp": lambda x, y: (y > 0) & (y < 1),
    "integers": _quantized,
}


def can_saturate(step: Step) -> bool:
    return traits_of(step.op_type).saturates is not None


def responsive(step: Step, operand: Array, result: Array) -> Array:
    """Where a change in the operand would show in the result."""
    return np.asarray(_RESPONSIVE[traits_of(step.op_type).saturates](operand, result))


def offset_from_slope(step: Step, operand: Array, result: Array) -> Array:
    """For a node that is flat everywhere, how far its operand is above the part with a slope."""
    values = operand.astype(np.float64)
    if traits_of(step.op_type).saturates == "at bounds":
        return np.asarray(values - result.astype(np.float64))
    return values
