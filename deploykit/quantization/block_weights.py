"""Rounds a matrix of weights to 4 or 8 bits, with a scale for each block along the sum."""

from dataclasses import dataclass

import numpy as np

from deploykit.data.tensors import Array

BLOCK = 32

# Where a block's largest weight may land, in steps beyond the lowest code. Clipping it a little
# makes the steps finer for the others.
_OVERSHOOTS = (0, -1, -0.5, 0.5, 1)
_DAMPING = 0.01
# The moments take the square of this in memory, and its cube in time.
_DEEPEST_COMPENSATED = 4096


class Moments:
    """Of the rows that a matrix multiplies."""

    def __init__(self, depth: int) -> None:
        self._depth, self._count = depth, 0
        self._powers = np.zeros(depth)
        is_kept = depth <= _DEEPEST_COMPENSATED
        self._products = np.zeros((depth, depth), np.float32) if is_kept else None

    def add(self, operand: Array) -> None:
        rows = operand.reshape(-1, self._depth)
        rows = rows[(np.abs(rows) < 1e15).all(1)]
        self._count += len(rows)
        self._powers += np.square(rows, dtype=np.float64).sum(0)
        if self._products is not None:
            self._products += rows.T @ rows

    def importance(self) -> Array:
        """Of each place along the sum. One that the samples leave at zero still counts a little."""
        return np.asarray(self._powers + _DAMPING * self._powers.mean() + 1e-30)

    def compensation(self) -> Array | None:
        """GPTQ's: each row is how the weights after one make up for its error."""
        if self._products is None:
            return None
        # Few rows say little of how places go together, so that is trusted less.
        moments = self._products.astype(np.float64) * self._count / (self._count + self._depth)
        np.fill_diagonal(moments, self.importance())
        upper = np.linalg.cholesky(np.linalg.inv(moments), upper=True)
        return np.asarray(upper / np.diag(upper)[:, np.newaxis], np.float32)


@dataclass(frozen=True)
class BlockWeights:
    codes: Array
    """[column, block, byte], unsigned around the middle code, the first in the lowest bits."""
    scales: Array
    """[column, block]"""


def rounded(weights: Array, bits: int, moments: Moments | None) -> BlockWeights:
    """From [depth, column]. Without `moments`, each weight goes to the nearest step."""
    (depth, columns), middle = weights.shape, 2 ** (bits - 1)
    importance = moments.importance() if moments else np.ones(depth)
    compensation = moments.compensation() if moments else None
    left = np.array(weights, np.float32, order="C")
    steps = np.zeros((depth + -depth % BLOCK, columns), np.int8)
    scales = []
    for start in range(0, depth, BLOCK):
        end = min(start + BLOCK, depth)
        block = left[start:end]
        scales.append(scale := _best_scale(block, importance[start:end], middle))
        errors = np.empty_like(block)
        for k, row in enumerate(block):
            steps[start + k] = _nearest(row, scale, middle)
            errors[k] = row - steps[start + k] * scale
            if compensation is not None:
                block[k + 1 :] -= np.outer(compensation[start + k, start + k + 1 : end], errors[k])
        if compensation is not None:
            left[end:] -= compensation[start:end, end:].T @ errors
    codes = (steps.T.astype(np.int16) + middle).astype(np.uint8)
    if bits == 4:
        codes = codes[:, 0::2] | codes[:, 1::2] << 4
    return BlockWeights(codes.reshape(columns, len(scales), -1), np.stack(scales, 1))


def _nearest(weights: Array, scale: Array, middle: int) -> Array:
    return np.asarray(np.rint(weights / np.where(scale, scale, 1)).clip(-middle, middle - 1))


def _best_scale(block: Array, importance: Array, middle: int) -> Array:
    """The largest weight gets the negative end, which has one code more."""
    largest = np.take_along_axis(block, np.abs(block).argmax(0)[np.newaxis], 0)[0]
    scales = np.stack([largest / np.float32(-middle - overshoot) for overshoot in _OVERSHOOTS])
    losses = [importance @ np.square(block - _nearest(block, s, middle) * s) for s in scales]
    return np.asarray(np.take_along_axis(scales, np.argmin(losses, 0)[np.newaxis], 0)[0])
