"""Threads on the outer axes, and vectors along the contiguous one."""

from collections.abc import Sequence

from tvm import tirx

from deploykit.compiler.kernels.elementwise.parts import Part
from deploykit.compiler.kernels.prefetching import Streams
from deploykit.compiler.kernels.vectorizing import (
    in_tasks,
    lanes_along,
    with_interior,
    zero_padded,
)
from deploykit.compiler.target import Cpu
from deploykit.compiler.tir import dims, loops
from deploykit.compiler.tir.stages import Expr

_VECTORS_PER_TASK = 256


def in_lines(whole: Part, parts: Sequence[Part], inner: int, cpu: Cpu) -> loops.Stmt:
    """`parts` follow each other along the `inner` axis of `whole`."""
    *outer, length = whole.extents[: inner + 1]
    piece = _VECTORS_PER_TASK * cpu.lanes("float32")
    if dims.is_static(length) and length <= 2 * piece:
        return in_tasks(
            outer,
            whole.stage,
            lambda index: loops.sequence(
                _line(part, index, 0, part.extents[inner], cpu) for part in parts
            ),
        )
    if len(parts) > 1:
        return loops.sequence(in_lines(part, [part], inner, cpu) for part in parts)

    def in_piece(index: list[Expr]) -> loops.Stmt:
        first = index[-1] * piece
        return _line(whole, index[:-1], first, tirx.min(length - first, piece), cpu)

    return in_tasks([*outer, dims.ceil_div(length, piece)], whole.stage, in_piece)


def _line(part: Part, outer: list[Expr], first: Expr, count: dims.Dim, cpu: Cpu) -> loops.Stmt:
    stage, inner = part.stage, len(outer)
    lanes = lanes_along(stage, stage.axes[inner], cpu)
    streams = Streams.of(stage, stage.axes[: inner + 1], lanes, cpu)

    def vectors(streams: Streams) -> loops.Stmt:
        def store(position: Expr, _: Expr) -> loops.Stmt:
            index = zero_padded([*outer, first + position], stage.axes)
            stored = part.store(index, streams.stage.value_at(index))
            return loops.sequence([*streams.prefetches(index), stored])

        return with_interior(loops.in_vectors(count, lanes, store))

    return streams.anchored(zero_padded(outer, stage.axes), stage.axes[inner], vectors)
