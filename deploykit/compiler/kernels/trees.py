"""Walks a forest that is stored as tables. Integers alone choose each leaf.

Floats of one sign are ordered as their bits are, so a feature becomes an integer key, once for each
row. A branch is four integers: the key to read, the threshold's key, and two links.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from tvm import tirx

from deploykit.compiler.building.context import Context
from deploykit.compiler.building.values import Constant, Value
from deploykit.compiler.kernels.scores import Scoring, scoring_kernel
from deploykit.compiler.tir import dims, loops, scalars
from deploykit.compiler.tir.loops import load, sequence, store
from deploykit.data.tensors import Array
from deploykit.frontend.trees import Forest, Leaf

# How weights are joined in a table and on the device, and the weight that changes nothing.
_AGGREGATES: dict[str, tuple[Callable[..., Any], Callable[..., Any], float]] = {
    "SUM": (np.add, scalars.add, 0),
    "MIN": (np.minimum, scalars.minimum, math.inf),
    "MAX": (np.maximum, scalars.maximum, -math.inf),
}
# Each step of a walk waits for two loads. A CPU that is big enough to have vectors overlaps those
# of several trees. Any other does best with the fewest instructions, one tree at a time.
_TREES_AT_ONCE = 8
_WORK_PER_TREE = 32


def walk_forest(
    context: Context, rows: Value, forest: Forest, aggregate: str, how: Scoring
) -> list[Value]:
    """Joins the weights of each row's leaves in the order of the trees, and scores the row."""
    join_ahead, join, neutral = _AGGREGATES[aggregate]
    dtype, key_type = rows.dtype, rows.dtype.replace("float", "int")
    leaf_numbers, leaf_targets, leaf_weights = _leaf_tables(forest, join_ahead, neutral, dtype)
    tables = [
        _renumbered(forest.roots, leaf_numbers).astype(key_type),
        *_branch_tables(forest, leaf_numbers, key_type),
        leaf_weights,
    ]
    if leaf_targets is not None:
        tables.append(leaf_targets)
    group = _TREES_AT_ONCE if context.backend.routine_lanes("float32") > 1 else 1
    groups, rest = divmod(len(forest.roots), group)

    def fill(buffers: Sequence[Any], row: Any, scores: Any) -> loops.Stmt:
        data, roots, columns, branches, weights, targets = buffers[:6]
        key_count = dims.plain(columns.shape[0])
        keys_declaration, keys = loops.scratch(key_count, key_type)
        links_declaration, links = loops.scratch(group, key_type)

        def make_key(i: Any) -> loops.Stmt:
            value = load(data, row, load(columns, i, 0).astype("int64"))
            return store(keys, [i], _key_of(value, key_type, load(columns, i, 1) > 0))

        def step(lane: int, may_have_ended: bool) -> loops.Stmt:
            link = load(links, lane)
            # All ones at a leaf. Of a Select, LLVM would make a branch that no CPU can predict.
            ended = tirx.shift_right(link, scalars.number(scalars.bits_of(link) - 1, link))
            branch = (link & ~ended if may_have_ended else link).astype("int64")
            key = load(keys, load(branches, branch, 0).astype("int64"))
            child = load(branches, branch, 2 + (key > load(branches, branch, 1)).astype("int64"))
            return store(
                links, [lane], child ^ ((child ^ link) & ended) if may_have_ended else child
            )

        def add_leaf(lane: int) -> loops.Stmt:
            leaf = tirx.bitwise_not(load(links, lane)).astype("int64")

            def add(k: Any) -> loops.Stmt:
                target = k if leaf_targets is None else load(targets, leaf, k).astype("int64")
                return store(scores, [target], join(load(scores, target), load(weights, leaf, k)))

            return loops.loop(leaf_weights.shape[1], add)

        def walk(first: Any, count: int) -> loops.Stmt:
            lanes = range(count)
            starts = [store(links, [k], load(roots, first + k)) for k in lanes]
            all_links = functools.reduce(tirx.bitwise_and, (load(links, k) for k in lanes))
            descent = loops.as_long_as(all_links >= 0, *(step(k, count > 1) for k in lanes))
            return sequence([*starts, descent, *map(add_leaf, lanes)])

        parts = [
            keys_declaration,
            links_declaration,
            loops.loop(key_count, make_key),
            loops.loop(
                forest.target_count, lambda k: store(scores, [k], tirx.const(neutral, dtype))
            ),
        ]
        if groups:
            parts.append(loops.loop(groups, lambda i: walk(i * group, group)))
        if rest:
            parts.append(walk(groups * group, rest))
        return sequence(parts)

    if neutral:
        how = replace(how, unset=neutral)
    operands, work = [rows, *map(Constant, tables)], len(forest.roots) * _WORK_PER_TREE
    return scoring_kernel(context, "trees", operands, fill, work, how)


