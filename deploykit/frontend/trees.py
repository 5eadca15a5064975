"""Reads ONNX's three tree ensembles into one form, in which every branch asks `x <= threshold`."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from deploykit.data.tensors import Array
from deploykit.errors import Unsupported
from deploykit.frontend.ml_attributes import Attributes, class_labels, numbers, sized

ENSEMBLES = ("TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor")
MAX_TARGETS = 2**16

# In the order of TreeEnsemble's codes.
_MODES = tuple(f"BRANCH_{name}" for name in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER"))

Leaf = tuple[tuple[int, float], ...]
"""Pairs of a target and the weight that it gets."""


@dataclass(frozen=True)
class Forest:
    """A link is the number of a branch or, if it is negative, the complement of a leaf's.

    Every branch comes after its children.
    """

    roots: Array
    features: Array
    thresholds: Array
    """Nothing is at most NaN, so a branch with that threshold only tells NaN from numbers."""
    nan_goes_left: Array
    children: Array
    """[branch, 2]: the link to follow if the feature is at most the threshold, and the other."""
    leaves: Sequence[Leaf]
    target_count: int

    @cached_property
    def weighted_targets(self) -> list[int]:
        return sorted({target for leaf in self.leaves for target, weight in leaf if weight})

    def reached(self, rows: Array) -> Array:
        """[row, tree]: the number of the leaf in which each row ends."""
        links = np.tile(self.roots, (len(rows), 1))
        while (walking := np.nonzero(links >= 0))[0].size:
            branches = links[walking]
            values = rows[walking[0], self.features[branches]]
            is_left = values <= self.thresholds[branches]
            is_left |= np.isnan(values) & self.nan_goes_left[branches]
            links[walking] = self.children[branches, np.where(is_left, 0, 1)]
        return ~links


@dataclass(frozen=True)
class _Test:
    """A branch as the file has it."""

    mode: str
    feature: int
    values: Sequence[float]
    nan_is_true: bool
    if_true: int
    if_false: int


def comparison_type(dtype: str) -> str:
    """As in ONNX Runtime, an integer is compared as a float32."""
    return "float64" if dtype == "float64" else "float32"


def read_forest(op_type: str, attributes: Attributes, dtype: str) -> Forest:
    """`dtype` is that of the features. Raises Unsupported unless the trees are sound."""
    if op_type == "TreeEnsemble":
        tests, roots, leaves = _read_by_position(attributes)
    else:
        prefix = "class" if op_type == "TreeEnsembleClassifier" else "target"
        tests, roots, leaves = _read_by_id(attributes, prefix)
    if op_type == "TreeEnsembleClassifier":
        target_count = len(class_labels(attributes))
    else:
        target_count = attributes.get("n_targets", 1)
    if not 1 <= target_count <= MAX_TARGETS:
        raise Unsupported(f"it has {target_count:,} targets, and may have 1 to {MAX_TARGETS:,}")
    if not roots:
        raise Unsupported("it has no trees")
    for target in {target for leaf in leaves for target, _ in leaf}:
        if not 0 <= target < target_count:
            raise Unsupported(f"a leaf has a weight for target {target}, of {target_count}")
    if (least := min((test.feature for test in tests), default=0)) < 0:
        raise Unsupported(f"a branch reads feature {least}")

    branches = _Branches(comparison_type(dtype))
    links: dict[int, int] = {}
    for number in _children_first(tests):
        test = tests[number]
        if_true, if_false = (links.get(link, link) for link in (test.if_true, test.if_false))
        links[number] = branches.add_test(test, if_true, if_false)
    return branches.forest([links.get(root, root) for root in roots], leaves, target_count)


def _read_by_id(attributes: Attributes, prefix: str) -> tuple[list[_Test], list[int], list[Leaf]]:
    """The older form, in which a node is named by its tree and its id, and may be a leaf."""
    modes = attributes.get("nodes_modes", [])
    trees, ids, features, if_true, if_false = (
        sized(attributes, len(modes), f"nodes_{name}", dtype="int64").tolist()
        for name in ("treeids", "nodeids", "featureids", "truenodeids", "falsenodeids")
    )
    values = sized(attributes, len(modes), "nodes_values", "nodes_values_as_tensor").tolist()
    nan_is_true = _nan_flags(attributes, len(modes))

    links: dict[tuple[int, int], int] = {}
    roots: dict[int, int] = {}
    leaf_count = 0
    for tree, node, mode in zip(trees, ids, modes, strict=True):
        if (tree, node) in links:
            raise Unsupported(f"tree {tree} has two nodes with the id {node}")
        links[tree, node] = ~leaf_count if mode == "LEAF" else len(links) - leaf_count
        leaf_count += mode == "LEAF"
        roots.setdefault(tree, links[tree, node])

    def link(tree: int, node: int) -> int:
        if (tree, node) not in links:
            raise Unsupported(f"tree {tree} refers to node {node}, which it does not have")
        return links[tree, node]

    tests = []
    for i, mode in enumerate(modes):
        if mode == "LEAF":
            continue
        if mode not in _MODES[:-1]:
            raise Unsupported(f"node {ids[i]} of tree {trees[i]} has an unknown mode")
        children = link(trees[i], if_true[i]), link(trees[i], if_false[i])
        tests.append(_Test(mode, features[i], [values[i]], nan_is_true[i], *children))

    weights = numbers(attributes, f"{prefix}_weights", f"{prefix}_weights_as_tensor").tolist()
    places = (
        sized(attributes, len(weights), f"{prefix}_{name}", dtype="int64").tolist()
        for name in ("treeids", "nodeids", "ids")
    )
    entries = defaultdict(list)
    for tree, node, target, weight in zip(*places, weights, strict=True):
        # Old exporters gave weights to branches too, which count for nothing.
        entries[link(tree, node)].append((target, weight))
    return tests, list(roots.values()), [tuple(entries[~leaf]) for leaf in range(leaf_count)]


def _read_by_position(attributes: Attributes) -> tuple[list[_Test], list[int], list[Leaf]]:
    """TreeEnsemble, which lists branches and leaves apart."""
    codes = numbers(attributes, "nodes_modes", dtype="int64").tolist()
    features, if_true, true_is_leaf, if_false, false_is_leaf = (
        sized(attributes, len(codes), f"nodes_{name}", dtype="int64").tolist()
        for name in ("featureids", "truenodeids", "trueleafs", "falsenodeids", "falseleafs")
    )
    splits = sized(attributes, len(codes), "nodes_splits").tolist()
    nan_is_true = _nan_flags(attributes, len(codes))
    weights = numbers(attributes, "leaf_weights").tolist()
    targets = sized(attributes, len(weights), "leaf_targetids", dtype="int64").tolist()
    members = iter(numbers(attributes, "membership_values").tolist())

    def link(number: int, is_leaf: int) -> int:
        kind, count = ("leaf", len(weights)) if is_leaf else ("node", len(codes))
        if not 0 <= number < count:
            raise Unsupported(f"it refers to {kind} {number}, of {count}")
        return ~number if is_leaf else number

    tests = []
    for i, code in enumerate(codes):
        if not 0 <= code < len(_MODES):
            raise Unsupported(f"node {i} has the unknown mode {code}")
        values = [splits[i]]
        if _MODES[code] == "BRANCH_MEMBER":
            values = []
            while not math.isnan(member := next(members, math.nan)):
                values.append(member)
        children = link(if_true[i], true_is_leaf[i]), link(if_false[i], false_is_leaf[i])
        tests.append(_Test(_MODES[code], features[i], values, nan_is_true[i], *children))
    roots = [link(root, 0) for root in numbers(attributes, "tree_roots", dtype="int64").tolist()]
    return tests, roots, [(entry,) for entry in zip(targets, weights, strict=True)]


def _nan_flags(attributes: Attributes, count: int) -> list[bool]:
    name = "nodes_missing_value_tracks_true"
    if not attributes.get(name):
        return [False] * count
    return [flag == 1 for flag in sized(attributes, count, name).tolist()]


def _children_first(tests: Sequence[_Test]) -> list[int]:
    """Branches may share a child, as LightGBM's sets of categories do, but not form a cycle."""
    parent_counts = [0] * len(tests)
    for test in tests:
        for child in (test.if_true, test.if_false):
            if child >= 0:
                parent_counts[child] += 1
    ready = [number for number, count in enumerate(parent_counts) if not count]
    order = []
    while ready:
        order.append(ready.pop())
        for child in (tests[order[-1]].if_false, tests[order[-1]].if_true):
            if child >= 0:
                parent_counts[child] -= 1
                if not parent_counts[child]:
                    ready.append(child)
    if len(order) < len(tests):
        raise Unsupported("a tree has a cycle, so a walk through it might never end")
    return order[::-1]


