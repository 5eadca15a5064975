"""exp, erf, tanh and others in plain arithmetic, because a call to libm cannot be vectorised.

Each is within a few units in the last place of float32. The polynomials are close to minimax, and
are listed from the constant term up.
"""

import functools
import math
from collections.abc import Callable, Sequence

import tvm
import tvm_ffi
from tvm import tirx

from deploykit.compiler.tir.scalars import ROUNDER
from deploykit.compiler.tir.stages import Expr, named

# (exp(r) - 1 - r) / r^2, for |r| <= ln(2) / 2.
_EXP = (0.5, 0.16666578, 0.041666556, 0.008363173, 0.0013926176)
# (tanh(x) / x - 1) / x^2, in x^2, for |x| <= 0.625.
_TANH = (-0.33333328, 0.1333277, -0.053850908, 0.02099718, -0.006096714)
# log2(erfc(x)) / x, for x from 0 to 4, fitted for the least relative error of erf.
_LOG2_ERFC = (
    *(-1.627907, -0.9184471, -0.14828515, 0.027672285, 0.0001392231, -0.002295884),
    *(0.0008443213, -0.00014803173, 1.06627795e-5),
)
# (2^r - 1) / r, for |r| <= 1 / 2.
_EXP2 = (0.6931472, 0.24022649, 0.055503674, 0.009618311, 0.0013387386, 0.00015382042)
# 2 atanh(s) / s, in s^2, for |s| <= 0.172: the start of its series.
_ATANH = (2, 2 / 3, 2 / 5, 2 / 7, 2 / 9)
_BITS_OF_ROOT_HALF = 0x3F3504F3
# In two parts, the first so short that its product with an exponent is exact.
_LN_2 = (0.693359375, -2.12194440e-4)
# Below this, exp gives zero: x86 takes a hundred cycles to make a denormal number.
_EXP_LOWEST, _EXP_HIGHEST = -86.6, 89.0


def approximated(statement: Expr) -> Expr:
    def visit(call: Expr) -> Expr:
        name = getattr(call.op, "name", "").rpartition(".")[2]
        if name == "call_pure_extern":
            name = call.args[0].value.removesuffix("f")
        function = _FUNCTIONS.get(name)
        return named(call.args[-1], function) if function and str(call.ty) == "float32" else call

    return tvm_ffi.structural_map(statement, (tvm.ir.Call, visit))


def _number(value: float) -> Expr:
    return tirx.const(value, "float32")


def _polynomial(coefficients: Sequence[float], x: Expr) -> Expr:
    terms = map(_number, reversed(coefficients))
    return named(x, lambda x: functools.reduce(lambda total, term: total * x + term, terms))


def _exp_in_range(x: Expr) -> Expr:
    def scaled(rounded: Expr) -> Expr:
        # Half the power of two, since the whole may overflow where the result does not.
        half_scale = tirx.reinterpret("float32", (tirx.reinterpret("int32", rounded) + 126) << 23)
        rest = named(rounded - ROUNDER, lambda n: n * -_LN_2[1] + (n * -_LN_2[0] + x))
        return _polynomial([2, 2, *(2 * c for c in _EXP)], rest) * half_scale

    return named(x * 1.44269504 + ROUNDER, scaled)


def _at_most(x: Expr, limit: float) -> Expr:
    """Unlike a minimum, it keeps a NaN."""
    return tirx.Select(x > limit, _number(limit), x)


def _exp(x: Expr) -> Expr:
    clamped = tirx.Select(x < _EXP_LOWEST, _number(0), _at_most(x, _EXP_HIGHEST))
    return tirx.Select(x < _EXP_LOWEST, _number(0), named(clamped, _exp_in_range))


def _expm1(x: Expr) -> Expr:
    near_zero = _polynomial([1, *_EXP], x) * x
    return tirx.Select(tirx.abs(x) < math.log(2) / 2, near_zero, _exp(x) - 1.0)


def _log1p(x: Expr) -> Expr:
    """With 1 + x as m times 2 to the e, and m near 1, the logarithm of m is 2 atanh(s)."""

    def of_sum(total: Expr) -> Expr:
        bits = tirx.reinterpret("int32", total)

        def with_exponent(e: Expr) -> Expr:
            mantissa = tirx.reinterpret("float32", bits - (e << 23))
            # Where e is 0, x is m - 1 without the rounding of the sum.
            ratio = named(tirx.Select(tirx.EQ(e, 0), x, mantissa - 1.0), lambda f: f / (f + 2.0))
            series = named(ratio, lambda s: _polynomial(_ATANH, s * s) * s)
            return e.astype("float32") * math.log(2) + series

        inside = named((bits - _BITS_OF_ROOT_HALF) >> 23, with_exponent)
        below = tirx.Select(total < 0.0, _number(math.nan), _number(-math.inf))
        tiny = tirx.Select(tirx.abs(x) < 2.0**-25, x, inside)
        return tirx.Select(total <= 0.0, below, tirx.Select(x < math.inf, tiny, x))

    return named(x + 1.0, of_sum)


def _tanh(x: Expr) -> Expr:
    def choose(size: Expr) -> Expr:
        large = 1.0 - 2.0 / (named(_at_most(size, 10) * 2.0, _exp_in_range) + 1.0)
        signed = named(large, lambda y: tirx.Select(x < 0.0, _number(0) - y, y))
        return tirx.Select(size < 0.625, _polynomial([1, *_TANH], x * x) * x, signed)

    return named(tirx.abs(x), choose)


def _one_minus_exp2(t: Expr) -> Expr:
    """As (1 - 2^n) - 2^n (2^r - 1) with n the nearest integer, which keeps its precision near 0."""

    def scaled(rounded: Expr) -> Expr:
        power = tirx.reinterpret("float32", (tirx.reinterpret("int32", rounded) + 127) << 23)
        rest = named(rounded - ROUNDER, lambda n: t - n)
        gain = named(rest, lambda r: _polynomial([-c for c in _EXP2], r) * r)
        return named(power, lambda p: gain * p + named(1.0 - p, lambda whole: whole))

    return named(t + ROUNDER, scaled)


def _erf(x: Expr) -> Expr:
    exponent = named(_at_most(tirx.abs(x), 4), lambda size: _polynomial(_LOG2_ERFC, size) * size)
    magnitude = tirx.reinterpret("uint32", named(exponent, _one_minus_exp2))
    sign = tirx.reinterpret("uint32", x) & tirx.const(2**31, "uint32")
    return tirx.reinterpret("float32", magnitude | sign)


def _round(x: Expr) -> Expr:
    """Exact. Larger numbers are whole already."""

    def choose(size: Expr) -> Expr:
        # Named, or TVM would cancel the two constants.
        whole = named(
            named(size + 2.0**23, lambda y: y - 2.0**23),
            lambda y: tirx.Select(x < 0.0, y * -1.0, y),
        )
        return tirx.Select(size < 2.0**23, whole, x)

    return named(tirx.abs(x), choose)


_FUNCTIONS: dict[str, Callable[[Expr], Expr]] = {
    "erf": _erf,
    "exp": _exp,
    "expm1": _expm1,
    "log1p": _log1p,
    "nearbyint": _round,
    "sigmoid": lambda x: 1.0 / (named(_number(0) - x, _exp) + 1.0),
    "tanh": _tanh,
}
