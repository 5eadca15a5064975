"""A schedule for small windows: a patch of neighbours at once, which share their loads."""

import itertools

import tvm
from tvm import tirx

from deploykit.compiler import dims
from deploykit.compiler.schedules import loops
from deploykit.compiler.schedules.generic import is_strided, vector_lanes, with_interior
from deploykit.compiler.schedules.stages import Expr, Stage, find, is_call, loads
from deploykit.compiler.target import Cpu


def suits_strips(stage: Stage, cpu: Cpu) -> bool:
    """`stage` must be [batch, ..., row, column, channel], with padding as its only branch."""
    if not (cpu.choices.strip or cpu.choices.strip_rows) or stage.steps or len(stage.axes) < 4:
        return False
    fixed = dims.is_static(*(axis.extent for axis in stage.axes[-3:]))
    return fixed and is_strided(stage, stage.axes[-1]) and not any(map(loads, _tests(stage.value)))


def strips(stage: Stage, cpu: Cpu) -> loops.Stmt:
    """The last patch of a row or column moves back, and stores some values a second time."""
    *outer, rows, columns, channels = (axis.extent for axis in stage.axes)
    height, width = min(cpu.choices.strip_rows or 1, rows), min(cpu.choices.strip or 1, columns)
    lanes = vector_lanes(stage, cpu.lanes(stage.dtype))
    offsets = list(itertools.product(range(height), range(width)))

    def patch(before: list[Expr], top: Expr, left: Expr) -> loops.Stmt:
        def vectors(channel: Expr, _: Expr) -> loops.Stmt:
            places = ([*before, top + down, left + across, channel] for down, across in offsets)
            return loops.sequence(
                loops.store(stage.buffer, place, stage.value_at(place)) for place in places
            )

        return loops.in_vectors(channels, lanes, vectors)

    def line(index: list[Expr]) -> loops.Stmt:
        top = tirx.min(index[-1] * height, rows - height)

        def at(number: Expr) -> loops.Stmt:
            corner = [top, tirx.min(number * width, columns - width)]
            return loops.let(corner, lambda place: with_interior(patch(index[:-1], *place)))

        return loops.loop(dims.ceil_div(columns, width), at)

    return loops.tasks([*outer, dims.ceil_div(rows, height)], stage.work, line)


def _tests(value: Expr) -> list[Expr]:
    return [call.args[0] for call in find(value, tvm.ir.Call) if is_call(call, "if_then_else")]
