"""Finds 32-bit arithmetic for the sum of two quantized bytes, by trying it on every pair."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from deploykit.data.tensors import Array

# How far from the nearest each multiplier may be.
_NUDGES = sorted(itertools.product(range(-3, 4), repeat=2), key=lambda pair: math.hypot(*pair))
_SHIFTS = range(8, 31)


@dataclass(frozen=True)
class WeightedSum:
    """`(a * multipliers[0] + b * multipliers[1] + offset) / 2**shift`, which cannot overflow."""

    multipliers: tuple[int, ...]
    offset: int
    shift: int


def every_pair(dtypes: Sequence[str]) -> list[Array]:
    """A column and a row, which broadcast."""
    first, second = (np.arange(np.iinfo(d).min, np.iinfo(d).max + 1) for d in dtypes)
    return [first[:, None], second[None, :]]


def nearest_sum(ratios: Sequence[float], zero_points: Sequence[int]) -> WeightedSum | None:
    """None if the ratios are too large for 32 bits."""
    largest_steps = 256 * sum(map(abs, ratios)) + 2
    shift = min(31 - math.frexp(largest_steps)[1], _SHIFTS[-1])
    if shift not in _SHIFTS:
        return None
    multipliers = tuple(round(math.ldexp(ratio, shift)) for ratio in ratios)
    offset = -sum(m * zero for m, zero in zip(multipliers, zero_points, strict=True))
    return WeightedSum(multipliers, offset, shift)


def fitted_sum(
    nearest: WeightedSum,
    pairs: Sequence[Array],
    allowed: tuple[Array, Array],
    limits: tuple[int, int],
) -> WeightedSum | None:
    """One that, rounded down and kept within `limits`, is within `allowed` for every pair.

    `allowed` has the least and the greatest result. They and `limits` count from the zero point.
    """
    least, greatest = allowed
    has_floor, has_ceiling = least > limits[0], greatest < limits[1]
    floors, ceilings = least << nearest.shift, ((greatest + 1) << nearest.shift) - 1
    one_step = 1 << nearest.shift
    for nudges in _NUDGES:
        first, second = (m + nudge for m, nudge in zip(nearest.multipliers, nudges, strict=True))
        sums = pairs[0] * first + pairs[1] * second
        low = (floors - sums).max(where=has_floor, initial=nearest.offset)
        high = (ceilings - sums).min(where=has_ceiling, initial=nearest.offset + one_step)
        if low <= high:
            return WeightedSum((first, second), int(low + high) // 2, nearest.shift)
    return None
