"""The steps of a weight transform that prepare a quantized layer.

Bundles store calls of them, so what each gives for the same operands must never change.
"""

import numpy as np

from deploykit.data.tensors import Array
from deploykit.errors import InputError

LARGEST_SUM = 2**30 - 1
"""Of products, and of a bias beside them. Both then fit an int32 together."""

_LEAST_QUICK_SHIFT = 33
# A result of up to 256 steps can be a tie only if its multiplier has no larger odd factor.
_LARGEST_TIED_FACTOR = 513
# Beyond this ratio, every sum but 0 saturates.
_LARGEST_RATIO = 2.0**20
# A shift that leaves room in 64 bits for an offset of 2**17 steps.
_LARGEST_SHIFT = 45


def fixed_point(
    weight_scales: Array, bias: Array, input_scale: float, output_scale: float, bits: int
) -> list[Array]:
    """For each column: the bias in units of the sum, a multiplier of `bits`, a shift and an offset.

    `bias` is real, or integers in those units. The offset holds what `LARGEST_SUM` whole units
    cannot, in units of the product.
    """
    if not (np.isfinite(weight_scales).all() and np.isfinite(bias).all()):
        raise InputError("a quantized layer has a scale or a bias that is not finite")
    unit = weight_scales.astype(np.float64) * input_scale
    is_real = bias.dtype.kind == "f"
    bias = bias.astype(np.float64) if is_real else bias * unit
    ratio = np.clip(unit / output_scale, -_LARGEST_RATIO, _LARGEST_RATIO)
    shift = np.clip(bits - np.frexp(ratio)[1], 0, _LARGEST_SHIFT)
    multiplier = np.clip(np.rint(np.ldexp(ratio, shift)), 1 - 2**bits, 2**bits - 1)
    units = np.divide(bias, unit, out=np.zeros_like(unit), where=unit != 0)
    whole = np.clip(np.rint(units), -LARGEST_SUM, LARGEST_SUM)
    rest = bias - whole * unit
    # A bias that was stored as integers is off only by the rounding of its float32 scale.
    rest[np.abs(rest) <= np.abs(bias) * 2.0**-22] = 0
    offset = np.clip(np.rint(np.ldexp(rest / output_scale, shift)), -(2.0**62), 2.0**62)
    return [
        *(each.astype(np.int32) for each in (whole, multiplier, shift)),
        offset.astype(np.int64),
    ]


def panel_columns(columns: int, width: int, groups: int) -> Array:
    """[panel, lane]. The last panel of a group moves back, or repeats the last column."""
    per_group = columns // groups
    starts = np.minimum(np.arange(0, per_group, width), max(0, per_group - width))
    within = np.minimum(starts[:, None] + np.arange(width), per_group - 1)
    return np.concatenate([within + group * per_group for group in range(groups)])


def pack_dot_products(weights: Array, width: int, groups: int, kr: int) -> list[Array]:
    """[depth, column] to [panel, step, lane, kr]. The last step is filled with zeros."""
    padded = np.pad(weights, [(0, -len(weights) % kr), (0, 0)])
    panels = padded[:, panel_columns(weights.shape[1], width, groups)]
    steps = panels.reshape(-1, kr, *panels.shape[1:])
    return [np.ascontiguousarray(steps.transpose(2, 0, 3, 1))]


def pack_rotated(weights: Array, width: int, groups: int) -> list[Array]:
    """For each panel: [two steps of 8, turn, four columns, step, column, 2], and any last step.

    With it, each column's sum of the weights of its second steps. Only stored bundles call it.
    """
    (panels,) = pack_dot_products(weights, width, groups, 8)
    count, steps = panels.shape[:2]
    pairs = panels.reshape(count, steps, width // 4, 4, 4, 2)
    column = np.arange(4)
    turned = np.stack([pairs[:, :, :, column, (column + turn) % 4] for turn in range(4)], 2)
    even = steps - steps % 2
    doubles = turned[:, :even].reshape(count, even // 2, 2, width, 8).transpose(0, 1, 3, 2, 4)
    packed = np.hstack([doubles.reshape(count, -1), turned[:, even:].reshape(count, -1)])
    return [packed, weights[np.arange(len(weights)) // 8 % 2 == 1].sum(0, dtype=np.int32)]


def pair_lanes(size: int) -> Array:
    """[turn, lane]: which of a chunk of 16, 8 or 4 activations each byte of a register meets.

    Each half of the register has two neighbouring lanes for each of four columns.
    """
    half, column, within = np.unravel_index(np.arange(16), (2, 4, 2))
    turns = np.array({16: [0, 2, 3, 1], 8: [0, 1], 4: [0]}[size])
    lanes: Array = size // 2 * half + (2 * (column ^ turns[:, None]) + within) % (size // 2)
    return lanes


def pack_pairs(weights: Array, width: int, groups: int, together: int) -> list[Array]:
    """For each panel: [turn, four columns, lane], in chunks of 16 and then any of 8 and of 4.

    In a chunk of 16, so many turns lie `together` for the same columns. With it comes, for each
    panel and column, the sum of the weights in upper halves.
    """
    padded = np.pad(weights, [(0, -len(weights) % 4), (0, 0)])
    turns, start = [], 0
    for size in (16, 8, 4):
        while start + size <= len(padded):
            turns.append(start + pair_lanes(size))
            start += size
    steps = np.vstack(turns)
    lane_columns = np.arange(16) % 8 // 2
    columns = panel_columns(weights.shape[1], width, groups)
    vectors = columns.reshape(len(columns), 1, -1, 4)[..., lane_columns]
    packed = padded[steps[None, :, None, :], vectors]
    count, whole = len(columns), len(padded) // 16 * 4
    joined = packed[:, :whole].reshape(count, -1, together, width // 4, 16).swapaxes(2, 3)
    parts = joined.reshape(count, -1), packed[:, whole:].reshape(count, -1)
    surplus = padded[np.unique(steps[:, 8:])].sum(axis=0, dtype=np.int32)
    return [np.hstack(parts), surplus[columns]]


def pack_columns(
    *rows: Array, width: int, groups: int, rounding: str, has_offset: int, least_shift: int = 0
) -> list[Array]:
    """Each panel's share of the rows, and then 1 unless 32 bits can requantize all of that panel.

    The rows are the bias, the multipliers, the shifts, the offsets if any, and any others.
    An offset is stored as its lower half and then its upper. NEON's assembly gives its own
    `least_shift`, and gets 31 less each shift.
    """
    bias, multiplier, shift, *others = (row.astype(np.int64) for row in rows)
    # Zero is zero at any shift.
    is_plain = multiplier == 0
    if has_offset:
        is_plain &= others[0] == 0
    shift = np.where(is_plain, _LEAST_QUICK_SHIFT, shift)
    is_slow = shift < (least_shift or _LEAST_QUICK_SHIFT)
    shift = 31 - shift if least_shift else shift
    if rounding in ("away", "even"):
        odd_factor = np.abs(multiplier) // np.maximum(multiplier & -multiplier, 1)
        is_slow |= (multiplier != 0) & (odd_factor <= _LARGEST_TIED_FACTOR)
    if has_offset:
        is_slow |= others[0] != 0
        others[:1] = others[0], others[0] >> 32
    columns = panel_columns(len(bias), width, groups)
    parts = [row[columns] for row in (bias, multiplier, shift, *others)]
    return [np.hstack([*parts, is_slow[columns].any(1, keepdims=True)]).astype(np.int32)]
