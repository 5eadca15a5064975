"""What the integers of a quantized input or output stand for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from deploykit.data.tensors import Array


@dataclass(frozen=True)
class Quantization:
    """An integer means (integer - zero point) * scale. Several of either run along `axis`."""

    scales: tuple[float, ...]
    """Empty if the model states only a zero point, as MatMulInteger does."""
    zero_points: tuple[int, ...]
    dtype: str
    axis: int = 0

    def zeros(self, shape: tuple[int, ...]) -> Array:
        """The integers that mean 0."""
        return np.full(shape, self._along_axis(self.zero_points, len(shape)), self.dtype)

    def dequantized(self, array: Array) -> Array:
        steps = array.astype(np.float32) - self._along_axis(self.zero_points, array.ndim)
        return np.asarray(steps * self._along_axis(self.scales, array.ndim))

    def quantized(self, array: Array) -> Array:
        steps = np.rint(array.astype(np.float32) / self._along_axis(self.scales, array.ndim))
        integers = steps + self._along_axis(self.zero_points, array.ndim)
        limits = np.iinfo(self.dtype)
        return np.asarray(np.clip(integers, limits.min, limits.max), self.dtype)

    def _along_axis(self, values: tuple[float, ...], rank: int) -> Array:
        if len(values) == 1:
            return np.array(values[0], np.float32)
        later_axes = rank - 1 - self.axis % rank
        return np.array(values, np.float32).reshape(-1, *[1] * later_axes)


Ends = Mapping[str, Sequence[Quantization]]
"""By the name of an input or output. One whose parts are quantized apart has several."""
