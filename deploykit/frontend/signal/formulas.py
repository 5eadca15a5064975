"""The arithmetic of each step on single numbers, which is TFLite Micro's to the bit.

A kernel applies a formula in its loops, and `definitions.py` applies it to whole tensors.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from deploykit.data.tensors import Array

SNR_BITS = 12
_GAIN_OUTPUT_BITS = 6
_LOG_BITS, _LOG_SEGMENT_BITS = 16, 7
_LN_2 = 45426
_ONE = 32767
"""In the FFT."""


class Integer(ABC):
    """A number in a formula. Nothing may overflow, so a C type's limit is written as `wrapped`.

    It has 32 bits if it comes from an int16, or was wrapped to a signed type. Otherwise it has 64.
    """

    @abstractmethod
    def apply(self, operator: str, other: Self | int) -> Self:
        """`operator` is the name of a function in Python's module of that name."""

    @abstractmethod
    def if_less(self, other: Self | int, then: Self | int, otherwise: Self | int) -> Self: ...

    @abstractmethod
    def wrapped(self, dtype: str) -> Self: ...

    @abstractmethod
    def bit_length(self) -> Self:
        """Of a uint32."""

    @abstractmethod
    def entry(self) -> Self:
        """Of the operator's table, at this index."""

    @abstractmethod
    def nearest_root(self) -> Self:
        """The square root of these bits as a uint64."""

    def __add__(self, other: Self | int) -> Self:
        return self.apply("add", other)

    def __sub__(self, other: Self | int) -> Self:
        return self.apply("sub", other)

    def __mul__(self, other: Self | int) -> Self:
        return self.apply("mul", other)

    def __lshift__(self, bits: Self | int) -> Self:
        return self.apply("lshift", bits)

    def __rshift__(self, bits: Self | int) -> Self:
        return self.apply("rshift", bits)

    def low_bits(self, count: int) -> Self:
        return self - ((self >> count) << count)

    def at_most(self, limit: Self | int) -> Self:
        return self.if_less(limit, self, limit)

    def at_least(self, limit: Self | int) -> Self:
        return self.if_less(limit, limit, self)


def _rounded(x: Integer, bits: int) -> Integer:
    return (x + (1 << (bits - 1))) >> bits


def window(x: Integer, coefficient: Integer, shift: int) -> Integer:
    return ((x * coefficient) >> shift).at_least(-(2**15)).at_most(2**15 - 1)


def headroom(peak: Integer, is_operator: int) -> Integer:
    """By how many bits samples with that peak are shifted left. The operator leaves silence."""
    peak = peak.if_less(1, -1, peak) if is_operator else peak
    return (peak.wrapped("uint32").bit_length() * -1 + 15).at_least(0)


def scale_up(x: Integer, bits: Integer) -> Integer:
    return (x << bits).wrapped("int16")


def energy(real: Integer, imag: Integer) -> Integer:
    return (real * real).wrapped("uint32") + (imag * imag).wrapped("uint32")


def square_root(x: Integer, bits: Integer) -> Integer:
    """That of a number which fits 32 bits fits 16."""
    root, upper = x.nearest_root(), (x >> 32).wrapped("uint32")
    return upper.if_less(1, root.at_most(2**16 - 1), root.at_most(2**32 - 1)) >> bits.low_bits(5)


def next_noise(
    x: Integer,
    noise: Integer,
    smoothing: Integer,
    keeping: Integer,
    smoothing_bits: int,
    bits: int,
    clamps: int,
) -> Integer:
    scaled = (x << smoothing_bits).wrapped("uint32")
    estimate = ((scaled * smoothing + noise * keeping) >> bits).wrapped("uint32")
    return estimate.at_most(scaled) if clamps else estimate


def subtract_noise(
    x: Integer, noise: Integer, smoothing_bits: int, bits: int, remaining: int
) -> Integer:
    scaled = (x << smoothing_bits).wrapped("uint32")
    floor = ((x * remaining) >> bits).wrapped("uint32")
    return ((scaled - noise.at_most(scaled)) >> smoothing_bits).at_least(floor)


def pcan(x: Integer, noise: Integer, snr_shift: int) -> Integer:
    """Per-channel gain control. The table has a parabola for each octave of the noise."""
    octave = noise.bit_length()
    place = (octave * 4 - 6).at_least(0)
    fraction = ((noise << 11) >> octave).wrapped("int16").low_bits(10)
    slope = (((place + 2).entry() * fraction) >> 5) + (place + 1).entry() * 32
    curve = (_rounded(slope * fraction, 15) + place.entry()).wrapped("int16")
    gain = noise.if_less(3, noise.at_most(2).entry(), curve)
    # A negative gain is taken for a uint32, which is 2**32 more.
    excess = gain.if_less(0, (x << (32 - snr_shift)).wrapped("uint32"), 0)
    snr = (((x * gain) >> snr_shift) + excess).wrapped("uint32")
    small = snr.at_most(2 << SNR_BITS).wrapped("int16")
    squared = (small * small) >> (2 + 2 * SNR_BITS - _GAIN_OUTPUT_BITS)
    straight = (snr >> (SNR_BITS - _GAIN_OUTPUT_BITS)) - (1 << _GAIN_OUTPUT_BITS)
    return snr.if_less(2 << SNR_BITS, squared, straight)


