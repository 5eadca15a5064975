"""Winograd's algorithms along one axis, in whole numbers, and the bounds that keep them exact.

Each is Toom-Cook at a few points. Its fractions are cleared from the transform of the sums, whose
results are `scale` times too large. Inputs and filters are transformed into 16 bits, and all that
follows is modulo 2**32. There the odd part of the scale has an inverse, and each factor of 2 costs
one bit of the result.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from deploykit.data.tensors import Array

Transform = Callable[..., list[Any]]
"""Of anything that can be added, subtracted and multiplied by an int."""

TAPS = 3
LARGEST_INPUT = 128
"""Bytes are taken as int8, and their zero point joins the bias."""


@dataclass(frozen=True)
class Algorithm:
    name: str
    outputs: int
    scale: int
    of_inputs: Transform = field(repr=False)
    of_filter: Transform = field(repr=False)
    of_sums: Transform = field(repr=False)
    stride: int = 1

    @property
    def points(self) -> int:
        """As many as the inputs that it reads."""
        return (self.outputs - 1) * self.stride + TAPS

    @functools.cached_property
    def input_matrix(self) -> Array:
        return _matrix(self.of_inputs, self.points)

    @functools.cached_property
    def filter_matrix(self) -> Array:
        return _matrix(self.of_filter, TAPS)

    @functools.cached_property
    def sum_matrix(self) -> Array:
        return _matrix(self.of_sums, self.points)

    @functools.cached_property
    def terms(self) -> list[int]:
        """In all the results of each transform, as a measure of its work."""
        matrices = self.input_matrix, self.filter_matrix, self.sum_matrix
        return [int(np.count_nonzero(matrix)) for matrix in matrices]

    @property
    def lost_bits(self) -> int:
        """Along both axes."""
        return 2 * ((self.scale & -self.scale).bit_length() - 1)

    @property
    def inverse(self) -> int:
        """Of the rest of the scale along both axes, modulo 2**32."""
        return pow(self.scale**2 >> self.lost_bits, -1, 2**32)

    def is_exact(self, channels: int, largest_weight: int) -> bool:
        """For every input, and all weights of up to that magnitude."""
        largest_sum = TAPS**2 * channels * LARGEST_INPUT * largest_weight
        return (
            _gain(self.input_matrix) * LARGEST_INPUT < 2**15
            and _gain(self.filter_matrix) * largest_weight < 2**15
            and largest_sum << self.lost_bits < 2**31
        )


def _matrix(transform: Transform, operands: int) -> Array:
    return np.array(transform(*np.eye(operands, dtype=np.int32)))


def _gain(matrix: Array) -> int:
    """The most by which it multiplies a magnitude, along both axes."""
    return int(np.abs(matrix).sum(axis=1).max()) ** 2


# Neighbouring points share terms, so the order is: 0, infinity, 1, -1, and any others.


def _inputs_2(d0: Any, d1: Any, d2: Any, d3: Any) -> list[Any]:
    return [d0 - d2, d3 - d1, d1 + d2, d2 - d1]


def _filter_2(g0: Any, g1: Any, g2: Any) -> list[Any]:
    return [g0, g2, g0 + g2 + g1, g0 + g2 - g1]


def _sums_2(zero: Any, infinity: Any, one: Any, minus_one: Any) -> list[Any]:
    return [one + minus_one + zero * 2, one - minus_one + infinity * 2]


def _inputs_3(d0: Any, d1: Any, d2: Any, d3: Any, d4: Any) -> list[Any]:
    odd, step = d3 - d1, d2 - d1
    return [(d0 - d2) * 2 + odd, d4 - d2 - odd * 2, d1 + d2 - odd, step * 3 - odd, odd]


def _filter_3(g0: Any, g1: Any, g2: Any) -> list[Any]:
    return [*_filter_2(g0, g1, g2), g0 + g2 * 4 + g1 * 2]


def _sums_3(zero: Any, infinity: Any, one: Any, minus_one: Any, two: Any) -> list[Any]:
    even = one * 3 + minus_one
    return [even + two + zero * 3, one * 3 - minus_one + two * 2, even + two * 4 + infinity * 6]


def _inputs_4(d0: Any, d1: Any, d2: Any, d3: Any, d4: Any, d5: Any) -> list[Any]:
    even, odd = d4 - d2, (d3 - d1) * 2
    far_even, far_odd = d4 - d2 * 4, d3 - d1 * 4
    ends = [(d0 - d2) * 4 + even, d5 - d3 - odd * 2]
    return [*ends, far_even + far_odd, far_even - far_odd, even + odd, even - odd]


def _filter_4(g0: Any, g1: Any, g2: Any) -> list[Any]:
    return [*_filter_3(g0, g1, g2), g0 + g2 * 4 - g1 * 2]


def _sums_4(
    zero: Any, infinity: Any, one: Any, minus_one: Any, two: Any, minus_two: Any
) -> list[Any]:
    even, odd = one + minus_one, one - minus_one
    far_even, far_odd = two + minus_two, two - minus_two
    return [
        far_even - even * 4 + zero * 6,
        (far_odd - odd * 2) * 2,
        (far_even - even) * 4,
        (far_odd * 2 - odd + infinity * 6) * 4,
    ]


def _inputs_4_deep(d0: Any, d1: Any, d2: Any, d3: Any, d4: Any, d5: Any) -> list[Any]:
    even, odd, step = d4 - d2, d3 - d1, d3 - d2
    two, minus_half = even * 2 + odd, even - odd * 2
    return [
        (d0 - d2 + even) * 2 - odd * 3,
        (d5 - d3 - odd) * 2 - even * 3,
        two + odd - (d2 + d3) * 3,
        even * 2 - odd * 2 - step * 3,
        two,
        minus_half,
    ]


def _filter_4_deep(g0: Any, g1: Any, g2: Any) -> list[Any]:
    *_, one, minus_one = near = _filter_2(g0, g1, g2)
    return [*near, (one + g2) * 2 - g0, (minus_one + g0) * 2 - g2]


def _sums_4_deep(
    zero: Any, infinity: Any, one: Any, minus_one: Any, two: Any, minus_half: Any
) -> list[Any]:
    even, odd = (minus_one + one) * 5, (minus_one - one) * 5
    return [
        zero * 15 + odd + two - minus_half * 8,
        two * 2 - even + minus_half * 4,
        two * 4 + odd - minus_half * 2,
        two * 8 - even + minus_half + infinity * 15,
    ]


# With a stride of 2, the outer taps are a filter of two over the even inputs. The middle tap
# multiplies each odd input as it is.


def _strided_inputs(of_even: Transform) -> Transform:
    return lambda *inputs: [*of_even(*inputs[::2]), *inputs[1::2]]


def _strided_filter_3(g0: Any, g1: Any, g2: Any) -> list[Any]:
    return [g0, g2, g0 + g2, g0 - g2, g1, g1, g1]


def _strided_sums_3(zero: Any, infinity: Any, one: Any, minus_one: Any, *middle: Any) -> list[Any]:
    even, odd = one + minus_one, one - minus_one
    return [even + (zero + middle[0]) * 2, odd + middle[1] * 2, even + (infinity + middle[2]) * 2]


def _strided_filter_4(g0: Any, g1: Any, g2: Any) -> list[Any]:
    return [g0, g2, g0 + g2, g0 - g2, g0 + g2 * 2, g1, g1, g1, g1]


def _strided_sums_4(
    zero: Any, infinity: Any, one: Any, minus_one: Any, two: Any, *middle: Any
) -> list[Any]:
    even, odd = one * 3 + minus_one, one * 3 - minus_one
    return [
        even + two + (zero + middle[0] * 2) * 3,
        odd + two * 2 + middle[1] * 6,
        even + two * 4 + middle[2] * 6,
        odd + two * 8 + (infinity + middle[3]) * 6,
    ]


ALGORITHMS = (
    Algorithm("F(2x2, 3x3)", 2, 2, _inputs_2, _filter_2, _sums_2),
    Algorithm("F(3x3, 3x3)", 3, 6, _inputs_3, _filter_3, _sums_3),
    # With 2 and -2, it loses six bits, and so takes up to 227 channels.
    Algorithm("F(4x4, 3x3)", 4, 24, _inputs_4, _filter_4, _sums_4),
    # With 2 and -1/2, it loses only two, but its transforms are longer.
    Algorithm("deep F(4x4, 3x3)", 4, 30, _inputs_4_deep, _filter_4_deep, _sums_4_deep),
    Algorithm(
        "strided F(3x3, 3x3)",
        3,
        2,
        _strided_inputs(_inputs_2),
        _strided_filter_3,
        _strided_sums_3,
        2,
    ),
    Algorithm(
        "strided F(4x4, 3x3)",
        4,
        6,
        _strided_inputs(_inputs_3),
        _strided_filter_4,
        _strided_sums_4,
        2,
    ),
)
