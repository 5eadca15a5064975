"""The range of each float value of a model in each sample, and the samples that stand out."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from deploykit.data.tensors import Array, Tensors
from deploykit.frontend.traits import PRODUCTS

Range = tuple[float, float]
Watch = Callable[[Sequence[str]], Iterable[Tensors]]
"""Gives those values for each sample that calibrates."""

# Up to about this ratio 16 bits hold both rare values and ordinary ones, so none need be given up.
_STRAY_RATIO = 200
_STRAY_SHARE = 0.02
_FEWEST_TO_TELL = 8
_MANY_VALUES, _LARGEST_FEW, _MOST_MARGIN = 20_000, 5, 0.25
_NOTABLE_EXCESS = 0.1
_BEYOND_SHARE = 0.1


class Survey:
    """Rows are samples, by their numbers, and columns are values."""

    def __init__(
        self, names: Sequence[str], numbers: Sequence[int], steps: Iterable[Tensors]
    ) -> None:
        self._columns = {name: column for column, name in enumerate(names)}
        self._rows = {number: row for row, number in enumerate(numbers)}
        self._lows, self._highs = np.zeros((2, len(numbers), len(names)), np.float32)
        self.shapes: dict[str, tuple[int, ...]] = {}
        """In the first sample."""
        for row, values in enumerate(steps):
            self.shapes = self.shapes or {name: values[name].shape for name in names}
            self._lows[row] = [values[name].min(initial=np.inf) for name in names]
            self._highs[row] = [values[name].max(initial=-np.inf) for name in names]

    def ranges(self, numbers: Sequence[int]) -> dict[str, Range]:
        """Min-max calibration. Every range holds zero.

        A small tensor has shown few values, so the next may well lie beyond them. Its range grows
        by the gap between its largest few, which is nothing where the data has a hard limit.
        """
        lows, highs = self._extremes(numbers)
        sizes = np.array([math.prod(self.shapes[name]) for name in self._columns])
        # The columns are each value's greatest, and then the negative of each one's least.
        ends = np.sort(np.hstack([highs, -lows]).astype(np.float64).clip(0), axis=0)
        reach, is_small = ends[-1], np.tile(sizes * len(numbers) < _MANY_VALUES, 2)
        with np.errstate(invalid="ignore"):
            margins = np.minimum(reach - ends[-_LARGEST_FEW:][0], _MOST_MARGIN * reach)
        high, low = np.split(np.where(is_small & np.isfinite(reach), reach + margins, reach), 2)
        return dict(
            zip(self._columns, zip((-low).tolist(), high.tolist(), strict=True), strict=True)
        )

    def strays(self, model: onnx.ModelProto) -> list[int]:
        """The few samples that make a product's values hundreds of times larger than all others do.

        A large input that the model copes with, or that has smaller ones leading up to it, is real.
        """
        found = np.zeros(len(self._rows), bool)
        if len(found) < _FEWEST_TO_TELL:
            return []
        most = max(1, int(_STRAY_SHARE * len(found)))
        for node in model.graph.node:
            operands = [name for name in node.input[:2] if name in self._columns]
            if node.op_type in PRODUCTS and operands and node.output[0] in self._columns:
                results = self._sizes(node.output[0])
                found |= _above_gap(results, _STRAY_RATIO, most)
                for name in operands:
                    is_far = _above_gap(self._sizes(name), _STRAY_RATIO, most)
                    found |= is_far & _above_gap(results, 2, most)
        return [number for number, row in self._rows.items() if found[row]]

    def beyond(self, numbers: Sequence[int], calibrated: Sequence[int]) -> list[int]:
        """The few of those samples that the others' ranges would clip the most."""
        low, high = np.array(list(self.ranges(calibrated).values())).T
        lows, highs = self._extremes(numbers)
        with np.errstate(all="ignore"):
            excess = np.maximum(low - lows, highs - high) / (high - low)
        worst = np.nan_to_num(excess, nan=0).max(1)
        order = np.argsort(-worst, kind="stable")[: int(_BEYOND_SHARE * len(numbers))]
        return sorted(numbers[row] for row in order if worst[row] > _NOTABLE_EXCESS)

    def do_products_vary(self, model: onnx.ModelProto, numbers: Sequence[int]) -> bool:
        """Whether those samples make any difference to any product. True if it has none."""
        results = [node.output[0] for node in model.graph.node if node.op_type in PRODUCTS]
        columns = [self._columns[name] for name in results if name in self._columns]
        ends = np.hstack([each[:, columns] for each in self._extremes(numbers)])
        return not columns or not np.allclose(ends, ends[0], rtol=1e-6, atol=0)

    def _extremes(self, numbers: Sequence[int]) -> tuple[Array, Array]:
        rows = [self._rows[number] for number in numbers]
        return self._lows[rows], self._highs[rows]

    def _sizes(self, name: str) -> Array:
        column = self._columns[name]
        sizes = np.maximum(-self._lows[:, column], self._highs[:, column])
        return np.asarray(np.nan_to_num(sizes.astype(np.float64), nan=1e39, posinf=1e39).clip(0))


def _above_gap(sizes: Array, ratio: float, most: int) -> Array:
    """Which are among the `most` largest, and `ratio` times the largest of the rest or more."""
    ordered = np.sort(sizes)[::-1]
    for count in range(most, 0, -1):
        if ordered[count - 1] >= ratio * ordered[count] > 0:
            return np.asarray(sizes > ordered[count])
    return np.zeros(len(sizes), bool)


@dataclass(frozen=True)
class Channels:
    """What calibration saw along axis 1 of a value."""

    rank: int
    sizes: Array
    """The largest magnitude of each."""


def channels_seen(names: Sequence[str], steps: Iterable[Tensors]) -> dict[str, Channels]:
    """Of those values that are finite, and laid out as a convolution's operand is."""
    found: dict[str, Channels] = {}
    for number, values in enumerate(steps):
        for name in list(found) if number else names:
            array, earlier = values[name], found.pop(name, None)
            if array.ndim < 3 or not array.size:
                continue
            rows = array.swapaxes(0, 1).reshape(array.shape[1], -1)
            sizes = np.maximum(rows.max(1), -rows.min(1)).astype(np.float64)
            if earlier and (earlier.rank, len(earlier.sizes)) != (array.ndim, len(sizes)):
                continue
            if np.isfinite(sizes).all():
                found[name] = Channels(
                    array.ndim, np.maximum(sizes, earlier.sizes if earlier else 0)
                )
    return found
