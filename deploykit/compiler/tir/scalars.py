"""Arithmetic on single elements, exactly as IEEE 754 and two's complement define it.

TVM's simplifier takes floats for real numbers, and holds that integers never overflow. It makes 0
of `x * 0`, `x` of `(x + y) - y`, and `y <= x` of `not x < y`. These formulas hide from it whatever
it would get wrong. That costs nothing in the code, but for integers of 64 bits.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import tirx

from deploykit.compiler.tir.stages import named
from deploykit.data.tensors import is_float

Expr = Any

ROUNDER = 1.5 * 2**23
"""Adding it rounds a float32 to an integer, and leaves that integer in the low bits."""


def dtype_of(x: Expr) -> str:
    return str(x.ty)


def number(value: float, like: Expr) -> Expr:
    return tirx.const(value, dtype_of(like))


def bits_of(x: Expr) -> int:
    return 8 * np.dtype(dtype_of(x)).itemsize


def opaque(x: Expr) -> Expr:
    """The same value, of which TVM knows nothing. LLVM sees through it."""
    dtype = dtype_of(x)
    if dtype == "bool":
        return x
    if is_float(dtype):
        return tirx.reinterpret(dtype, tirx.reinterpret(f"uint{bits_of(x)}", x))
    return tirx.bitwise_not(tirx.bitwise_not(x))


def without_overflow(operation: Callable[[Expr, Expr], Expr], a: Expr, b: Expr) -> Expr:
    """For 64-bit integers whose result is known to fit, in one instruction."""
    return opaque(operation(*(opaque(x).astype("int64") for x in (a, b))).astype(dtype_of(a)))


def _wrapping(operation: Callable[[Expr, Expr], Expr], a: Expr, b: Expr) -> Expr:
    """TVM tells LLVM that arithmetic of 32 bits or more never overflows, even unsigned.

    So 32 bits are widened, which LLVM undoes, and 64 bits are computed in parts.
    """
    working = dtype_of(a)
    if bits_of(a) == 64:
        parts = _in_parts(operation, opaque(a).astype("uint64"), opaque(b).astype("uint64"))
        return opaque(parts.astype(working))
    if bits_of(a) == 32:
        working = "uint64" if (working, operation) == ("uint32", tirx.Mul) else "int64"
    return opaque(operation(*(opaque(x).astype(working) for x in (a, b))).astype(dtype_of(a)))


def _in_parts(operation: Callable[[Expr, Expr], Expr], a: Expr, b: Expr) -> Expr:
    """The low 64 bits of the result, by steps that all fit in a uint64."""
    top, rest = number(2**63, a), number(2**63 - 1, a)
    if operation is tirx.Add:
        return tirx.Add(a & rest, b & rest) ^ ((a ^ b) & top)
    if operation is tirx.Sub:
        return tirx.Sub(a | top, b & rest) ^ ((a ^ ~b) & top)
    low, half = number(2**32 - 1, a), number(32, a)
    lows = (a & low) * (b & low)
    middle = ((a >> half) * (b & low) & low) + ((a & low) * (b >> half) & low) + (lows >> half)
    return (middle << half) | (lows & low)


def _hidden_zero(x: Expr) -> Expr:
    return opaque(x) if isinstance(x, tirx.FloatImm) and x.value == 0 else x


def _hidden_least(x: Expr) -> Expr:
    """TVM compares by negating a constant, which for the least int32 overflows."""
    return opaque(x) if isinstance(x, tirx.IntImm) and x.value == -(2**31) else x


def add(a: Expr, b: Expr) -> Expr:
    if is_float(dtype_of(a)):
        return tirx.Add(_hidden_zero(a), _hidden_zero(b))
    return _wrapping(tirx.Add, a, b)


def subtract(a: Expr, b: Expr) -> Expr:
    return tirx.Sub(opaque(a), b) if is_float(dtype_of(a)) else _wrapping(tirx.Sub, a, b)


def multiply(a: Expr, b: Expr) -> Expr:
    if is_float(dtype_of(a)):
        return tirx.Mul(_hidden_zero(a), _hidden_zero(b))
    return _wrapping(tirx.Mul, a, b)


def negative(x: Expr) -> Expr:
    return tirx.Mul(x, number(-1, x)) if is_float(dtype_of(x)) else subtract(number(0, x), x)


def absolute(x: Expr) -> Expr:
    if is_float(dtype_of(x)):
        return tirx.abs(x)
    return tirx.Select(less(x, number(0, x)), negative(x), x)


def sign(x: Expr) -> Expr:
    zero = number(0, x)
    if dtype_of(x).startswith("uint"):
        return tirx.Min(x, number(1, x))
    return tirx.Select(less(zero, x), number(1, x), tirx.Select(less(x, zero), number(-1, x), x))


def divide(a: Expr, b: Expr) -> Expr:
    """An integer quotient is rounded towards zero. Its divisor must not be zero."""
    if is_float(dtype_of(a)):
        return tirx.Div(_hidden_zero(a), _hidden_zero(b))
    if dtype_of(a).startswith("uint"):
        return tirx.Div(a, b)
    # The least integer over -1 traps on x86.
    is_minus_one = equal(b, number(-1, b))
    quotient = tirx.Div(opaque(a), tirx.Select(is_minus_one, number(1, b), b))
    return tirx.Select(is_minus_one, negative(a), quotient)


def truncated_remainder(a: Expr, b: Expr) -> Expr:
    """Has the sign of the dividend."""
    if is_float(dtype_of(a)):
        return libm("fmod", a, b)
    if dtype_of(a).startswith("uint"):
        return tirx.Mod(a, b)
    return tirx.Mod(opaque(a), tirx.Select(equal(b, number(-1, b)), number(1, b), b))


def floored_remainder(a: Expr, b: Expr) -> Expr:
    """Has the sign of the divisor."""
    rest, zero = truncated_remainder(a, b), number(0, a)
    opposed = tirx.Or(
        tirx.And(less(rest, zero), less(zero, b)), tirx.And(less(zero, rest), less(b, zero))
    )
    adjusted = tirx.Select(opposed, add(rest, b), rest)
    if not is_float(dtype_of(a)):
        return adjusted
    return tirx.Select(equal(rest, zero), libm("copysign", zero, b), adjusted)


def less(a: Expr, b: Expr) -> Expr:
    return tirx.LT(opaque(a), _hidden_least(b))


def less_or_equal(a: Expr, b: Expr) -> Expr:
    return tirx.LE(opaque(a), _hidden_least(b))


def equal(a: Expr, b: Expr) -> Expr:
    if dtype_of(a) == "bool":
        return logical_not(tirx.bitwise_xor(a, b))
    return tirx.EQ(opaque(a), _hidden_least(b))


def logical_not(x: Expr) -> Expr:
    return tirx.bitwise_xor(x, tirx.const(True))


def is_nan(x: Expr) -> Expr:
    return tirx.isnan(x)


def maximum(a: Expr, b: Expr) -> Expr:
    """NaN if either is."""
    return _extreme(a, b, lambda kept, other: less(other, kept), tirx.Max)


def minimum(a: Expr, b: Expr) -> Expr:
    """NaN if either is."""
    return _extreme(a, b, less, tirx.Min)


def _extreme(
    a: Expr, b: Expr, beats: Callable[[Expr, Expr], Expr], of_integers: Callable[[Expr, Expr], Expr]
) -> Expr:
    if not is_float(dtype_of(a)):
        return of_integers(a, b)
    for bound, x in ((a, b), (b, a)):
        if isinstance(bound, tirx.FloatImm) and not math.isnan(bound.value):
            return tirx.Select(beats(bound, x), bound, x)
    return tirx.Select(tirx.Or(beats(a, b), is_nan(a)), a, b)


def shift(x: Expr, amount: Expr, left: bool) -> Expr:
    """A shift by the width or more is undefined to LLVM, and moves every bit out for ONNX."""
    most, zero = number(bits_of(x) - 1, x), number(0, x)
    beyond = tirx.Or(less(most, amount), less(amount, zero))
    amount = opaque(tirx.Select(beyond, most, amount))
    if left:
        return tirx.Select(beyond, zero, opaque(tirx.shift_left(opaque(x), amount)))
    shifted = tirx.shift_right(opaque(x), amount)
    return shifted if dtype_of(x).startswith("int") else tirx.Select(beyond, zero, shifted)


def cast(x: Expr, dtype: str) -> Expr:
    source = dtype_of(x)
    if dtype == source:
        return x
    if dtype == "bool":
        wide = x.astype("float32") if source in ("float16", "bfloat16") else x
        return logical_not(equal(wide, number(0, wide)))
    if dtype == "bfloat16":
        return tirx.Cast(dtype, named(x.astype("float32"), _rounded_to_bfloat16))
    if is_float(dtype) or source == "bool":
        return tirx.Cast(dtype, x)
    if not is_float(source):
        return opaque(tirx.Cast(dtype, opaque(x)))
    if dtype == "int64":
        # x86's answer where ONNX defines none. The test also stops LLVM for mips64 from storing
        # all eight bytes when the result is then narrowed to four.
        wide = x if source == "float64" else x.astype("float32")
        fits = less(tirx.abs(wide), number(2.0**63, wide))
        return tirx.Select(fits, tirx.Cast(dtype, wide), tirx.const(-(2**63), dtype))
    if dtype in ("int32", "uint64"):
        return tirx.Cast(dtype, x)
    # A float that is out of range then wraps around, as it does in ONNX Runtime.
    return cast(cast(x, "int64" if dtype == "uint32" else "int32"), dtype)


def _rounded_to_bfloat16(x: Expr) -> Expr:
    """TVM rounds only what a kernel stores as its result, and then makes numbers of some NaNs."""

    def to_nearest_even(bits: Expr) -> Expr:
        odd = (bits >> number(16, bits)) & number(1, bits)
        return (bits + odd + number(0x7FFF, bits)) & number(0xFFFF0000, bits)

    plain = tirx.reinterpret("uint32", tirx.Select(is_nan(x), number(math.nan, x), x))
    return tirx.reinterpret("float32", named(plain, to_nearest_even))


def quantize(x: Expr, zero_point: Expr, dtype: str) -> Expr:
    """The nearest integer to a float32, plus the zero point, saturated. NaN gives the lowest."""
    limits, zero = np.iinfo(dtype), zero_point.astype("int32")
    low, high = ((int(limit) - zero).astype("float32") for limit in (limits.min, limits.max))

    def at_most(value: Expr) -> Expr:
        return tirx.Select(less(value, high), value, high)

    clamped = named(named(x, lambda value: tirx.Select(less(low, value), value, low)), at_most)
    return cast(tirx.reinterpret("int32", clamped + ROUNDER) + zero, dtype)


def libm(name: str, *arguments: Expr) -> Expr:
    """Calls the C function for the arguments' type."""
    dtype = dtype_of(arguments[0])
    return tirx.call_pure_extern(dtype, f"{name}f" if dtype == "float32" else name, *arguments)


def sort_key(x: Expr, nan_is_largest: bool) -> Expr:
    """An integer that is ordered as `x` is. Unlike floats, keys can all be compared."""
    if not is_float(dtype_of(x)):
        return x
    bits = tirx.reinterpret(f"int{bits_of(x)}", x)
    largest = 2 ** (bits_of(x) - 1) - 1
    magnitude = tirx.bitwise_and(bits, number(largest, bits))
    key = tirx.Select(bits < 0, number(0, bits) - magnitude, magnitude)
    # TVM makes no vector of an isnan.
    infinity = np.array(np.inf, dtype_of(x)).view(dtype_of(bits))
    is_no_number = magnitude > number(int(infinity), bits)
    return tirx.Select(is_no_number, number(largest if nan_is_largest else -largest, bits), key)


def from_sort_key(key: Expr, dtype: str) -> Expr:
    if not is_float(dtype):
        return key
    magnitude = tirx.reinterpret(dtype, absolute(key))
    return tirx.Select(key < 0, negative(magnitude), magnitude)
