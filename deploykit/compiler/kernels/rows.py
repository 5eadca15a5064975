"""For kernels whose number of rows is free, and which are often given one."""

from collections.abc import Callable, Sequence
from typing import Any

from tvm import tirx

from deploykit.compiler.kernels.gemm.tile_size import typical
from deploykit.compiler.tir import dims, loops

# Below this many operations, waking the other threads costs more than they save.
_LEAST_PARALLEL_WORK = 2**15
TYPICAL_ROWS = 128
"""To plan for, where they are often one: the tokens of a prompt, or a batch."""


def each_row(count: dims.Dim, work_per_row: int, body: Callable[[Any], loops.Stmt]) -> loops.Stmt:
    """Unlike `loops.tasks`, it leaves the threads asleep if a symbolic `count` proves small."""
    shared = loops.tasks([count], dims.plain(count * work_per_row), lambda index: body(index[0]))
    if dims.is_static(count):
        return shared
    is_small = count <= max(1, _LEAST_PARALLEL_WORK // work_per_row)
    return loops.when(is_small, loops.loop(count, body), shared)


def is_often_one_row(extents: Sequence[dims.Dim], has_window: bool) -> bool:
    """Whether a product's free sizes may well leave one row: a token, or a batch of one."""
    if dims.is_static(*extents) or dims.product(filter(dims.is_static, extents)) != 1:
        return False
    return not has_window or dims.is_static(*extents[1:])


def row_counts(extents: Sequence[dims.Dim], has_window: bool) -> tuple[int, int]:
    """Few and many, to plan for. A free batch or length is often 1, and an image's side is not."""
    batch, *others = extents
    if has_window:
        extents = [batch, *map(typical, others)]
    few = int(dims.product(filter(dims.is_static, extents)))
    return few, few if dims.is_static(*extents) else few * TYPICAL_ROWS


def if_one_row(extents: Sequence[dims.Dim], then: loops.Stmt, otherwise: loops.Stmt) -> loops.Stmt:
    return loops.when(tirx.EQ(dims.product(extents), dims.as_expr(1)), then, otherwise)
