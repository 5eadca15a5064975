"""Steps of the weight transform for filters that are all zero, whose results are constants.

Bundles store calls of them, so what each gives for the same operands must never change.
"""

import numpy as np

from deploykit.data.tensors import Array

DENSE = -1
"""In place of the number of live filters: there are too many for skipping the others to pay."""


def sort_filters(weights: Array, zero_points: Array, most: int) -> list[Array]:
    """From [depth, column], an order of the columns. If at most so many are live, those are first.

    With it, for the kernel: their number, and then the same order.
    """
    is_dead = (weights == zero_points).all(axis=0)
    live = int((~is_dead).sum())
    if live > most:
        live, is_dead = DENSE, np.zeros_like(is_dead)
    order = np.argsort(is_dead, kind="stable").astype(np.int64)
    return [order, np.hstack([live, order]).astype(np.int16)]


def requantize_bias(
    *rows: Array, rounding: str, zero_point: int, low: int, high: int
) -> list[Array]:
    """What a dead filter gives, from the bias, the multipliers, the shifts and any offsets."""
    bias, multiplier, shift, *offset = (row.astype(np.int64) for row in rows)
    product = bias * multiplier + sum(offset)
    if rounding == "twice":
        product, shift, rounding = (product + 2**30) >> 31, shift - 31, "away"
    half = (1 << shift) >> 1
    nudges = {"up": half, "away": half - (product < 0), "even": half - 1 + ((product >> shift) & 1)}
    result = (product + np.maximum(nudges[rounding], 0)) >> shift
    return [np.clip(result + zero_point, low, high).astype(np.int32)]
