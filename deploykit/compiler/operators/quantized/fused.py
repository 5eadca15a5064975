"""A `Quantized` node, as its converters see it. `graph/integer_only/fusion.py` defines it."""

import math
from dataclasses import dataclass

import numpy as np

from deploykit.compiler.building.context import Context, Node
from deploykit.compiler.building.tensor import Tensor
from deploykit.compiler.building.values import Constant, Value
from deploykit.compiler.graph.integer_only.scales import Quantization
from deploykit.compiler.microkernels.requantization import Requantization
from deploykit.compiler.operators.fixed_point import requantized
from deploykit.frontend.graphs import dtype_name

_LARGEST_SHIFT = 62


class NeedsFloats(Exception):
    """The operator cannot stay in integers. The message says why."""


@dataclass(frozen=True)
class Operand:
    codes: Tensor
    quantization: Quantization

    @property
    def scale(self) -> float:
        return self.quantization.scale

    @property
    def centred(self) -> Tensor:
        """Less its zero point, as int32."""
        wide, zero_point = self.codes.astype("int32"), self.quantization.zero_point
        return wide - zero_point if zero_point else wide


@dataclass(frozen=True)
class Result:
    scale: float
    requantization: Requantization

    @staticmethod
    def of(known: Quantization) -> "Result":
        how = Requantization("even", known.zero_point, *known.limits, known.dtype)
        return Result(known.scale, how)

    def scaled(self, x: Tensor, scale: float, bits: int) -> Value:
        """From integers of that scale, which are below 2**bits."""
        multiplier, shift = multiplier_and_shift(np.array(scale / self.scale), bits)
        return requantized(x.context, x.value, multiplier, shift, self.requantization)


def multiplier_and_shift(ratios: np.ndarray, bits: int) -> tuple[Constant, Constant]:
    """As precise as fits 63 bits, in a product with integers that are below 2**bits."""
    precision = min(31, 62 - bits)
    # From there on, every integer but 0 saturates.
    ratios = ratios.clip(-(2.0**17), 2.0**17)
    shift = np.minimum(precision - np.frexp(ratios)[1], _LARGEST_SHIFT)
    if precision < 18 or not math.isfinite(ratios.sum()):
        raise NeedsFloats("its sums are too long")
    multiplier = np.rint(np.ldexp(ratios, shift)).clip(1 - 2**precision, 2**precision - 1)
    return Constant(np.asarray(multiplier, np.int32)), Constant(np.asarray(shift, np.int32))


def operands_of(context: Context, node: Node) -> list[Operand]:
    pairs = zip(node.attributes["scales"], node.attributes["zero_points"], strict=True)
    return [
        Operand(Tensor(context, node[index]), Quantization(*pair, node[index].dtype))
        for index, pair in enumerate(pairs)
    ]


def result_of(node: Node) -> Result:
    given = node.attributes
    limits, dtype = (given["low"], given["high"]), dtype_name(given["to"])
    how = Requantization("even", given["result_zero_point"], *limits, dtype)
    return Result(given["result_scale"], how)
