"""Schedules a kernel for a CUDA device by TVM's own rules, within the profile's limits."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import tvm
from tvm import s_tir, tirx
from tvm.s_tir import dlight

from deploykit.compiler.backends.cuda.launches import on_a_thread_each, on_one_thread
from deploykit.compiler.building.backend import Scheduled
from deploykit.compiler.kernels.family import count_operations, find_anchor
from deploykit.compiler.tir import dims
from deploykit.compiler.tir.stages import find, read_stages
from deploykit.compiler.tuning.choices import Parameters, stored_as
from deploykit.profile.schema import GpuSection

# Told of a later one, TVM uses tensor cores. They round otherwise, and take 30 s to import.
_WITHOUT_TENSOR_CORES = "sm_60"


_TO_FINAL_BUFFERS = """
    LowerCrossThreadReduction LowerInitBlock PlanAndUpdateBufferAllocationLocation
    ConvertBlocksToOpaque CompactBufferAllocation
"""


MATMUL = "gpu-matmul"


@dataclass(frozen=True)
class MatmulParameters(Parameters):
    """The block of threads and each thread's tile, by the names that TVM's rule gives them."""

    block_size_x: int = stored_as("threads_x")
    block_size_y: int = stored_as("threads_y")
    micro_size_x: int = stored_as("tile_x")
    micro_size_y: int = stored_as("tile_y")
    micro_size_k: int = stored_as("tile_k")


def schedule_for_gpu(
    function: tirx.PrimFunc, gpu: GpuSection, target: tvm.target.Target, uses_rules: bool
) -> Scheduled:
    stages = read_stages(function) or []
    choices, work = find_anchor(stages)[1].choices, count_operations(function, stages)
    target = tvm.target.Target({**target.export(), "arch": _WITHOUT_TENSOR_CORES})
    reduces = any(stage.steps for stage in stages)
    rules = _rules(MatmulParameters.read(choices)) if uses_rules and reduces else ()
    for kind, rule in rules:
        try:
            schedule = rule.apply(function, target, False)
            if not schedule or not fits(schedule.mod["main"], gpu):
                continue
        except Exception:  # A rule that does not suit a kernel often raises, or writes bad loops.
            continue
        scheduled = schedule.mod["main"].with_attr("tirx.is_scheduled", True)
        tuned = bool(choices) and kind == MATMUL
        return Scheduled(scheduled, kind, tuned, needs_target=True, work=work)
    if stages:
        scheduled = on_a_thread_each(function, stages, gpu.threads_per_block)
        return Scheduled(scheduled, "generic", needs_target=True, work=work)
    return Scheduled(on_one_thread(function), needs_target=True, work=work)


def fits(function: tirx.PrimFunc, gpu: GpuSection) -> bool:
    """Whether each launch is within the limits, with its buffers at their final sizes."""
    module = tvm.IRModule({"main": function})
    for name in _TO_FINAL_BUFFERS.split():
        module = getattr(s_tir.transform, name)()(module)
    body = module["main"].body
    root = body.block.body if isinstance(body, s_tir.SBlockRealize) else body
    for launch in root.seq if isinstance(root, tirx.SeqStmt) else [root]:
        bound = [
            (loop.thread_binding.thread_tag, dims.plain(loop.extent))
            for loop in find(launch, tirx.For)
            if loop.thread_binding is not None
        ]
        threads = {tag: extent for tag, extent in bound if tag.startswith("threadIdx")}
        buffers = [
            b
            for block in find(launch, s_tir.SBlock)
            for b in block.alloc_buffers
            if b.scope().startswith("shared")
        ]
        sizes = [dims.product([*b.shape, np.dtype(str(b.dtype)).itemsize]) for b in buffers]
        padded = [
            dims.plain(b.shape[0] * b.strides[0] * np.dtype(str(b.dtype)).itemsize)
            if b.strides
            else size
            for b, size in zip(buffers, sizes, strict=True)
        ]
        if not bound or not dims.is_static(*threads.values(), *padded):
            return False
        if (
            math.prod(threads.values()) > gpu.threads_per_block
            or sum(padded) > 1024 * gpu.shared_memory_kb
        ):
            return False
    return True


def _rules(parameters: MatmulParameters) -> Iterator[tuple[str, Any]]:
    def configs(target: tvm.target.Target) -> Any:
        chosen = {name: value for name, value in asdict(parameters).items() if value}
        return replace(dlight.gpu.Matmul().get_configs(target), **chosen)

    matmul = dlight.gpu.Matmul()
    matmul.get_configs = configs
    yield MATMUL, matmul
    yield "gpu-gemv", dlight.gpu.GEMV()
    yield "gpu-reduction", dlight.gpu.Reduction()
    yield "gpu-reduction", dlight.gpu.GeneralReduction()
