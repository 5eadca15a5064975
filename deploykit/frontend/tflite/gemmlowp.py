"""The fixed-point functions of gemmlowp, whose last bits LiteRT's results depend on.

Functions of one 8-bit or 16-bit value are computed here, for tables. The others go into the graph.
"""

import math
from dataclasses import dataclass

import numpy as np

from deploykit.data.tensors import Array
from deploykit.frontend.tflite.builder import Value
from deploykit.frontend.tflite.fixed_point import high_product, lookup, requantize, shift_right

# The first guess of Newton's division, 48/17 - 32/17 * d, with 2 integer bits.
GUESS_OFFSET, GUESS_SLOPE = round(48 / 17 * 2**29), round(-32 / 17 * 2**29)
SUM_BITS = 12
"""The integer bits of a sum of exponentials."""
POWERS_OF_TWO = (1 << np.arange(31)).astype(np.int32)


@dataclass(frozen=True)
class FixedPoint:
    """Arithmetic on numbers of so many bits, held in arrays of int64."""

    bits: int

    @property
    def one(self) -> int:
        return int(2 ** (self.bits - 1) - 1)

    def product(self, a: Array | int, b: Array | int) -> Array:
        return self._saturated((a * b + 2 ** (self.bits - 2)) >> (self.bits - 1))

    def exp(self, x: Array, integer_bits: int) -> Array:
        """Of numbers that are not positive."""
        fraction_bits = self.bits - 1 - integer_bits
        quarter = 1 << (fraction_bits - 2)
        within_quarter = (x & (quarter - 1)) - quarter
        result = self._exp_of_last_quarter(self._saturated(within_quarter << integer_bits))
        quarters = within_quarter - x
        for exponent in range(-2, min(integer_bits, 5)):
            factor = self._constant(round(math.exp(-(2.0**exponent)) * 2**31))
            has_bit = quarters & (1 << (fraction_bits + exponent)) != 0
            result = np.where(has_bit, self.product(result, factor), result)
        if integer_bits > 5:
            result = np.where(x < -32 * 2**fraction_bits, 0, result)
        return np.where(x == 0, self.one, result)

    def logistic(self, x: Array, integer_bits: int) -> Array:
        of_positive = self._saturated(self._two_over_one_plus(self.exp(-abs(x), integer_bits)) << 1)
        return np.select(
            [x > 0, x < 0], [of_positive, self.one - of_positive], 2 ** (self.bits - 2)
        )

    def tanh(self, x: Array, integer_bits: int) -> Array:
        quotient = self._two_over_one_plus(self.exp(-abs(x), integer_bits + 1))
        return np.asarray(np.sign(x) * self._saturated((quotient - 2 ** (self.bits - 3)) << 2))

    def _exp_of_last_quarter(self, a: Array) -> Array:
        """Taylor's series around -1/8."""
        at_centre = self._constant(round(math.exp(-1 / 8) * 2**31))
        third = self._constant(round(2**31 / 3))
        x = a + 2 ** (self.bits - 4)
        square = self.product(x, x)
        cube, fourth = self.product(square, x), self.product(square, square)
        rest = rounding_shift(self.product(rounding_shift(fourth, 2) + cube, third) + square, 1)
        return self._saturated(at_centre + self.product(at_centre, x + rest))

    def _two_over_one_plus(self, a: Array) -> Array:
        """With 2 integer bits."""
        half = (a + self.one + 1) >> 1
        x = self._constant(GUESS_OFFSET) + self.product(half, self._constant(GUESS_SLOPE))
        for _ in range(3):
            error = 2 ** (self.bits - 3) - self.product(half, x)
            x = x + self._saturated(self.product(x, error) << 2)
        return x

    def _constant(self, in_32_bits: int) -> int:
        return int(rounding_shift(np.array(in_32_bits), 32 - self.bits))

    def _saturated(self, x: Array | int) -> Array:
        return np.asarray(np.clip(x, -self.one - 1, self.one))


