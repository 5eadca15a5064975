"""Cuts a product into tasks, of which each thread takes an equal run.

Tasks that share columns each fetch those weights, and tasks that share rows each stage them. A
board with one core pays for that too, so an even split is bought only where it is cheap.
"""

import itertools
from dataclasses import dataclass

_SHARES = (1, 2, 4, 8)
# What the time on so many threads counts for, beside that on one.
_THREADS = {4: 0.2, 8: 0.02}
_MOST_EXTRA_BLOCKS = 8
# Threads then differ by less than their caches make them.
_ENOUGH_BLOCKS = 128


@dataclass(frozen=True)
class Costs:
    """In cycles, roughly."""

    staging: float
    """Of a tile's rows."""
    panel: float
    """Of starting on a panel's weights."""
    tile: float


@dataclass(frozen=True)
class Split:
    blocks: int
    """Of rows."""
    shares: int
    """Of columns."""


def choose_split(groups: int, tiles: int, panels: int, blocks: range, costs: Costs) -> Split:
    """`blocks` are the numbers that fit the caches. One alone is staged before the tasks start."""
    if groups * blocks[0] >= _ENOUGH_BLOCKS:
        return Split(blocks[0], 1)

    def score(split: Split) -> float:
        is_staged_first = groups == split.blocks == 1
        tasks = [
            rows * (columns * costs.tile + costs.staging * (not is_staged_first))
            + columns * costs.panel
            for rows in _lengths(tiles, split.blocks) * groups
            for columns in _lengths(panels, split.shares)
        ]
        serial = tiles * costs.staging * is_staged_first
        times = (w * n * (serial + _longest_run(tasks, n)) for n, w in _THREADS.items())
        return serial + sum(tasks) + sum(times)

    shares = [count for count in _SHARES if count <= panels]
    candidates = itertools.product(blocks[:_MOST_EXTRA_BLOCKS], shares)
    return min(itertools.starmap(Split, candidates), key=score)


def _lengths(total: int, parts: int) -> list[int]:
    return [total // parts + (part < total % parts) for part in range(parts)]


def _longest_run(tasks: list[float], threads: int) -> float:
    ends = itertools.accumulate(_lengths(len(tasks), threads), initial=0)
    return max(sum(tasks[start:end]) for start, end in itertools.pairwise(ends))
