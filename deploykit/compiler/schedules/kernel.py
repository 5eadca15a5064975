"""Schedules one fused kernel, stage by stage."""

from collections.abc import Collection

import tvm
from tvm import tirx

from deploykit.compiler import dims
from deploykit.compiler.schedules import generic, loops
from deploykit.compiler.schedules.inlining import inline, inline_stages, readers_of
from deploykit.compiler.schedules.stages import Buffer, Stage, loads, read_stages
from deploykit.compiler.schedules.tiled import ROW_AXES, tiled
from deploykit.compiler.target import Cpu


def schedule_kernel(function: tirx.PrimFunc, cpu: Cpu) -> tuple[tirx.PrimFunc, str]:
    """The scheduled kernel, and the kind of schedule: tiled, generic or plain."""
    stages = read_stages(function)
    if stages is None:
        return function, "plain"
    outputs = set(function.params)
    totals = next((stage for stage in stages if ROW_AXES in stage.notes), None)
    result = readers_of(totals, stages)[0] if totals else None
    stages = inline_stages(stages, outputs | ({result.buffer} if result else set()))
    if totals and result:
        stages.remove(totals)
        result = _absorb_reader(result, stages, outputs)

    body = [tirx.AllocBuffer(stage.buffer) for stage in stages if stage.buffer not in outputs]
    for stage in stages:
        if dims.is_value(dims.product(axis.extent for axis in stage.axes), 0):
            continue
        if totals and stage is result:
            body.append(tiled(totals, stage, cpu))
        else:
            body.append((generic.reduction if stage.steps else generic.elementwise)(stage, cpu))
    return function.with_body(loops.sequence(body)), "tiled" if totals else "generic"


def _absorb_reader(result: Stage, stages: list[Stage], outputs: Collection[Buffer]) -> Stage:
    """The stage that stores a tile: the bias and activation, if they read it place for place."""
    readers = readers_of(result, stages)
    if result.buffer in outputs or len(readers) != 1 or not _reads_in_place(readers[0], result):
        return result
    inline(result, readers[0])
    stages.remove(result)
    return readers[0]


def _reads_in_place(reader: Stage, source: Stage) -> bool:
    if reader.steps or len(reader.axes) != len(source.axes):
        return False
    return all(
        dims.same(own.extent, other.extent)
        and (
            dims.is_value(own.extent, 1)
            or (isinstance(index, tvm.ir.Var) and index.same_as(own.var))
        )
        for load in loads(reader.value, source.buffer)
        for index, own, other in zip(load.indices, reader.axes, source.axes, strict=True)
    )
