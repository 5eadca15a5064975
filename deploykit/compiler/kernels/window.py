"""Small windows whose taps are written out: depthwise convolution and pooling.

They need no padded copy. Where no tap meets the padding, a copy of the loops runs without tests.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from tvm import tirx

from deploykit.compiler.building.context import Context
from deploykit.compiler.building.emitter import define
from deploykit.compiler.kernels.family import Family, FusedKernel, tagged
from deploykit.compiler.kernels.generic import stage_by_stage
from deploykit.compiler.kernels.vectorizing import is_strided, vector_lanes, with_interior
from deploykit.compiler.target import Cpu
from deploykit.compiler.tir import dims, loops
from deploykit.compiler.tir.inlining import inline_stages
from deploykit.compiler.tir.stages import Expr, Stage, branch_tests, loads
from deploykit.compiler.tuning.choices import Parameters, stored_as


@dataclass(frozen=True)
class WindowParameters(Parameters):
    """The size of a patch of neighbouring windows, which share their loads."""

    patch_columns: int = stored_as("strip")
    patch_rows: int = stored_as("strip_rows")


@dataclass(frozen=True)
class Window(Family):
    name: ClassVar[str] = "window"
    parameters: WindowParameters

    def schedule(self, kernel: FusedKernel, cpu: Cpu) -> loops.Stmt:
        def own_loops(stage: Stage) -> loops.Stmt | None:
            if self.parameters == WindowParameters() or not _suits_patches(stage):
                return None
            return _in_patches(stage, self.parameters, cpu)

        stages = inline_stages(kernel.stages, kernel.outputs)
        return stage_by_stage(stages, kernel.outputs, cpu, own_loops)


def define_window(
    context: Context, shape: Sequence[dims.Dim], element: Callable[..., Any], name: str
) -> Any:
    """`shape` is channels last."""
    family = Window(WindowParameters.read(context.choices))
    return define(shape, element, name, notes=tagged(family, context.choices))


def _suits_patches(stage: Stage) -> bool:
    """Whether it is [batch, ..., row, column, channel], with padding as its only branch."""
    if stage.steps or len(stage.axes) < 4:
        return False
    is_fixed = dims.is_static(*(axis.extent for axis in stage.axes[-3:]))
    branches_on_data = any(map(loads, branch_tests(stage.value)))
    return is_fixed and is_strided(stage, stage.axes[-1]) and not branches_on_data


def _in_patches(stage: Stage, parameters: WindowParameters, cpu: Cpu) -> loops.Stmt:
    """The last patch of a row or column moves back, and stores some values a second time."""
    *outer, rows, columns, channels = (axis.extent for axis in stage.axes)
    height = min(parameters.patch_rows or 1, rows)
    width = min(parameters.patch_columns or 1, columns)
    lanes = vector_lanes(stage, cpu.lanes(stage.dtype), cpu.computes_halves)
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
