"""Chooses between lines and tiles, for each part of a stage."""

from deploykit.compiler.kernels.elementwise.lines import in_lines
from deploykit.compiler.kernels.elementwise.parts import Part
from deploykit.compiler.kernels.elementwise.transposing import axis_read_along, in_tiles
from deploykit.compiler.kernels.vectorizing import innermost
from deploykit.compiler.target import Cpu
from deploykit.compiler.tir import loops
from deploykit.compiler.tir.stages import Stage


def elementwise(stage: Stage, cpu: Cpu) -> loops.Stmt:
    whole, inner = Part.whole(stage), innermost(stage.axes)
    if inner is None:
        return whole.store([], whole.value_at([]))
    whole = whole.lengthened(inner)
    parts = whole.segments(inner)
    read_along = [axis_read_along(part, inner, cpu) for part in parts]
    if all(axis is None for axis in read_along):
        return in_lines(whole, parts, inner, cpu)
    return loops.sequence(
        in_lines(part, [part], inner, cpu) if axis is None else in_tiles(part, axis, inner, cpu)
        for part, axis in zip(parts, read_along, strict=True)
    )