def _key_of(value: Any, key_type: str, nan_is_least: Any) -> Any:
    """As `scalars.sort_key`, without even a comparison of floats, which may be a library call."""
    bits, largest = tirx.reinterpret(key_type, value), int(np.iinfo(key_type).max)
    infinity = int(np.array(math.inf, scalars.dtype_of(value)).view(key_type))
    magnitude = tirx.bitwise_and(bits, scalars.number(largest, bits))
    of_nan = tirx.Select(nan_is_least, *(scalars.number(n, bits) for n in (-largest, largest)))
    of_number = tirx.Select(bits < 0, scalars.number(0, bits) - magnitude, magnitude)
    return tirx.Select(magnitude > scalars.number(infinity, bits), of_nan, of_number)


def _branch_tables(forest: Forest, leaf_numbers: Array, key_type: str) -> tuple[Array, Array]:
    """What each key is made of, a feature and whether its NaN goes left; and the branches."""
    if not len(forest.features):
        return np.zeros((1, 2), np.int32), np.zeros((1, 4), key_type)
    pairs = np.column_stack([forest.features, forest.nan_goes_left])
    columns, key_numbers = np.unique(pairs, axis=0, return_inverse=True)
    magnitudes = np.abs(forest.thresholds).view(key_type)
    thresholds = np.where(forest.thresholds < 0, -magnitudes, magnitudes)
    thresholds[np.isnan(forest.thresholds)] = -np.iinfo(key_type).max
    children = _renumbered(forest.children, leaf_numbers)
    branches = np.column_stack([key_numbers.ravel(), thresholds, children])
    return columns.astype(np.int32), branches.astype(key_type)


def _renumbered(links: Array, leaf_numbers: Array) -> Array:
    return np.where(links < 0, ~leaf_numbers[np.maximum(~links, 0)], links)


def _leaf_tables(
    forest: Forest, join: Callable[..., Any], neutral: float, dtype: str
) -> tuple[Array, Array | None, Array]:
    """Each leaf's row in the tables, which equal leaves share; their targets; their weights.

    Where it is smaller, there is a weight for every target, and no table of targets.
    """
    rows: dict[Leaf, int] = {}
    kept = (tuple(entry for entry in leaf if entry[1] != neutral) for leaf in forest.leaves)
    leaf_numbers = np.array([rows.setdefault(leaf, len(rows)) for leaf in kept], np.int32)
    width = max(1, *map(len, rows))
    if 2 * width > forest.target_count:
        return leaf_numbers, None, _dense(list(rows), forest.target_count, join, neutral, dtype)
    targets = np.zeros((len(rows), width), np.int32)
    weights = np.full((len(rows), width), neutral, dtype)
    for row, leaf in enumerate(rows):
        for k, (target, weight) in enumerate(leaf):
            targets[row, k], weights[row, k] = target, weight
    return leaf_numbers, targets, weights


def _dense(
    leaves: Sequence[Leaf], count: int, join: Callable[..., Any], neutral: float, dtype: str
) -> Array:
    weights = np.full((len(leaves), count), neutral, dtype)
    for row, leaf in enumerate(leaves):
        for target, weight in leaf:
            weights[row, target] = join(weights[row, target], weight)
    return weights
