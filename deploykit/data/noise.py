"""Descriptions of how far rounding can move a tensor. Bundles record them."""

from dataclasses import dataclass

import numpy as np

from deploykit.data.tensors import Array, Noise

# With fewer rows than this, a channel's mean says no more than its elements do.
_FEWEST_ROWS = 4


@dataclass(frozen=True)
class ChannelNoise(Noise):
    drift: tuple[float, ...] = ()
    """For each of `channel_means`, the most that rounding moved one. Older bundles lack it."""


@dataclass(frozen=True)
class Exact:
    values: Array
    """Computed in float64, and rounded once."""
    allowance: Array
    """How far rounding can take each element from that."""


def channel_means(values: Array) -> list[Array]:
    """The mean of each channel, for each axis that channels may be on: the second and the last."""
    axes = sorted({1, values.ndim - 1}) if values.ndim > 1 else []
    return [
        np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1).mean(1)
        for axis in axes
        if values.shape[axis] > 1 and values.size >= _FEWEST_ROWS * values.shape[axis]
    ]
