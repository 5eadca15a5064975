"""Schedules one fused kernel, stage by stage."""

from collections.abc import Collection

from tvm import tirx

from deploykit.compiler import dims
from deploykit.compiler.schedules import generic, loops
from deploykit.compiler.schedules.approximations import approximated
from deploykit.compiler.schedules.inlining import (
    inline,
    inline_stages,
    readers_of,
    reads_in_place,
)
from deploykit.compiler.schedules.stages import Buffer, Stage, read_stages
from deploykit.compiler.schedules.temporaries import without_lets
from deploykit.compiler.schedules.tiled import ROW_AXES, tiled
from deploykit.compiler.schedules.winograd import PATCHES, WINOGRAD, winograd
from deploykit.compiler.schedules.words import WORD_PARTS
from deploykit.compiler.target import Cpu


def schedule_kernel(function: tirx.PrimFunc, cpu: Cpu) -> tuple[tirx.PrimFunc, str]:
    """The scheduled kernel, and the kind of schedule: winograd, tiled, window, generic or plain."""
    stages = read_stages(function)
    if stages is None:
        return function, "plain"
    outputs, kind = set(function.params), "window" if _noted(stages, generic.WINDOW) else "generic"
    patches, totals = (_noted(stages, *notes) for notes in ([PATCHES], [ROW_AXES, WINOGRAD]))
    result = readers_of(totals, stages)[0] if totals else None
    stages = inline_stages(stages, outputs | {s.buffer for s in (patches, result) if s})
    stages = [stage for stage in stages if stage not in (patches, totals)]
    result = result and _absorb_reader(result, stages, outputs)

    body = [tirx.AllocBuffer(stage.buffer) for stage in stages if stage.buffer not in outputs]
    for stage in stages:
        if dims.is_value(dims.product(axis.extent for axis in stage.axes), 0):
            continue
        if totals and stage is result:
            body.append(
                winograd(patches, totals, stage, cpu) if patches else tiled(totals, stage, cpu)
            )
        else:
            body.append((generic.reduction if stage.steps else generic.elementwise)(stage, cpu))
    kind = "winograd" if patches else "tiled" if totals else kind
    statement = approximated(loops.sequence(body)) if cpu.approximate else loops.sequence(body)
    return function.with_body(without_lets(statement)), kind


def names_instructions(function: tirx.PrimFunc) -> bool:
    return _noted(read_stages(function) or [], WORD_PARTS) is not None


def _noted(stages: list[Stage], *notes: str) -> Stage | None:
    return next((stage for stage in stages if any(note in stage.notes for note in notes)), None)


def _absorb_reader(result: Stage, stages: list[Stage], outputs: Collection[Buffer]) -> Stage:
    """The stage that stores a tile: the bias and activation, if they read it place for place."""
    readers = readers_of(result, stages)
    if result.buffer in outputs or len(readers) != 1 or not reads_in_place(readers[0], result):
        return result
    inline(result, readers[0])
    stages.remove(result)
    return _absorb_reader(readers[0], stages, outputs)
