"""Folds stages into their readers, so that a chain of operators makes one pass over memory."""

from collections.abc import Collection, Sequence

import tvm
import tvm_ffi
from tvm import tirx
from tvm.target.codegen import llvm_lookup_intrinsic_id

from deploykit.compiler.tir import dims
from deploykit.compiler.tir.indices import with_plain_indices
from deploykit.compiler.tir.stages import (
    Buffer,
    Expr,
    Stage,
    find,
    is_call,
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
        stage.value = with_plain_indices(stage).value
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
    first, *others = loads(reader.value, stage.buffer)
    is_repeated = others and all(tvm_ffi.structural_equal(first, other) for other in others)
    if reads_in_place(reader, stage):
        value = stage.value_at([axis.var for axis in reader.axes])
    elif is_repeated and is_costly(stage) and not _is_guarded(stage, reader):
        value = stage.value_at(list(first.indices))
    else:
        reader.value = replace_loads(reader.value, stage.buffer, stage.value_at)
        return
    reader.value = named(value, lambda v: replace_loads(reader.value, stage.buffer, lambda _: v))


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
    # Under a test, as in a Concat or a Pad, a Let could not become a temporary.
    is_guarded = any(_is_guarded(stage, reader) for reader in readers)
    if is_guarded and (find(stage.value, tirx.Let) or is_costly(stage)):
        return False
    if len(readers) == 1 and reads_in_place(readers[0], stage):
        return True
    own_loads = len(loads(stage.value))
    for reader in readers:
        added = len(loads(reader.value, stage.buffer)) * (own_loads - 1)
        if added > 0 and len(loads(reader.value)) + added > _MOST_LOADS:
            return False
    if not is_costly(stage) and len(_data_loads(stage)) <= 1:
        return True
    if len(readers) == 1 and _reads_each_once(readers[0], stage):
        return True
    computed_once = len(readers) == 1 and not dims.provably(readers[0].work > stage.work)
    return computed_once and (dims.same(readers[0].work, stage.work) or not is_costly(stage))


def _is_guarded(stage: Stage, reader: Stage) -> bool:
    calls = find(reader.value, tvm.ir.Call)
    return any(is_call(call, "if_then_else") and loads(call, stage.buffer) for call in calls)


def _data_loads(stage: Stage) -> list[Expr]:
    """Not those of an index, or of one number such as a Pad's fill."""
    indices = loads([index for load in loads(stage.value) for index in load.indices])
    return [x for x in loads(stage.value) if x.indices and not any(map(x.same_as, indices))]


def _reads_each_once(reader: Stage, source: Stage) -> bool:
    """As a Concat or a Pad does, though it is larger."""
    read = loads(reader.value, source.buffer)
    if reader.steps or len(read) > 1 or len(reader.axes) != len(source.axes):
        return False
    return all(
        dims.is_value(axis.extent, 1) or dims.is_static(dims.plain(index - axis.var))
        for index, axis in zip(read[0].indices, reader.axes, strict=True)
    )


def is_costly(stage: Stage) -> bool:
    calls = find(stage.value, tvm.ir.Call)
    return bool(find(stage.value, tirx.Div)) or not all(map(_is_cheap, calls))


def _is_cheap(call: Expr) -> bool:
    if is_call(call, "call_llvm_pure_intrin"):
        return bool(call.args[0].value == llvm_lookup_intrinsic_id("llvm.maximum"))
    return bool(call.op.name.endswith(_CHEAP_CALLS))
