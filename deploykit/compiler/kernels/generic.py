"""Schedules the stages of a kernel one after another."""

from collections.abc import Callable, Collection, Sequence

from tvm import tirx

from deploykit.compiler.kernels.elementwise.schedule import elementwise
from deploykit.compiler.kernels.reduce import reduction
from deploykit.compiler.target import Cpu
from deploykit.compiler.tir import dims, loops
from deploykit.compiler.tir.indices import with_flat_indices
from deploykit.compiler.tir.stages import Buffer, Stage


def stage_by_stage(
    stages: Sequence[Stage],
    outputs: Collection[Buffer],
    cpu: Cpu,
    own_loops: Callable[[Stage], loops.Stmt | None] = lambda _: None,
) -> loops.Stmt:
    """`own_loops` gives a family's loops for a stage, or None to leave it to the generic ones."""
    body = [tirx.AllocBuffer(stage.buffer) for stage in stages if stage.buffer not in outputs]
    for stage in stages:
        if dims.is_value(dims.product(axis.extent for axis in stage.axes), 0):
            continue
        statement = own_loops(stage)
        if statement is None:
            generic = reduction if stage.steps else elementwise
            statement = generic(with_flat_indices(stage), cpu)
        body.append(statement)
    return loops.sequence(body)
