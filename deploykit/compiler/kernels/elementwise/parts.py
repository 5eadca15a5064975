"""Reshapes a stage's axes into long runs, along which addresses are even and no branch changes."""

import itertools
from dataclasses import dataclass, replace

import tvm
import tvm_ffi
from tvm import tirx

from deploykit.compiler.kernels.strides import runs_on
from deploykit.compiler.kernels.vectorizing import innermost, zero_padded
from deploykit.compiler.tir import dims, loops
from deploykit.compiler.tir.indices import analyzer_within, divides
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

_MOST_SEGMENTS = 16
# A longer row repays testing its branches once, which takes less code than a copy for each segment.
_SHORT_ROW = 16
_COMPARISONS = (tirx.LT, tirx.LE, tirx.GT, tirx.GE)


@dataclass(frozen=True)
class Part:
    """A box of a stage's result. The axes of `stage` count from its corner."""

    stage: Stage
    corner: tuple[int, ...]

    @staticmethod
    def whole(stage: Stage) -> "Part":
        return Part(stage, (0,) * len(stage.axes))

    @property
    def extents(self) -> list[dims.Dim]:
        return [axis.extent for axis in self.stage.axes]

    def value_at(self, index: list[Expr]) -> Expr:
        return self.stage.value_at(zero_padded(index, self.stage.axes))

    def store(self, index: list[Expr], value: Expr) -> loops.Stmt:
        places = zip(zero_padded(index, self.stage.axes), self.corner, strict=True)
        return loops.store(self.stage.buffer, [i + start for i, start in places], value)

    def segments(self, position: int) -> list["Part"]:
        """Stretches of that axis along which no branch changes, as in a Concat or a Pad."""
        bounds = _bounds_of_segments(self.stage, self.stage.axes[position])
        if not 2 < len(bounds) <= _MOST_SEGMENTS + 1:
            return [self]
        return [self._between(position, *span) for span in itertools.pairwise(bounds)]

    def _between(self, position: int, start: int, end: int) -> "Part":
        axes, corner = list(self.stage.axes), list(self.corner)
        axes[position] = axis = replace(axes[position], extent=end - start)
        corner[position] += start
        analyzer = analyzer_within([axis])

        def decide(call: Expr) -> Expr:
            if not is_call(call, "if_then_else"):
                return call
            test = analyzer.simplify(call.args[0])
            if isinstance(test, tirx.IntImm):
                return call.args[1 if test.value else 2]
            return tirx.if_then_else(test, call.args[1], call.args[2])

        moved = substitute(self.stage.value, {axis.var: axis.var + start})
        value = tvm_ffi.structural_map(moved, (tvm.ir.Call, decide))
        return Part(replace(self.stage, axes=axes, value=value), tuple(corner))

    def lengthened(self, position: int) -> "Part":
        """That axis takes over those before it, as far as all moves along them as along one.

        It then runs past the end of each buffer's own axis.
        """
        stage, shape = self.stage, list(map(dims.plain, self.stage.buffer.shape))
        length = shape[position]
        while dims.is_static(length) and dims.is_value(stage.axes[position].extent, length):
            outer = innermost(stage.axes[:position])
            if outer is None or not dims.is_static(*shape[outer:position]):
                break
            if dims.product(shape[outer + 1 : position + 1]) != length:
                break
            if (merged := _merged(stage, outer, position)) is None:
                break
            stage, length = merged, dims.product(shape[outer : position + 1])
        return replace(self, stage=stage)


def _bounds_of_segments(stage: Stage, axis: Axis) -> list[int]:
    if not dims.is_static(axis.extent):
        return []
    bounds = {0, axis.extent}
    for comparison in find(branch_tests(stage.value), _COMPARISONS):
        if not uses(comparison, axis.var) or loads(comparison):
            continue
        line = tvm.sym.detect_linear_equation(comparison.a - comparison.b, [axis.var])
        slope, offset = map(dims.plain, line) if line else (0, 0)
        if dims.is_static(slope, offset) and abs(slope) == 1:
            # Where the two sides are equal, the test has either changed already or not yet.
            changes_later = isinstance(comparison, tirx.LE | tirx.GT) == (slope == 1)
            bounds.add(min(max(-offset * slope + int(changes_later), 0), axis.extent))
    return sorted(bounds)


def _merged(stage: Stage, outer: int, inner: int) -> Stage | None:
    rows, row = pair = stage.axes[outer], stage.axes[inner]
    if not all(runs_on(load, pair) for load in loads(stage.value)):
        return None
    merged = Axis(tirx.Var("merged", "int64"), rows.extent * row.extent)
    analyzer = analyzer_within([merged])

    def moved(load: Expr) -> Expr:
        return substitute(load, {rows.var: 0, row.var: merged.var})

    def retested(call: Expr) -> Expr:
        if not is_call(call, "if_then_else") or not uses(call.args[0], rows.var):
            return call
        apart = {rows.var: merged.var // row.extent, row.var: merged.var % row.extent}
        test = analyzer.simplify(substitute(call.args[0], apart))
        is_plain = row.extent < _SHORT_ROW and not divides(test) and not loads(test)
        return tirx.if_then_else(test, call.args[1], call.args[2]) if is_plain else call

    value = tvm_ffi.structural_map(stage.value, (tvm.ir.TensorLoad, moved))
    value = tvm_ffi.structural_map(value, (tvm.ir.Call, retested))
    if any(uses(value, axis.var) for axis in pair):
        return None
    axes = list(stage.axes)
    axes[outer], axes[inner] = Axis(tirx.Var("unit", "int64"), 1), merged
    result = replace(stage, axes=axes, value=value)
    branches = any(uses(test, merged.var) and not loads(test) for test in branch_tests(value))
    if branches and len(Part.whole(result).segments(inner)) == 1:
        return None
    return result
