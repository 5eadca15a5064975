"""Activations that are flat over part of their range, where they hide all that came before."""

from collections.abc import Callable

import numpy as np

from deploykit.data.tensors import Array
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
_RESPONSIVE: dict[str, Callable[[Array, Array], Array]] = {
    **dict.fromkeys(("Relu", "ThresholdedRelu", "Shrink"), lambda x, y: y != 0),
    **dict.fromkeys(("Clip", "Max", "Min"), lambda x, y: y == x),
    **dict.fromkeys(("Sigmoid", "Softmax"), _probability),
    **dict.fromkeys(("Tanh", "Erf"), lambda x, y: np.abs(y) < _NEARLY_ONE),
    **dict.fromkeys(("Gelu", "HardSwish"), lambda x, y: x > -3),
    **dict.fromkeys(("Elu", "Selu", "Celu", "Mish"), lambda x, y: x > -7),
    **dict.fromkeys(("QuantizeLinear", "QLinearConv", "QLinearMatMul", "QGemm"), _quantized),
    "Requantize": _quantized,
    "HardSigmoid": lambda x, y: (y > 0) & (y < 1),
}


def can_saturate(step: Step) -> bool:
    return step.op_type in _RESPONSIVE


def responsive(step: Step, operand: Array, result: Array) -> Array:
    """Where a change in the operand would show in the result."""
    return np.asarray(_RESPONSIVE[step.op_type](operand, result))


def offset_from_slope(step: Step, operand: Array, result: Array) -> Array:
    """For a node that is flat everywhere, how far its operand is above the part with a slope."""
    values = operand.astype(np.float64)
    if step.op_type in ("Clip", "Max", "Min"):
        return np.asarray(values - result.astype(np.float64))
    return values