def rounding_shift(x: Array, bits: int) -> Array:
    """With ties away from zero."""
    return np.asarray(np.sign(x) * ((abs(x) + (1 << bits >> 1)) >> bits))


def bit_length(x: Value) -> Value:
    """Of an int32 that is not negative."""
    return (x.unsqueeze(-1) >= POWERS_OF_TWO).cast("int32").reduce("Sum", [-1], keep=False)


def power_of_two(exponent: Value) -> Value:
    return lookup(exponent.clip(0, 30), POWERS_OF_TWO, 0)


def shift_left(x: Value, bits: int) -> Value:
    """It saturates."""
    return requantize(x, 2**bits, 0, "up")


def reciprocal(x: Value) -> tuple[Value, Value]:
    """For a positive int32 with n bits: 2**(n - 1) / x with 31 fractional bits, and n."""
    length = bit_length(x)
    return _half_over(x * power_of_two(31 - length)), length


def _half_over(half: Value) -> Value:
    """1 / (2 * half), for a number from 0.5 to 1."""
    guess = high_product(half, GUESS_SLOPE) + GUESS_OFFSET
    for _ in range(3):
        error = 2**29 - high_product(half, guess)
        guess = guess + shift_left(high_product(guess, error), 2)
    return shift_left(guess, 1)


def logarithm(x: Value, integer_bits: int) -> Value:
    """Of a number from 1 up. The result has 5 integer bits.

    The number is split into a power of sqrt(2) and a rest, for which there is a rational function.
    """

    def fraction(real: float) -> int:
        return round(real * 2**31)

    root, sqrt_half = 2**0.25, fraction(0.5**0.5)
    headrooms = 31 - bit_length(x), 31 - bit_length(high_product(x, sqrt_half))
    first = shift_left(high_product(x * power_of_two(headrooms[0]), sqrt_half), 1)
    rest = first.apply("Min", requantize(x, power_of_two(headrooms[1]), 0, "up"))
    quarters = (4 * (integer_bits - headrooms[0]) - 3).apply(
        "Max", 4 * (integer_bits - headrooms[1]) - 1
    )
    mean = requantize(rest.cast("int64") + fraction(1 / root), 1, 1, "up")
    offset = (rest - fraction(1 / root)) * 2
    square = high_product(offset, offset)
    cubic = high_product(high_product(offset, square), fraction(11 / 240 * root))
    factor = offset + fraction(2 / root - root) + high_product(square, fraction(root / 20))
    excess = high_product(mean, factor) + high_product(offset, fraction(root / 4))
    inverse = _half_over(shift_right(excess.cast("int64") + (2**31 - 1), 1))
    of_rest = high_product(shift_right(high_product(offset, rest) + cubic, 6), inverse)
    return shift_left(high_product(quarters * 2**23, fraction(math.log(2))) + of_rest, 1)


def times_inverse_root(x: Value, square: Value, exponent: int = 0) -> Value:
    """`x * 2**exponent / sqrt(square)`, for int32."""
    # Pairs of bits are added or dropped until it has 28 or 29.
    pairs = (bit_length(square) + 2) / 2 - 15
    normal = square * power_of_two(pairs * -2) / power_of_two(pairs * 2)
    half = requantize(normal / 2, 1, 1, "away")
    root = x.builder.constant(2**28, "int32")
    for step in range(5):
        cube = shift_left(high_product(high_product(root, root), root), 6) if step else root
        root = shift_left(high_product(root, 2**28 + 2**27) - high_product(half, cube), 3)
    root = high_product(root, round(2**30.5))
    right = pairs + 11
    is_tiny = square < 2
    multiplier = is_tiny.select(2**31 - 1, root * power_of_two(-right))
    shift = is_tiny.select(0, right.apply("Max", 0)) - exponent
    return requantize(x * power_of_two(-shift), multiplier, shift.apply("Max", 0) + 31, "twice")
