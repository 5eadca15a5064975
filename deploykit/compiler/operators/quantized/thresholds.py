"""Quantizes floats to bytes with integer instructions, for a CPU with no FPU.

A 16-bit product estimates a float's steps to within one. A comparison of its bits with those of the
least float that rounds to the next step then settles it, exactly as a division would.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import tirx

from deploykit.compiler.building.context import Context, Node, cast
from deploykit.compiler.building.emitter import View, define
from deploykit.compiler.building.tensor import Tensor
from deploykit.compiler.building.values import Constant, Value, order_of
from deploykit.compiler.operators.fixed_point import looked_up
from deploykit.compiler.tir.stages import Expr, named
from deploykit.data.tensors import Array
from deploykit.frontend.graphs import dtype_name

_MOST_STEPS = 256
_INFINITY = 0x7F800000
_EXPONENT_BIAS, _MANTISSA_BITS = 127, 23
_FACTOR_BITS = 15
_LONGEST_INTEGER_TABLE = 4096


@dataclass(frozen=True)
class _Quantizer:
    scale: float
    zero_point: int
    low: int
    high: int
    rounding: str
    """Ties go to the `even` step, or `away` from zero."""
    nan: int
    dtype: str

    def steps(self, real: Array) -> Array:
        quotient = (real.astype(np.float32) / np.float32(self.scale)).astype(np.float64)
        if self.rounding == "even":
            return np.asarray(np.rint(quotient))
        return np.asarray(np.trunc(quotient + np.copysign(0.5, quotient)))

    def thresholds(self) -> Array:
        """For each number of steps, the bits of the least float that has more. By bisection."""
        counts = np.arange(_MOST_STEPS + 1)
        below, above = np.zeros_like(counts), np.full_like(counts, _INFINITY)
        with np.errstate(over="ignore"):
            while (above - below > 1).any():
                middle = (below + above) // 2
                has_more = self.steps(middle.astype(np.int32).view(np.float32)) > counts
                below, above = np.where(has_more, below, middle), np.where(has_more, middle, above)
        return above.astype(np.uint32)

    def code_of(self, bits: Expr, thresholds: View) -> Expr:
        limit = int(np.float32(self.scale * _MOST_STEPS).view(np.int32))
        fraction, exponent = math.frexp(1 / self.scale)
        factor = int(math.ldexp(fraction, _FACTOR_BITS))
        widest_shift = _EXPONENT_BIAS + 2 * _FACTOR_BITS - exponent

        def steps_of(magnitude: Expr) -> Expr:
            mantissa = (magnitude << _word(31 - _MANTISSA_BITS)) | _word(2**31)
            shift = tirx.min(_word(widest_shift) - (magnitude >> _word(_MANTISSA_BITS)), _word(31))
            return named(
                ((mantissa >> _word(31 - _FACTOR_BITS)) * _word(factor)) >> shift,
                lambda n: n + (thresholds(n.astype("int64")) <= magnitude).astype("uint32"),
            )

        magnitude, sign = bits & _word(2**31 - 1), tirx.reinterpret("int32", bits) >> 31
        steps = tirx.reinterpret("int32", named(tirx.min(magnitude, _word(limit)), steps_of))
        code = tirx.min(tirx.max((steps ^ sign) - sign + self.zero_point, self.low), self.high)
        return tirx.Select(magnitude > _word(_INFINITY), tirx.const(self.nan, "int32"), code)


def _word(number: int) -> Expr:
    """Unsigned, since TVM widens to 64 bits any signed integer that an index is made from."""
    return tirx.const(number, "uint32")


def quantize_floats(context: Context, node: Node) -> Value:
    """`graph/integer_only/no_fpu.py` makes these nodes."""
    given = dict(node.attributes)
    quantizer = _Quantizer(dtype=dtype_name(given.pop("to")), **given)
    reach = math.ceil(quantizer.scale * _MOST_STEPS)
    if node[0].dtype in ("int32", "int64") and 2 * reach < _LONGEST_INTEGER_TABLE:
        codes = quantizer.steps(np.arange(-reach, reach + 1)) + quantizer.zero_point
        table = codes.clip(quantizer.low, quantizer.high).astype(quantizer.dtype)
        within = Tensor(context, node[0]).clip(-reach, reach)
        return looked_up(context, within.value, Constant(table), -reach)
    x = cast(context, node[0], "float32")
    order = order_of(x)

    def definition(source: View, thresholds: View) -> Any:
        def element(*index: Any) -> Any:
            bits = tirx.reinterpret("uint32", source(*index))
            return named(bits, lambda b: quantizer.code_of(b, thresholds)).astype(quantizer.dtype)

        return define(source.shape, element, "quantize", order)

    thresholds = Constant(quantizer.thresholds())
    return context.emit.kernel("quantize", definition, x, thresholds, order=order)
