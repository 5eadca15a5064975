"""A step of the weight transform that lets a kernel add several products in a narrow integer.

Such a sum cannot overflow if its weights' magnitudes add up to no more than a limit. Few sets of
real weights exceed that. What they have in excess is taken out and listed, and the kernel adds
those products one by one. Bundles store calls of the step, so what it gives must never change.
"""

import numpy as np

from deploykit.data.tensors import Array
from deploykit.frontend.quantized_weights import panel_columns

UNBOUNDED = -1
"""In place of a list's length: it had no room, so the panel's weights are as they were given."""
LANE_SHIFT, STEP_SHIFT = 8, 14
"""An entry holds a signed byte, above that its lane of the panel, and above that its step."""
_MOST_STEPS = 2 ** (31 - STEP_SHIFT)


def split_excess(weights: Array, count: int, spacing: int, limit: int) -> tuple[Array, Array]:
    """Signed [depth, column] as two terms: one whose sets keep within `limit`, and the rest.

    A set is `count` weights of a column, `spacing` apart. The largest give way first, so that
    few of them change.
    """
    depth, columns = weights.shape
    padded = np.pad(weights.astype(np.int32), [(0, -depth % (count * spacing)), (0, 0)])
    sets = padded.reshape(-1, count, spacing, columns)
    order = np.argsort(np.abs(sets), axis=1, kind="stable")
    rising = np.take_along_axis(np.abs(sets), order, axis=1)
    kept = np.diff(np.minimum(rising.cumsum(axis=1), limit), axis=1, prepend=0)
    magnitudes = np.empty_like(sets)
    np.put_along_axis(magnitudes, order, kept, axis=1)
    bounded = (np.sign(sets) * magnitudes).reshape(-1, columns)[:depth].astype(weights.dtype)
    return bounded, weights - bounded


def bound_sums(
    weights: Array, width: int, groups: int, count: int, spacing: int, limit: int, room: int
) -> list[Array]:
    """From int8 [depth, column], the weights as [depth, panel * lane] and each panel's list.

    A list is its length and then `room` entries, in the order of their steps. Spare ones are 0.
    """
    columns = panel_columns(weights.shape[1], width, groups)
    bounded, excess = split_excess(weights, count, spacing, limit)
    panels, lists = bounded[:, columns], np.zeros((len(columns), 1 + room), np.int32)
    for panel, own in enumerate(columns):
        steps, lanes = np.nonzero(excess[:, own])
        if len(steps) > room or (steps >= _MOST_STEPS).any():
            panels[:, panel], lists[panel, 0] = weights[:, own], UNBOUNDED
            continue
        values = excess[steps, own[lanes]].astype(np.int32) & 0xFF
        lists[panel, 0] = len(steps)
        lists[panel, 1 : 1 + len(steps)] = steps << STEP_SHIFT | lanes << LANE_SHIFT | values
    return [panels.reshape(len(weights), -1), lists]
