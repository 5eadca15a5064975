"""Takes the divisions out of indices. A fused Reshape leaves one for each axis of each element."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import tvm
import tvm_ffi
from tvm import tirx

from deploykit.compiler.tir import dims, loops
from deploykit.compiler.tir.stages import Axis, Expr, Stage, find, loads


def divides(expr: Expr) -> bool:
    return bool(find(expr, (tirx.FloorDiv, tirx.FloorMod)))


def analyzer_within(axes: Sequence[Axis]) -> tvm.sym.Analyzer:
    analyzer = tvm.sym.Analyzer()
    for axis in axes:
        if dims.is_static(axis.extent) and axis.extent:
            analyzer.bind(axis.var, tvm.ir.Range(dims.as_expr(0), dims.as_expr(axis.extent)))
    return analyzer


def with_plain_indices(stage: Stage) -> Stage:
    """Without the divisions that its own bounds make needless, which a reader's might not."""

    def plain(load: Expr, analyzer: tvm.sym.Analyzer) -> Expr:
        return loops.load(load.source, *map(analyzer.simplify, load.indices))

    return _with_dividing_loads(stage, plain)


def with_flat_indices(stage: Stage) -> Stage:
    """Where a load's divisions cancel, its last index becomes its place in the whole buffer.

    So nothing may be inlined into the result.
    """

    def flat(load: Expr, analyzer: tvm.sym.Analyzer) -> Expr:
        place = analyzer.simplify(place_of(load))
        if divides(place):
            return load
        return loops.load(load.source, *[0] * (len(load.indices) - 1), place)

    return _with_dividing_loads(stage, flat)


def place_of(load: Expr) -> Expr:
    """In elements, from the start of its buffer."""
    place = dims.as_expr(0)
    for size, index in zip(load.source.shape, load.indices, strict=True):
        place = place * size + index
    return place


def _with_dividing_loads(stage: Stage, change: Callable[[Expr, tvm.sym.Analyzer], Expr]) -> Stage:
    """Symbolic sizes are left alone, since simplifying with those can take seconds."""
    axes = [*stage.axes, *stage.steps]
    fixed = {axis.var for axis in axes if dims.is_static(axis.extent)}

    def suits(load: Expr) -> bool:
        indices = list(load.indices)
        if not divides(indices) or loads(indices):
            return False
        return fixed.issuperset(dims.symbols_in([*indices, *load.source.shape]))

    if not any(map(suits, loads(stage.value))):
        return stage
    analyzer = analyzer_within(axes)

    def visit(load: Expr) -> Expr:
        return change(load, analyzer) if suits(load) else load

    return replace(stage, value=tvm_ffi.structural_map(stage.value, (tvm.ir.TensorLoad, visit)))
