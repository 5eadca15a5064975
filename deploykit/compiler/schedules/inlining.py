"""Folds stages into their readers, so that a chain of operators makes one pass over memory."""

from collections.abc import Collection, Sequence

import tvm
import tvm_ffi
from tvm import tirx

from deploykit.compiler import dims
from deploykit.compiler.schedules import loops
from deploykit.compiler.schedules.stages import (
    Buffer,
    Expr,
    Stage,
    find,
    loads,
    named,
    replace_loads,
)

# A value that is used twice is copied, so a chain of such steps would double at each.
_MOST_LOADS = 48
_CHEAP_CALLS = ("if_then_else", "likely", "reinterpret")


def inline_stages(stages: Sequence[Stage], kept: Collection[Buffer]) -> list[Stage]:
    remaining = list(stages)
    for stage in reversed(stages):
        if not stage.steps and stage.buffer not in kept:
            readers = readers_of(stage, remaining)
            if _is_worth_inlining(stage, readers):
                for reader in readers:
                    inline(stage, reader)
                remaining.remove(stage)
    return remaining


def readers_of(stage: Stage, stages: Sequence[Stage]) -> list[Stage]:
    return [other for other in stages if loads(other.value, stage.buffer)]


def inline(stage: Stage, reader: Stage) -> None:
    if reads_in_place(reader, stage):
        value = stage.value_at([axis.var for axis in reader.axes])
        reader.value = named(
            value, lambda v: replace_loads(reader.value, stage.buffer, lambda _: v)
        )
    else:
        reader.value = replace_loads(reader.value, stage.buffer, stage.value_at)


def reads_in_place(reader: Stage, source: Stage) -> bool:
    if reader.steps or len(reader.axes) != len(source.axes):
        return False
    return all(
        dims.same(own.extent, other.extent)
        and (dims.is_value(own.extent, 1) or (isinstance(i, tvm.ir.Var) and i.same_as(own.var)))
        for load in loads(reader.value, source.buffer)
        for i, own, other in zip(load.indices, reader.axes, source.axes, strict=True)
    )


def _is_worth_inlining(stage: Stage, readers: Sequence[Stage]) -> bool:
    if len(readers) == 1 and reads_in_place(readers[0], stage):
        return True
    own_loads = len(loads(stage.value))
    for reader in readers:
        added = len(loads(reader.value, stage.buffer)) * (own_loads - 1)
        if added > 0 and len(loads(reader.value)) + added > _MOST_LOADS:
            return False
    if not _is_costly(stage) and own_loads <= 1:
        return True
    computed_once = len(readers) == 1 and not dims.provably(readers[0].work > stage.work)
    return computed_once and (dims.same(readers[0].work, stage.work) or not _is_costly(stage))


def _is_costly(stage: Stage) -> bool:
    calls = find(stage.value, tvm.ir.Call)
    return bool(find(stage.value, tirx.Div)) or any(
        not c.op.name.endswith(_CHEAP_CALLS) for c in calls
    )


def with_lets_kept(body: loops.Stmt) -> loops.Stmt:
    """Stops TVM from expanding each Let, which takes exponential time and reorders arithmetic.

    It leaves alone a value that reads memory. So each is multiplied by a stored 1, which LLVM
    then sees through.
    """

    def pinned(statement: loops.Stmt) -> loops.Stmt:
        def with_one(one: Buffer) -> loops.Stmt:
            def pin(let: Expr) -> Expr:
                if not str(let.var.ty).startswith("float") or loads(let.value):
                    return let
                return tirx.Let(
                    let.var, let.value * loops.load(one, 0).astype(let.var.ty), let.body
                )

            setting = loops.store(one, [0], tirx.const(1, "float32"))
            return loops.sequence([setting, tvm_ffi.structural_map(statement, (tirx.Let, pin))])

        return (
            loops.with_scratch(1, "float32", with_one) if find(statement, tirx.Let) else statement
        )

    def visit(loop: Expr) -> loops.Stmt:
        if loop.kind != tirx.ForKind.PARALLEL:
            return loop
        return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, pinned(loop.body))

    return pinned(tvm_ffi.structural_map(body, (tirx.For, visit)))
