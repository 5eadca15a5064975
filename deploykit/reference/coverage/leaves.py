"""Makes rows of features that end in chosen leaves of a forest."""

import math
from collections.abc import Sequence

import numpy as np

from deploykit.data.tensors import Array
from deploykit.frontend.trees import Forest
from deploykit.reference.coverage.inversion import Columns

_Path = list[tuple[int, bool]]
"""Branches, and whether each is left on its left."""


class LeafSampler:
    def __init__(self, forest: Forest, random: np.random.Generator) -> None:
        self._forest, self._random = forest, random
        self._parents: dict[int, list[tuple[int, bool]]] = {}
        for branch, children in enumerate(forest.children.tolist()):
            for child, is_left in zip(children, (True, False), strict=True):
                self._parents.setdefault(child, []).append((branch, is_left))
        self._thresholds: dict[int, Array] = {}
        order = np.argsort(forest.features, kind="stable")
        features, starts = np.unique(forest.features[order], return_index=True)
        for feature, part in zip(features.tolist(), np.split(order, starts[1:]), strict=False):
            values = forest.thresholds[part].astype(np.float64)
            # Exporters write the largest float where only NaN is to go the other way.
            values = values[np.abs(values) < np.finfo(np.float32).max]
            self._thresholds[feature] = np.sort(values) if len(values) else np.zeros(1)

    def rows_for(self, leaves: Sequence[int], on_edges: bool) -> Columns:
        """A row for each leaf. With `on_edges`, some lie on a threshold or just past it."""
        columns = {feature: self._typical(feature, len(leaves)) for feature in self._thresholds}
        for row, leaf in enumerate(leaves):
            by_feature: dict[int, _Path] = {}
            for branch, is_left in self._path_to(leaf):
                by_feature.setdefault(int(self._forest.features[branch]), []).append(
                    (branch, is_left)
                )
            for feature, path in by_feature.items():
                columns[feature][row] = self._within(feature, path, columns[feature][row], on_edges)
        return columns

    def _typical(self, feature: int, count: int) -> Array:
        """Thresholds lie where the training data did."""
        near = self._random.choice(self._thresholds[feature], count)
        return np.asarray(near + self._random.standard_normal(count) * self._spread(feature) / 4)

    def _spread(self, feature: int) -> float:
        thresholds = self._thresholds[feature]
        return float(thresholds[-1] - thresholds[0]) or float(abs(thresholds[0])) or 1.0

    def _path_to(self, leaf: int) -> _Path:
        path, link = [], ~leaf
        while parents := self._parents.get(link):
            path.append(parents[self._random.integers(len(parents)) if parents[1:] else 0])
            link = path[-1][0]
        return path

    def _within(self, feature: int, path: _Path, usual: float, on_edges: bool) -> float:
        """A value of the feature that follows the path: NaN if no number does."""
        low, high = -math.inf, math.inf
        for branch, is_left in path:
            threshold = float(self._forest.thresholds[branch])
            if is_left:
                high = -math.inf if math.isnan(threshold) else min(high, threshold)
            elif not math.isnan(threshold):
                low = max(low, threshold)
        kind = self._forest.thresholds.dtype.type
        largest = float(np.finfo(np.float32).max)
        if low >= min(high, largest) or high < -largest:
            return math.nan
        edges = [high] if high < largest else []
        # The number after 0 is a denormal, which some CPUs take for 0 outside of trees.
        if low > -largest and low:
            edges.append(float(np.nextafter(kind(low), kind(math.inf))))
        if on_edges and edges and self._random.random() < 0.5:
            return edges[self._random.integers(len(edges))]
        if low < usual <= high:
            return usual
        reach = self._spread(feature)
        if low <= -largest:
            low = high - reach
        elif high >= largest:
            high = low + 2 * reach
        return high - (high - low) * self._random.random()
