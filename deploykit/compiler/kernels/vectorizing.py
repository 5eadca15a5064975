"""What every schedule asks of a stage: where vectors fit, and which axes threads can share."""

from collections.abc import Callable

import tvm
import tvm_ffi
from tvm import tirx

from deploykit.compiler.tir import dims, loops
from deploykit.compiler.tir.stages import (
    Axis,
    Expr,
    Stage,
    branch_tests,
    find,
    is_call,
    loads,
    uses,
)

_LEAST_TASKS = 32
_VECTOR_TYPES = {"float32", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32))}


def with_interior(line: loops.Stmt) -> loops.Stmt:
    """Adds a copy of `line` without its tests for padding, to run where they all hold."""
    own = [loop.loop_var for loop in find(line, tirx.For)]
    own += [let.var for let in find(line, tirx.Let)]
    tests: list[Expr] = []

    def assume(call: Expr) -> Expr:
        if not is_call(call, "if_then_else") or any(uses(call.args[0], var) for var in own):
            return call
        if any(load.source.scope() != "local" for load in loads(call.args[0])):
            return call
        # Not by hash: those of neighbouring tests do collide, and a test would be lost.
        if not any(tvm_ffi.structural_equal(call.args[0], test) for test in tests):
            tests.append(call.args[0])
        return call.args[1]

    interior = tvm_ffi.structural_map(line, (tvm.ir.Call, assume))
    if not tests:
        return line
    fresh = {var: tirx.Var(var.name, var.ty) for var in own}
    interior = tvm_ffi.structural_map(interior, (tvm.ir.Var, lambda var: fresh.get(var, var)))
    return loops.when(tirx.all(*tests), interior, line)


def vector_lanes(stage: Stage, lanes: int, halves: bool = False) -> int:
    """`lanes`, or 1 for types of which few CPUs have vectors. LLVM may still use them there.

    `halves` says that this CPU has them of float16.
    """
    types = {stage.dtype, *(str(load.ty) for load in loads(stage.value) if _is_data(load, stage))}
    return lanes if types <= _VECTOR_TYPES | ({"float16"} if halves else set()) else 1


def _is_data(load: Expr, stage: Stage) -> bool:
    inner = innermost(stage.axes)
    moving = [*stage.steps, *([] if inner is None else [stage.axes[inner]])]
    return any(uses(load, axis.var) for axis in moving)


def in_tasks(
    extents: list[dims.Dim], stage: Stage, body: Callable[[list[Expr]], loops.Stmt]
) -> loops.Stmt:
    """Gives threads as few of the outer axes as keep them all busy."""

    def are_enough(outer: list[dims.Dim]) -> bool:
        # A symbolic size counts as 1, since with 0 there is nothing to share.
        fixed = dims.product(filter(dims.is_static, outer))
        return bool(fixed >= _LEAST_TASKS) or dims.provably(dims.product(outer) >= _LEAST_TASKS)

    split = next((i for i in range(len(extents)) if are_enough(extents[:i])), len(extents))
    return loops.tasks(
        extents[:split],
        dims.plain(stage.work * max(1, len(loads(stage.value)))),
        lambda outer: loops.nest(extents[split:], lambda rest: body(outer + rest)),
    )


def innermost(axes: list[Axis]) -> int | None:
    """The last axis that is longer than 1."""
    return max(
        (i for i, axis in enumerate(axes) if not dims.is_value(axis.extent, 1)), default=None
    )


def zero_padded(index: list[Expr], axes: list[Axis]) -> list[Expr]:
    return index + [dims.as_expr(0)] * (len(axes) - len(index))


def is_strided(stage: Stage, axis: Axis) -> bool:
    """Whether every address moves evenly along the axis, and no branch depends on it."""
    branches = branch_tests(stage.value)
    indices = [index for load in loads(stage.value) for index in load.indices]
    return not any(uses(test, axis.var) for test in branches) and all(
        tvm.sym.detect_linear_equation(index, [axis.var])
        for index in indices
        if uses(index, axis.var)
    )


def is_contiguous(stage: Stage, axis: Axis) -> bool:
    """Whether the axis runs along the last dimension of something that the stage reads."""
    for load in loads(stage.value):
        sized = [
            i
            for i, d in zip(load.indices, load.source.shape, strict=True)
            if not dims.is_value(dims.plain(d), 1)
        ]
        if sized and uses(sized[-1], axis.var):
            return is_strided(stage, axis)
    return False
