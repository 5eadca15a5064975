"""Schedules that suit any kernel: a thread for each element, or one thread for it all."""

from collections.abc import Callable, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from deploykit.compiler.tir import dims, loops
from deploykit.compiler.tir.inlining import inline_stages
from deploykit.compiler.tir.stages import Buffer, Expr, Stage
from deploykit.compiler.tir.temporaries import without_lets


def on_a_thread_each(function: tirx.PrimFunc, stages: list[Stage], threads: int) -> tirx.PrimFunc:
    """A launch for each stage. TVM's own fallback fails on sizes that are computed."""
    outputs = frozenset(function.params)
    stages = inline_stages(stages, outputs)
    between = [stage.buffer for stage in stages if stage.buffer not in outputs]
    return _with_launches(function, between, [_stage(stage, threads) for stage in stages])


def _stage(stage: Stage, threads: int) -> loops.Stmt:
    extents = [axis.extent for axis in stage.axes]
    count = dims.product(extents)
    if dims.is_value(count, 0):
        return loops.sequence([])

    def element(index: list[Expr]) -> loops.Stmt:
        if not stage.steps:
            return loops.store(stage.buffer, index, stage.value_at(index))
        declaration, total = loops.scratch(1, stage.dtype)

        def step(steps: list[Expr]) -> loops.Stmt:
            combined = stage.combine(loops.load(total, 0), stage.value_at(index, steps))
            return loops.store(total, [0], combined)

        return loops.sequence(
            [
                declaration,
                loops.store(total, [0], stage.start),
                loops.nest([axis.extent for axis in stage.steps], step),
                loops.store(stage.buffer, index, loops.load(total, 0)),
            ]
        )

    def if_within(position: Expr) -> loops.Stmt:
        return loops.when(position < count, loops.let(loops.unflatten(position, extents), element))

    # TVM launches one block even if none is asked for, so the test above must not be proved true.
    blocks = tirx.max(dims.as_expr(dims.ceil_div(count, threads)), 1)
    return without_lets(_launch(blocks, threads, if_within))


def on_one_thread(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """A GPU cannot return an error, so a failed check traps, which fails the run."""
    large: list[Buffer] = []

    def serial(old: Any) -> Any:
        return tirx.For(old.loop_var, old.min, old.extent, tirx.ForKind.SERIAL, old.body)

    def trap(check: Any) -> Any:
        return loops.when(
            tirx.Not(check.condition), tirx.Evaluate(tirx.call_extern("void", "__trap"))
        )

    def allocation(old: Any) -> Any:
        if "disable_lower_builtin" in old.annotations:
            return old
        large.append(old.buffer)
        return tirx.Evaluate(0)

    body, own = function.body, []
    if isinstance(body, s_tir.SBlockRealize) and not body.block.iter_vars:
        body, own = body.block.body, body.block.alloc_buffers
    for change in ((tirx.For, serial), (tirx.AssertStmt, trap), (tirx.AllocBuffer, allocation)):
        body = tvm_ffi.structural_map(body, change)
    moved = {b: tirx.decl_buffer(b.shape, b.dtype, "scratch", layout=None) for b in large}
    body = tvm_ffi.structural_map(body, (tvm.ir.Var, lambda var: moved.get(var, var)))
    return _with_launches(function, [*own, *moved.values()], [_launch(1, 1, lambda _: body)])


def _launch(blocks: dims.Dim, threads: int, body: Callable[[Expr], loops.Stmt]) -> loops.Stmt:
    """`body` gets the number of its thread among all."""
    block, thread = tirx.Var("block", "int64"), tirx.Var("thread", "int64")
    statement = body(block * threads + thread)
    for var, extent, tag in ((thread, threads, "threadIdx.x"), (block, blocks, "blockIdx.x")):
        binding = tirx.IterVar(None, var, tirx.IterVar.ThreadIndex, tag)
        bounds = dims.as_expr(0), dims.as_expr(extent)
        statement = tirx.For(var, *bounds, tirx.ForKind.THREAD_BINDING, statement, binding)
    return statement


def _with_launches(
    function: tirx.PrimFunc, buffers: Sequence[Buffer], launches: list[loops.Stmt]
) -> tirx.PrimFunc:
    # Not as a block's buffers, which TVM would move inside the launch that uses them.
    body = loops.sequence([*map(tirx.AllocBuffer, buffers), *launches])
    return function.with_body(body).with_attr("tirx.is_scheduled", True)