class _Branches:
    """Writes each test as one or more branches. Its methods return the link to the first."""

    def __init__(self, dtype: str) -> None:
        self._type = np.dtype(dtype).type
        self._rows: list[tuple[int, float, bool, int, int]] = []

    def add_test(self, test: _Test, if_true: int, if_false: int) -> int:
        feature, nan_is_true = test.feature, test.nan_is_true
        if test.mode == "BRANCH_NEQ":
            # NaN differs from everything.
            return self._add_set(feature, test.values, False, if_false, if_true)
        if test.mode in ("BRANCH_EQ", "BRANCH_MEMBER"):
            return self._add_set(feature, test.values, nan_is_true, if_true, if_false)
        (value,) = test.values
        is_strict = test.mode in ("BRANCH_LT", "BRANCH_GTE")
        threshold = self._below(value) if is_strict else self._at_most(value)
        if test.mode in ("BRANCH_LEQ", "BRANCH_LT") or math.isnan(value):
            return self._add(feature, threshold, nan_is_true, if_true, if_false)
        return self._add(feature, threshold, not nan_is_true, if_false, if_true)

    def forest(self, roots: Sequence[int], leaves: Sequence[Leaf], target_count: int) -> Forest:
        table = np.array(self._rows, object).reshape(-1, 5)
        return Forest(
            roots=np.array(roots, np.int32),
            features=table[:, 0].astype(np.int64),
            thresholds=table[:, 1].astype(self._type),
            nan_goes_left=table[:, 2].astype(bool),
            children=table[:, 3:].astype(np.int32),
            leaves=leaves,
            target_count=target_count,
        )

    def _add(self, feature: int, threshold: float, nan_is_left: bool, left: int, right: int) -> int:
        self._rows.append((feature, threshold, nan_is_left, left, right))
        return len(self._rows) - 1

    def _add_set(
        self, feature: int, values: Sequence[float], has_nan: bool, inside: int, outside: int
    ) -> int:
        def search(members: Sequence[float]) -> int:
            if not members:
                return outside
            middle = len(members) // 2
            lower, upper = search(members[:middle]), search(members[middle + 1 :])
            at_most = self._add(feature, self._below(members[middle]), False, lower, inside)
            return self._add(feature, members[middle], False, at_most, upper)

        first = search(sorted({value for value in values if self._at_most(value) == value}))
        return self._add(feature, math.nan, True, inside, first) if has_nan else first

    def _at_most(self, value: float) -> float:
        """The largest number of the features' type that is at most `value`."""
        with np.errstate(over="ignore"):
            nearest = float(self._type(value))
        return self._previous(nearest) if nearest > value else nearest

    def _below(self, value: float) -> float:
        at_most = self._at_most(value)
        return self._previous(at_most) if at_most == value else at_most

    def _previous(self, value: float) -> float:
        if value == -math.inf:
            return math.nan
        with np.errstate(over="ignore", under="ignore"):
            return float(np.nextafter(self._type(value), self._type(-math.inf)))
