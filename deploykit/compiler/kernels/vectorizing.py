"""What every schedule asks of a stage: where vectors fit, and which axes threads can share."""

import math
from collections.abc import Callable

import tvm
import tvm_ffi
from tvm import tirx

from deploykit.compiler.kernels.gemm.instructions import Instructions, instructions_for
from deploykit.compiler.kernels.gemm.tile_size import typical
from deploykit.compiler.kernels.strides import strides_of
from deploykit.compiler.target import Cpu
from deploykit.compiler.tir import dims, loops
from deploykit.compiler.tir.inlining import is_costly
from deploykit.compiler.tir.stages import (
    Axis,
    Buffer,
    Expr,
    Stage,
    branch_tests,
    find,
    is_call,
    loads,
    uses,
)

_LEAST_TASKS = 32
_MOST_REGISTERS = 4
_MOST_LANES = 32
# In a smaller stage, several registers at a time would cost more code than they save time.
_LEAST_WORK_TO_UNROLL = 1024
_WIDEST_CONTIGUOUS_STRIDE = 4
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


def lanes_along(stage: Stage, axis: Axis, cpu: Cpu) -> int:
    # A costly formula repays gathering its operands lane by lane.
    if not is_strided(stage, axis) and (_branches_along(stage, axis) or not is_costly(stage)):
        return 1
    lanes = widest_lanes(stage, axis, cpu)
    is_small = dims.provably(stage.work < _LEAST_WORK_TO_UNROLL)
    is_streaming = in_order_core(cpu) and not is_small and not is_costly(stage)
    if lanes == 1 or not is_streaming or not dims.is_static(axis.extent):
        return lanes
    # A line of the cache for each prefetch, and loads that do not wait for each other.
    return max(lanes, min(_MOST_REGISTERS * cpu.lanes(stage.dtype), _MOST_LANES))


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


def in_order_core(cpu: Cpu) -> Instructions | None:
    """Its instructions, if it is a core with vectors that hides little of any latency by itself."""
    instructions = instructions_for(cpu, "float32")
    return instructions if instructions and not instructions.follows_rows else None


def item_bytes(buffer: Buffer) -> int:
    return max(1, int(tvm.DataType(str(buffer.dtype)).bits) // 8)


def bytes_of(buffer: Buffer) -> int:
    """With each free size at a typical one."""
    return item_bytes(buffer) * math.prod(typical(dims.plain(size)) for size in buffer.shape)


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
    indices = [index for load in loads(stage.value) for index in load.indices]
    return not _branches_along(stage, axis) and all(
        tvm.sym.detect_linear_equation(index, [axis.var])
        for index in indices
        if uses(index, axis.var)
    )


def _branches_along(stage: Stage, axis: Axis) -> bool:
    return any(uses(test, axis.var) for test in branch_tests(stage.value))


def is_contiguous(stage: Stage, axis: Axis) -> bool:
    """Whether the axis takes short steps through something that the stage reads."""
    strides = (strides_of(load, [axis]) or [0] for load in loads(stage.value))
    is_short = any(0 < abs(stride) <= _WIDEST_CONTIGUOUS_STRIDE for (stride,) in strides)
    return is_short and is_strided(stage, axis)