def log_table() -> list[int]:
    """How far log2(1 + x) lies above x, at the start of each segment."""
    starts = np.linspace(0, 1, 2**_LOG_SEGMENT_BITS + 1)
    return [round(2**_LOG_BITS * (math.log2(1 + x) - x)) for x in starts]


def logarithm(x: Integer, correction_bits: int, scale: int) -> Integer:
    x = (x << correction_bits).wrapped("uint32").at_least(1)
    whole = x.bit_length() - 1
    fraction = ((x << _LOG_BITS) >> whole).wrapped("int32") - 2**_LOG_BITS
    segment_bits = _LOG_BITS - _LOG_SEGMENT_BITS
    segment = fraction >> segment_bits
    start, end = segment.entry(), (segment + 1).entry()
    rise = ((end - start) * fraction.low_bits(segment_bits)) >> _LOG_BITS
    log2 = ((whole << _LOG_BITS) + fraction + start + rise).wrapped("uint32")
    natural = _rounded(log2 * _LN_2, _LOG_BITS)
    scaled: Integer = (natural * scale + 2 ** (_LOG_BITS - 1)).wrapped("uint32") >> _LOG_BITS
    return scaled.at_most(2**15 - 1)


ELEMENTWISE: dict[str, Callable[..., Integer]] = {
    "SignalWindow": window,
    "SignalScaleUp": scale_up,
    "SignalEnergy": energy,
    "SignalSquareRoot": square_root,
    "SignalSubtractNoise": subtract_noise,
    "SignalPcan": pcan,
    "SignalLog": logarithm,
}
"""Their operands are matrices that broadcast."""

HEADROOM, FFT, FILTER_BANK, NOISE = "SignalHeadroom", "SignalFft", "SignalFilterBank", "SignalNoise"


def settings_among(attributes: dict[str, Any]) -> dict[str, int]:
    """Those that a formula takes. The others are the result's type and shape, and the table."""
    return {k: number for k, number in attributes.items() if k not in ("to", "shape", "table")}


class Complex(NamedTuple):
    real: Integer
    imag: Integer

    def plus(self, other: "Complex") -> "Complex":
        return Complex(self.real + other.real, self.imag + other.imag)

    def minus(self, other: "Complex") -> "Complex":
        return Complex(self.real - other.real, self.imag - other.imag)

    def times(self, other: "Complex") -> "Complex":
        real = self.real * other.real - self.imag * other.imag
        imag = self.real * other.imag + self.imag * other.real
        return Complex(_rounded(real, 15), _rounded(imag, 15))

    def over(self, divisor: int) -> "Complex":
        return Complex(*(_rounded(part * (_ONE // divisor), 15) for part in self))

    def wrapped(self) -> "Complex":
        return Complex(*(part.wrapped("int16") for part in self))


class FftPlan:
    """KISS FFT's, in 16 bits: a real signal is transformed as a complex one of half its length.

    Each pass works in place, and joins `radix` neighbouring transforms of `length` points.
    """

    def __init__(self, samples: int) -> None:
        self.points = samples // 2
        fours, twos = divmod(self.points.bit_length() - 1, 2)
        radices = [2] * twos + [4] * fours
        self.passes = [(radix, math.prod(radices[:k])) for k, radix in enumerate(radices)]
        self.order: Array = np.arange(self.points).reshape(radices).T.ravel()
        """Which point of the signal the first pass finds in each place."""
        self.twiddles = _on_circle(np.arange(self.points) / self.points)
        self.unmixing = _on_circle(np.arange(self.points // 2 + 1) / samples + 0.25)


def _on_circle(turns: Array) -> Array:
    angles = -2 * np.pi * turns
    points = np.stack([np.cos(angles), np.sin(angles)], 1)
    return np.asarray(np.floor(0.5 + _ONE * points), np.int16)


def butterfly(terms: Sequence[Complex], twiddles: Sequence[Complex]) -> list[Complex]:
    """Of two or four terms, with a twiddle factor for each but the first."""
    a, *others = (term.over(len(terms)) for term in terms)
    others = [term.times(factor) for term, factor in zip(others, twiddles, strict=True)]
    if len(terms) == 2:
        return [a.plus(others[0]).wrapped(), a.minus(others[0]).wrapped()]
    b, c, d = others
    even, odd, near, far = a.plus(c), b.plus(d), a.minus(c), b.minus(d)
    first = Complex(near.real + far.imag, near.imag - far.real)
    third = Complex(near.real - far.imag, near.imag + far.real)
    return [each.wrapped() for each in (even.plus(odd), first, even.minus(odd), third)]


def ends_of_spectrum(first: Complex) -> tuple[Integer, Integer]:
    """The lowest bin and the highest, which are real."""
    real, imag = first.over(2)
    return real + imag, real - imag


def unmixed(point: Complex, mirror: Complex, twiddle: Complex) -> tuple[Complex, Complex]:
    """The bins at those two places."""
    a, b = point.over(2), Complex(mirror.real, (mirror.imag * -1).wrapped("int16")).over(2)
    even, odd = a.plus(b), a.minus(b).times(twiddle).wrapped()
    low = Complex((even.real + odd.real) >> 1, (even.imag + odd.imag) >> 1)
    return low, Complex((even.real - odd.real) >> 1, (odd.imag - even.imag) >> 1)
