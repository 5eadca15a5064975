"""What is done to an accumulator as it is stored: bias, residual, activation, requantization."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from tvm import tirx

from deploykit.compiler.kernels.family import FusedKernel
from deploykit.compiler.kernels.generic import stage_by_stage
from deploykit.compiler.kernels.strides import strides_of
from deploykit.compiler.kernels.vectorizing import vector_lanes
from deploykit.compiler.target import Cpu
from deploykit.compiler.tir import dims, loops
from deploykit.compiler.tir.inlining import inline, inline_stages, readers_of, reads_in_place
from deploykit.compiler.tir.stages import Buffer, Expr, Stage, loads, replace_loads


@dataclass(frozen=True)
class Epilogue:
    """All the elementwise operators that were fused behind a reduction, as one formula."""

    stage: Stage
    accumulators: Buffer
    cpu: Cpu

    @property
    def shape(self) -> list[dims.Dim]:
        return [axis.extent for axis in self.stage.axes]

    def lanes(self, most: int) -> int:
        return vector_lanes(self.stage, most, self.cpu.computes_halves)

    @property
    def formula(self) -> Expr:
        """All that one element touches: its operands, and last its place in the result."""
        own = loops.load(self.stage.buffer, *(axis.var for axis in self.stage.axes))
        unknown = tirx.Var("accumulator", str(self.accumulators.dtype))
        value = replace_loads(self.stage.value, self.accumulators, lambda _: unknown)
        return tirx.call_extern("int32", "", value, own)

    def prefetches(self, index: list[Expr], axis: int, ahead: int) -> list[loops.Stmt]:
        """For the result, and operands such as a residual, at `ahead` more along the axis."""
        found, outer = [], self.stage.axes[min(axis, len(index) - 2) : -1]
        for load in loads(self.formula):
            strides = strides_of(load, self.stage.axes[axis:]) or [0]
            if strides[0] and strides[-1] == 1 and any(strides_of(load, outer) or []):
                element = replace(self.stage, value=load).value_at(index)
                found.append(loops.prefetch(element, ahead * strides[0], level=1))
        return found

    def store(self, accumulator: Expr, index: list[Expr]) -> loops.Stmt:
        """Stores one element of the result."""
        value = replace_loads(self.stage.value, self.accumulators, lambda _: accumulator)
        element = replace(self.stage, value=value).value_at(index)
        return loops.store(self.stage.buffer, index, element)


def with_epilogue(
    kernel: FusedKernel,
    cpu: Cpu,
    loops_for: Callable[[Epilogue], loops.Stmt],
    prologue: Sequence[Stage] = (),
) -> loops.Stmt:
    """Schedules a kernel whose family computes the anchor and the `prologue` in its own loops."""
    (reader,) = readers_of(kernel.anchor, kernel.stages)
    kept = kernel.outputs | {stage.buffer for stage in (*prologue, reader)}
    owned = (kernel.anchor, *prologue)
    stages = [stage for stage in inline_stages(kernel.stages, kept) if stage not in owned]
    epilogue = Epilogue(_absorb_readers(reader, stages, kernel.outputs), kernel.anchor.buffer, cpu)

    def own_loops(stage: Stage) -> loops.Stmt | None:
        return loops_for(epilogue) if stage is epilogue.stage else None

    return stage_by_stage(stages, kernel.outputs, cpu, own_loops)


def _absorb_readers(stage: Stage, stages: list[Stage], outputs: Collection[Buffer]) -> Stage:
    """Merges a stage into its only reader, for as long as that reads it place for place."""
    while stage.buffer not in outputs:
        readers = readers_of(stage, stages)
        if len(readers) != 1 or not reads_in_place(readers[0], stage):
            break
        inline(stage, readers[0])
        stages.remove(stage)
        stage = readers[0]
    return stage
