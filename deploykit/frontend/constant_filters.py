"""A step of the weight transform for filters that training has all but switched off.

Their scales are so small that their biases outgrow 32 bits, which would send a whole panel through
64-bit arithmetic. Bundles store calls of the step, so what it gives must never change.
"""

import numpy as np

from deploykit.data.tensors import Array

# Just over an eighth, so that no result is a tie.
_MULTIPLIER, _SHIFT, _UNITS_PER_STEP = 2**30 + 1, 33, 8
# With it, a result that is nearly a tie is left as it is.
_MARGIN = 1e-3


def settle_filters(
    filters: Array,
    zero_points: Array,
    bias: Array,
    multiplier: Array,
    shift: Array,
    offset: Array,
    low: int,
    high: int,
) -> list[Array]:
    """The operands but the zero points, with the same results when those are rounded to nearest.

    A column with an offset, whose result no input can change, gets a filter of zeros and a bias
    that gives that result. `low` and `high` bound the results, less their zero point.
    """
    taps = filters.reshape(-1, filters.shape[-1]).astype(np.int16)
    reach = 255.0 * np.abs(taps - zero_points.astype(np.int16)).sum(axis=0, dtype=np.int64)
    scale = np.ldexp(1.0, -shift)
    centre = (bias * multiplier.astype(np.float64) + offset) * scale
    size = (np.abs(bias * multiplier.astype(np.float64)) + np.abs(offset)) * scale
    spread = reach * np.abs(multiplier) * scale + _MARGIN + size * 2.0**-48
    least, most = (np.clip(np.rint(centre + sign * spread), low, high) for sign in (-1, 1))
    is_settled = (offset != 0) & (least == most)
    settled = [zero_points, least * _UNITS_PER_STEP, _MULTIPLIER, _SHIFT, 0]
    given = [filters, bias, multiplier, shift, offset]
    return [
        np.where(is_settled, new, old).astype(old.dtype)
        for new, old in zip(settled, given, strict=True)
    ]
