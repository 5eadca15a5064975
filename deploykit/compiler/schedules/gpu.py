"""Schedules a kernel for a CUDA device by TVM's own rules, within the profile's limits."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.s_tir import dlight

from deploykit.compiler import choices, dims
from deploykit.compiler.schedules import loops
from deploykit.compiler.schedules.kernel import Scheduled
from deploykit.compiler.schedules.stages import find, read_stages
from deploykit.compiler.schedules.work import count_operations
from deploykit.profile.schema import GpuSection

# Told of a later one, TVM uses tensor cores. They round otherwise, and take 30 s to import.
_WITHOUT_TENSOR_CORES = "sm_60"


_TO_FINAL_BUFFERS = """
    LowerCrossThreadReduction LowerInitBlock PlanAndUpdateBufferAllocationLocation
    ConvertBlocksToOpaque CompactBufferAllocation
"""


def schedule_for_gpu(
    function: tirx.PrimFunc, gpu: GpuSection, target: tvm.target.Target, plainly: bool
) -> Scheduled:
    stages = read_stages(function) or []
    chosen = next(
        (choices.Choices.from_notes(s.notes) for s in stages if choices.NOTE in s.notes), None
    )
    work, target = (
        count_operations(function, stages),
        tvm.target.Target({**target.export(), "arch": _WITHOUT_TENSOR_CORES}),
    )
    is_routine = not stages and not any(
        block.iter_vars for block in find(function.body, s_tir.SBlock)
    )
    for kind, rule in () if is_routine else _rules(chosen or choices.Choices(), plainly):
        try:
            schedule = rule.apply(function, target, False)
            suits = schedule and fits(scheduled := schedule.mod["main"], gpu)
        except Exception:  # A rule that does not suit a kernel often raises, or writes bad loops.
            continue
        if suits:
            return Scheduled(
                scheduled.with_attr("tirx.is_scheduled", True),
                kind,
                bool(chosen) and kind == "gpu-matmul",
                True,
                work,
            )
    return Scheduled(_on_one_thread(function), "plain", False, True, work)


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


def _rules(chosen: choices.Choices, plainly: bool) -> Iterator[tuple[str, Any]]:
    def configs(target: tvm.target.Target) -> Any:
        fields = {"block_size_x": chosen.threads_x, "block_size_y": chosen.threads_y}
        fields |= {
            "micro_size_x": chosen.tile_x,
            "micro_size_y": chosen.tile_y,
            "micro_size_k": chosen.tile_k,
        }
        return replace(
            dlight.gpu.Matmul().get_configs(target), **{k: v for k, v in fields.items() if v}
        )

    matmul = dlight.gpu.Matmul()
    matmul.get_configs = configs
    if not plainly:
        yield from (("gpu-matmul", matmul), ("gpu-gemv", dlight.gpu.GEMV()))
        yield from (
            ("gpu-reduction", rule())
            for rule in (dlight.gpu.Reduction, dlight.gpu.GeneralReduction)
        )
    yield "generic", dlight.gpu.Fallback()


def _on_one_thread(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """A GPU cannot return an error, so a failed check traps, which fails the run."""
    large: list[Any] = []

    def serial(old: Any) -> Any:
        return tirx.For(old.loop_var, old.min, old.extent, tirx.ForKind.SERIAL, old.body)

    def trap(check: Any) -> Any:
        return loops.when(
            tirx.Not(check.condition), tirx.Evaluate(tirx.call_extern("void", "__trap"))
        )

    def allocation(old: Any) -> Any:
        if "disable_lower_builtin" in old.annotations:
            return old
        large.append(old.buffer)
        return tirx.Evaluate(0)

    has_root = isinstance(function.body, s_tir.SBlockRealize) and not function.body.block.iter_vars
    body, own = (
        (function.body.block.body, function.body.block.alloc_buffers)
        if has_root
        else (function.body, [])
    )
    for change in ((tirx.For, serial), (tirx.AssertStmt, trap), (tirx.AllocBuffer, allocation)):
        body = tvm_ffi.structural_map(body, change)
    moved = {b: tirx.decl_buffer(b.shape, b.dtype, "scratch", layout=None) for b in large}
    body = tvm_ffi.structural_map(body, (tvm.ir.Var, lambda var: moved.get(var, var)))
    for tag in ("threadIdx.x", "blockIdx.x"):
        var = tirx.Var("unit", "int32")
        binding = tirx.IterVar(None, var, tirx.IterVar.ThreadIndex, tag)
        body = tirx.For(var, 0, 1, tirx.ForKind.THREAD_BINDING, body, binding)
    buffers = [*own, *moved.values()]
    block = s_tir.SBlock([], [], [], "root", body, None, buffers)
    return function.with_body(s_tir.SBlockRealize([], True, block)).with_attr(
        "tirx.is_scheduled", True
    )
