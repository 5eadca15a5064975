"""Activation functions of one element, for their own operators and for recurrent cells."""

import inspect
import math
from collections.abc import Callable

import numpy as np
from tvm import tirx

from deploykit.compiler.tir import scalars
from deploykit.compiler.tir.scalars import Expr, less, number
from deploykit.compiler.tir.stages import named

# Above this, even in float64.
_MISH_IS_IDENTITY = 20


def _attribute(value: float) -> float:
    """A default as ONNX stores it, in float32. That shows in a float64 model."""
    return float(np.float32(value))


def _if_negative(x: Expr, then: Expr) -> Expr:
    return tirx.Select(less(x, number(0, x)), then, x)


def _times(x: Expr, factor: float) -> Expr:
    return scalars.multiply(x, number(factor, x))


def relu(x: Expr) -> Expr:
    return scalars.maximum(x, number(0, x))


def sigmoid(x: Expr) -> Expr:
    return tirx.sigmoid(x)


def tanh(x: Expr) -> Expr:
    # TVM writes its own out in a formula that loses every digit of a small argument.
    return scalars.libm("tanh", x)


def affine(x: Expr, alpha: float = 1, beta: float = 0) -> Expr:
    return _times(x, alpha) + number(beta, x)


def scaled_tanh(x: Expr, alpha: float = 1, beta: float = 1) -> Expr:
    return _times(tanh(_times(x, beta)), alpha)


def leaky_relu(x: Expr, alpha: float = 0.01) -> Expr:
    return _if_negative(x, _times(x, _attribute(alpha)))


def thresholded_relu(x: Expr, alpha: float = 1) -> Expr:
    return tirx.Select(less(number(alpha, x), x), x, number(0, x))


def hard_sigmoid(x: Expr, alpha: float = 0.2, beta: float = 0.5) -> Expr:
    return scalars.minimum(relu(affine(x, _attribute(alpha), beta)), number(1, x))


def hard_swish(x: Expr) -> Expr:
    return x * hard_sigmoid(x, 1 / 6, 0.5)


def elu(x: Expr, alpha: float = 1) -> Expr:
    return _if_negative(x, _times(scalars.libm("expm1", x), alpha))


def selu(x: Expr, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Expr:
    return _times(elu(x, alpha), gamma)


def celu(x: Expr, alpha: float = 1) -> Expr:
    return _if_negative(
        x, _times(scalars.libm("expm1", scalars.divide(x, number(alpha, x))), alpha)
    )


def softsign(x: Expr) -> Expr:
    return x / (tirx.abs(x) + number(1, x))


def softplus(x: Expr) -> Expr:
    return relu(x) + scalars.libm("log1p", tirx.exp(scalars.negative(tirx.abs(x))))


def mish(x: Expr) -> Expr:
    """With e = exp(x), tanh(softplus(x)) is e(e + 2) / (e(e + 2) + 2)."""
    saturation = number(_MISH_IS_IDENTITY, x)

    def of_root(root: Expr) -> Expr:
        # e is multiplied in by its root, since it underflows before the result does.
        ratio = named(root * root + 2.0, lambda sum_: sum_ / (root * root * sum_ + 2.0))
        return scalars.opaque(x * ratio * root) * root

    root = tirx.exp(_times(scalars.minimum(x, saturation), 0.5))
    return tirx.Select(less(saturation, x), x, named(root, of_root))


def gelu(x: Expr, approximate: str = "none") -> Expr:
    if approximate == "tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), which keeps the negative tail.
        cubic = x + _times(x * x * x, 0.044715)
        return x * sigmoid(_times(cubic, 2 * math.sqrt(2 / math.pi)))
    return _times(x, 0.5) * (scalars.libm("erf", _times(x, math.sqrt(0.5))) + number(1, x))


def shrink(x: Expr, lambd: float = 0.5, bias: float = 0) -> Expr:
    above = tirx.Select(less(number(lambd, x), x), x - number(bias, x), number(0, x))
    return tirx.Select(less(x, number(-lambd, x)), x + number(bias, x), above)


ACTIVATIONS: dict[str, Callable[..., Expr]] = {
    "Affine": affine,
    "Celu": celu,
    "Elu": elu,
    "Gelu": gelu,
    "HardSigmoid": hard_sigmoid,
    "HardSwish": hard_swish,
    "LeakyRelu": leaky_relu,
    "Mish": mish,
    "Relu": relu,
    "ScaledTanh": scaled_tanh,
    "Selu": selu,
    "Shrink": shrink,
    "Sigmoid": sigmoid,
    "Softplus": softplus,
    "Softsign": softsign,
    "Tanh": tanh,
    "ThresholdedRelu": thresholded_relu,
}


def parameters_of(function: Callable[..., Expr]) -> list[str]:
    """The attributes that an activation takes, by their ONNX names."""
    return list(inspect.signature(function).parameters)[1:]
