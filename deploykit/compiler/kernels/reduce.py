"""Loops for a reduction, with vectors along it or across it, whichever is contiguous."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

from tvm import tirx

from deploykit.compiler.kernels.prefetching import Streams
from deploykit.compiler.kernels.vectorizing import (
    in_tasks,
    innermost,
    is_contiguous,
    vector_lanes,
    widest_lanes,
    zero_padded,
)
from deploykit.compiler.target import Cpu
from deploykit.compiler.tir import dims, loops
from deploykit.compiler.tir.stages import (
    Axis,
    Buffer,
    Expr,
    Stage,
    loads,
    uses,
)

_PARALLEL_SUMS = 4
# So many rounds of those repay the narrower ones that finish a row.
_LEAST_ROUNDS = 4
_LONGEST_RUNNING_SUM = 256
_STEPS_OF_A_FREE_PIECE = 1024


def reduction(stage: Stage, cpu: Cpu) -> loops.Stmt:
    lanes = vector_lanes(stage, cpu.lanes(stage.dtype), cpu.computes_halves)
    inner_step, inner = innermost(stage.steps), innermost(stage.axes)
    fits_across = inner is not None and is_contiguous(stage, stage.axes[inner])
    fits_along = inner_step is not None and is_contiguous(stage, stage.steps[inner_step])
    # Integers have no rounding that several partial sums would keep small.
    if inner_step is not None and fits_along and not (fits_across and "int" in stage.dtype):
        return _reduce_along_vectors(stage, inner_step, lanes)
    if inner is None or not fits_across:
        lanes = 1
    elif dims.is_static(length := stage.axes[inner].extent):
        # Each output that is left over takes a pass of its own.
        widths = {lanes, widest_lanes(stage, stage.axes[inner], cpu)}
        widths |= {2 * lanes, _PARALLEL_SUMS * lanes} if lanes > 1 else set()
        lanes = min(sorted(widths), key=lambda width: sum(divmod(length, width)))
    return _reduce_across_vectors(stage, inner, lanes, cpu)


def _reduce_along_vectors(stage: Stage, inner: int, lanes: int) -> loops.Stmt:
    """Each lane reduces its own share of a row, and the lanes are combined at the end."""
    extents = [axis.extent for axis in stage.steps]
    length = extents[inner]
    if dims.is_static(length):
        several = _PARALLEL_SUMS * lanes
        if length % several == 0 or (lanes > 1 and length > _LEAST_ROUNDS * several):
            lanes = several
        elif length < lanes:
            lanes = 1

    def reduce(index: list[Expr], partial: Buffer) -> loops.Stmt:
        def add_span(
            accumulators: Buffer, outer: list[Expr], first: Expr, count: dims.Dim
        ) -> loops.Stmt:
            def add(position: Expr, lane: Expr) -> loops.Stmt:
                steps = zero_padded([*outer, first + position], stage.steps)
                total = stage.combine(loops.load(accumulators, lane), stage.value_at(index, steps))
                return loops.store(accumulators, [lane], total)

            return loops.in_vectors(count, lanes, add)

        accumulators = [loops.load(partial, lane) for lane in range(lanes)]
        while len(accumulators) > 1:
            half = len(accumulators) // 2
            accumulators = list(map(stage.combine, accumulators[:half], accumulators[half:]))
        return loops.sequence(
            [
                loops.vector(lanes, lambda lane: loops.store(partial, [lane], stage.start)),
                _accumulated(stage, partial, lanes, extents[: inner + 1], lanes, add_span),
                loops.store(stage.buffer, index, accumulators[0]),
            ]
        )

    return in_tasks(
        [axis.extent for axis in stage.axes],
        stage,
        lambda index: loops.with_scratch(lanes, stage.dtype, functools.partial(reduce, index)),
    )


def _reduce_across_vectors(stage: Stage, inner: int | None, lanes: int, cpu: Cpu) -> loops.Stmt:
    """Each lane reduces for a different output."""
    extents = [axis.extent for axis in stage.axes]
    outer, length = (extents, 1) if inner is None else (extents[:inner], extents[inner])
    step_extents = [axis.extent for axis in stage.steps[: (innermost(stage.steps) or 0) + 1]]

    def reduce(index: list[Expr], first: Expr, count: int) -> loops.Stmt:
        def place(lane: Expr) -> list[Expr]:
            return index if inner is None else zero_padded([*index, first + lane], stage.axes)

        streams = Streams(stage)
        if inner is not None:
            moving = [*stage.steps, replace(stage.axes[inner], extent=count)]
            streams = Streams.of(stage, moving, count, cpu)

        def run(accumulators: Buffer) -> loops.Stmt:
            def add_span(sums: Buffer, before: list[Expr], start: Expr, n: dims.Dim) -> loops.Stmt:
                def add(position: Expr, lane: Expr) -> loops.Stmt:
                    steps = zero_padded([*before, start + position], stage.steps)
                    value = stage.value_at(place(lane), steps)
                    total = loops.store(sums, [lane], stage.combine(loops.load(sums, lane), value))
                    return loops.sequence([*streams.prefetches(place(lane), steps), total])

                return loops.loop(n, lambda i: loops.vector(count, functools.partial(add, i)))

            return loops.sequence(
                [
                    loops.vector(count, lambda j: loops.store(accumulators, [j], stage.start)),
                    _accumulated(stage, accumulators, count, step_extents, 1, add_span),
                    loops.vector(
                        count,
                        lambda j: loops.store(stage.buffer, place(j), loops.load(accumulators, j)),
                    ),
                ]
            )

        return loops.with_scratch(count, stage.dtype, run)

    def part(start: dims.Dim, count: dims.Dim, size: int) -> loops.Stmt:
        if outer and _is_gathered_along(stage, stage.axes[len(outer) - 1]):
            # Neighbouring lines then mostly read the same, which so stays in the cache.
            return in_tasks(
                [*outer[:-1], count, outer[-1]],
                stage,
                lambda i: reduce([*i[:-2], i[-1]], start + i[-2] * size, size),
            )
        return in_tasks(
            [*outer, count], stage, lambda i: reduce(i[:-1], start + i[-1] * size, size)
        )

    whole, rest = dims.plain(length // lanes), dims.plain(length % lanes)
    parts = (0, whole, lanes), (whole * lanes, rest, 1)
    return loops.sequence(part(*p) for p in parts if not dims.is_value(p[1], 0))


def _is_gathered_along(stage: Stage, axis: Axis) -> bool:
    indices = [index for load in loads(stage.value) for index in load.indices]
    return any(loads(index) and uses(index, axis.var) for index in indices)


def _accumulated(
    stage: Stage,
    accumulators: Buffer,
    width: int,
    extents: list[dims.Dim],
    stride: int,
    add_span: Callable[[Buffer, list[Expr], Expr, dims.Dim], loops.Stmt],
) -> loops.Stmt:
    """Runs over `extents`, the last of which `add_span` covers `stride` steps at a time.

    A long sum of floats is taken in pieces. One running total would drift, and in the end stall.
    """
    is_float_sum = stage.combine is tirx.Add and "float" in stage.dtype

    def add_part(sums: Buffer, outer: list[Expr], first: Expr, count: dims.Dim) -> loops.Stmt:
        """So many steps of the axis that follows those in `outer`."""
        if len(outer) == len(extents) - 1:
            return add_span(sums, outer, first, count)
        return loops.loop(count, lambda step: add_axis(sums, [*outer, first + step]))

    def add_axis(sums: Buffer, outer: list[Expr]) -> loops.Stmt:
        length, inner = extents[len(outer)], dims.product(extents[len(outer) + 1 :])
        if not is_float_sum or dims.provably(length * inner <= _LONGEST_RUNNING_SUM * stride):
            return add_part(sums, outer, 0, length)
        piece = _length_of_pieces(length, inner, stride)

        def add_piece(number: Expr, fresh: Buffer) -> loops.Stmt:
            def merge(lane: Expr) -> loops.Stmt:
                return loops.store(sums, [lane], loops.load(sums, lane) + loops.load(fresh, lane))

            count = tirx.min(length - number * piece, piece) if piece > 1 else 1
            clear = loops.vector(width, lambda lane: loops.store(fresh, [lane], stage.start))
            added = add_part(fresh, outer, number * piece, count)
            return loops.sequence([clear, added, loops.vector(width, merge)])

        return loops.loop(
            dims.ceil_div(length, piece),
            lambda i: loops.with_scratch(width, stage.dtype, functools.partial(add_piece, i)),
        )

    return add_axis(accumulators, [])


def _length_of_pieces(length: dims.Dim, inner: dims.Dim, stride: int) -> int:
    """Rounding is least with as many pieces as each has steps."""
    if not dims.is_static(inner):
        return 1
    steps = _STEPS_OF_A_FREE_PIECE
    if dims.is_static(length):
        steps = math.isqrt(length * inner // stride)
    return int(max(1, steps * stride // inner))
