"""Schedules one fused kernel, stage by stage."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from tvm import tirx

from deploykit.bundle.manifest import Term
from deploykit.compiler import choices, dims
from deploykit.compiler.schedules import generic, loops
from deploykit.compiler.schedules.approximations import approximated
from deploykit.compiler.schedules.inlining import (
    inline,
    inline_stages,
    readers_of,
    reads_in_place,
)
from deploykit.compiler.schedules.stages import Buffer, Stage, read_stages
from deploykit.compiler.schedules.strips import strips, suits_strips
from deploykit.compiler.schedules.temporaries import without_lets
from deploykit.compiler.schedules.tiled import ROW_AXES, tiled
from deploykit.compiler.schedules.winograd import PATCHES, WINOGRAD, winograd
from deploykit.compiler.schedules.words import WORD_PARTS
from deploykit.compiler.schedules.work import count_operations
from deploykit.compiler.target import Cpu


@dataclass(frozen=True)
class Scheduled:
    function: tirx.PrimFunc
    kind: str = "plain"
    """winograd, tiled, window, generic or plain."""
    tuned: bool = False
    needs_target: bool = False
    """Whether it names instructions or threads that other machines lack."""
    work: tuple[Term, ...] = ()


def schedule_kernel(function: tirx.PrimFunc, cpu: Cpu) -> Scheduled:
    stages = read_stages(function)
    if stages is None:
        return Scheduled(function)
    chosen, has_words = _noted(stages, choices.NOTE), bool(_noted(stages, WORD_PARTS))
    cpu = replace(cpu, choices=choices.Choices.from_notes(chosen.notes if chosen else {}))
    work = count_operations(function, stages)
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
        elif kind == "window" and suits_strips(stage, cpu):
            body.append(strips(stage, cpu))
        else:
            body.append((generic.reduction if stage.steps else generic.elementwise)(stage, cpu))
    kind = "winograd" if patches else "tiled" if totals else kind
    statement = approximated(loops.sequence(body)) if cpu.approximate else loops.sequence(body)
    return Scheduled(
        function.with_body(without_lets(statement)), kind, bool(chosen), has_words, work
    )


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
