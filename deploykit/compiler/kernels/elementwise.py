"""Loops for an elementwise stage: threads on the outer axes, vectors on the contiguous one."""

import itertools
from dataclasses import replace

import tvm
import tvm_ffi
from tvm import tirx

from deploykit.compiler.kernels.vectorizing import (
    in_tasks,
    innermost,
    is_strided,
    vector_lanes,
    with_interior,
    zero_padded,
)
from deploykit.compiler.target import Cpu
from deploykit.compiler.tir import dims, loops
from deploykit.compiler.tir.stages import (
    Axis,
    Expr,
    Stage,
    branch_tests,
    find,
    is_call,
    loads,
    substitute,
    uses,
)

_VECTORS_PER_TASK = 256
_MOST_SEGMENTS = 16
_MOST_REGISTERS = 4
_MOST_LANES = 32


def elementwise(stage: Stage, cpu: Cpu) -> loops.Stmt:
    stage = _with_long_rows(stage)

    def store(index: list[Expr]) -> loops.Stmt:
        return loops.store(stage.buffer, index, stage.value_at(index))

    inner = innermost(stage.axes)
    if inner is None:
        return store([dims.as_expr(0)] * len(stage.axes))
    lanes = _lanes(stage, inner, cpu)

    def line(outer: list[Expr], first: Expr, count: dims.Dim) -> loops.Stmt:
        return with_interior(
            loops.in_vectors(
                count, lanes, lambda i, _: store(zero_padded([*outer, first + i], stage.axes))
            )
        )

    extents = [axis.extent for axis in stage.axes]
    if segments := _segments(stage, inner):
        return in_tasks(
            extents[:inner],
            stage,
            lambda outer: loops.sequence(
                _segment(part, inner, outer, *span, cpu) for part, span in segments
            ),
        )
    length, piece = extents[inner], _VECTORS_PER_TASK * cpu.lanes("float32")
    if dims.is_static(length) and length <= 2 * piece:
        return in_tasks(extents[:inner], stage, lambda outer: line(outer, 0, length))
    return in_tasks(
        [*extents[:inner], dims.ceil_div(length, piece)],
        stage,
        lambda index: line(
            index[:-1], index[-1] * piece, tirx.min(length - index[-1] * piece, piece)
        ),
    )


def _segments(stage: Stage, inner: int) -> list[tuple[Stage, tuple[int, int]]]:
    """Stretches of the innermost axis along which no branch changes, as in a Concat or a Pad."""
    axis = stage.axes[inner]
    tests = branch_tests(stage.value)
    bounds = {0, axis.extent} if dims.is_static(axis.extent) else set()
    for comparison in find(tests, (tirx.LT, tirx.LE, tirx.GT, tirx.GE)):
        if not bounds or not uses(comparison, axis.var) or loads(comparison):
            continue
        line = tvm.sym.detect_linear_equation(comparison.a - comparison.b, [axis.var])
        slope, offset = map(dims.plain, line) if line else (0, 0)
        if dims.is_static(slope, offset) and abs(slope) == 1:
            # Where the two sides are equal, the test has either changed already or not yet.
            changes_later = isinstance(comparison, tirx.LE | tirx.GT) == (slope == 1)
            bounds.add(min(max(-offset * slope + int(changes_later), 0), axis.extent))
    if not 2 < len(bounds) <= _MOST_SEGMENTS + 1:
        return []
    return [(_within(stage, axis, *span), span) for span in itertools.pairwise(sorted(bounds))]


def _within(stage: Stage, axis: Axis, start: int, end: int) -> Stage:
    analyzer = tvm.sym.Analyzer()
    analyzer.bind(axis.var, tvm.ir.Range(dims.as_expr(start), dims.as_expr(end)))

    def decide(call: Expr) -> Expr:
        if not is_call(call, "if_then_else"):
            return call
        test = analyzer.simplify(call.args[0])
        if isinstance(test, tirx.IntImm):
            return call.args[1 if test.value else 2]
        return tirx.if_then_else(test, call.args[1], call.args[2])

    return replace(stage, value=tvm_ffi.structural_map(stage.value, (tvm.ir.Call, decide)))


def _segment(
    stage: Stage, inner: int, outer: list[Expr], start: int, end: int, cpu: Cpu
) -> loops.Stmt:
    def store(position: Expr, _: Expr) -> loops.Stmt:
        index = zero_padded([*outer, start + position], stage.axes)
        return loops.store(stage.buffer, index, stage.value_at(index))

    return loops.in_vectors(end - start, _lanes(stage, inner, cpu), store)


def _lanes(stage: Stage, inner: int, cpu: Cpu) -> int:
    if not is_strided(stage, stage.axes[inner]):
        return 1
    return widest_lanes(stage, stage.axes[inner], cpu)


def widest_lanes(stage: Stage, axis: Axis, cpu: Cpu) -> int:
    """Narrow integers fill a register, as long as what they are widened to takes only a few."""
    lanes = vector_lanes(stage, cpu.lanes(stage.dtype), cpu.computes_halves)
    data = [str(load.ty) for load in loads(stage.value) if uses(load, axis.var)]
    if lanes == 1 or not dims.is_static(axis.extent) or not data:
        return lanes
    computed = [str(cast.ty) for cast in find(stage.value, tirx.Cast) if uses(cast, axis.var)]
    types = [stage.dtype, *data, *computed]
    is_quantized = "int" in stage.dtype and set(data) == {"float32"}
    if not is_quantized and not all("int" in dtype for dtype in types):
        return lanes
    bits = [tvm.DataType(dtype).bits for dtype in types]
    fitting = cpu.vector_bits * _MOST_REGISTERS // max(bits)
    return int(max(lanes, min(cpu.vector_bits // min(bits), fitting, _MOST_LANES)))


def _with_long_rows(stage: Stage) -> Stage:
    """Merges the last axes for as long as all that moves along them does so contiguously."""
    for position in reversed(range(len(stage.axes) - 1)):
        if not dims.is_value(stage.axes[position].extent, 1):
            if (merged := _merged_from(stage, position)) is None:
                break
            stage = merged
    return stage


def _merged_from(stage: Stage, position: int) -> Stage | None:
    """With one axis for all from that one on, which runs past the end of each buffer's last."""
    axes, sizes = stage.axes[position:], list(stage.buffer.shape)[position:]
    if not dims.is_static(*(axis.extent for axis in axes)):
        return None
    merged = Axis(tirx.Var("merged", "int64"), dims.product(axis.extent for axis in axes))
    depth = len(axes)

    def is_at(index: Expr, axis: Axis) -> bool:
        return index.same_as(axis.var) or (axis.extent == 1 and dims.is_value(dims.plain(index), 0))

    def moved(load: Expr) -> Expr:
        indices, shape = list(load.indices), list(load.source.shape)[-depth:]
        has_sizes = len(shape) == depth and all(map(tvm_ffi.structural_equal, shape, sizes))
        if not has_sizes or not all(map(is_at, indices[-depth:], axes)):
            return load
        return loops.load(load.source, *indices[:-depth], *[0] * (depth - 1), merged.var)

    value = tvm_ffi.structural_map(stage.value, (tvm.ir.TensorLoad, moved))
    if any(axis.extent > 1 and uses(value, axis.var) for axis in axes):
        return None
    value = substitute(value, {axis.var: 0 for axis in axes})
    units = (Axis(tirx.Var("unit", "int64"), 1) for _ in range(depth - 1))
    return replace(stage, axes=[*stage.axes[:position], *units, merged], value=value)
