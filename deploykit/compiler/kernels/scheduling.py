"""Schedules a fused kernel for a CPU: by its family, or else stage by stage."""

from tvm import tirx

from deploykit.compiler.building.backend import Scheduled
from deploykit.compiler.kernels.family import (
    Family,
    FusedKernel,
    Routine,
    as_terms,
    count_operations,
    find_anchor,
    multiplied_dtype,
    routine_tag,
    tensors_of,
)
from deploykit.compiler.kernels.generic import stage_by_stage
from deploykit.compiler.target import Cpu
from deploykit.compiler.tir.approximations import approximated
from deploykit.compiler.tir.inlining import inline_stages
from deploykit.compiler.tir.stages import read_stages
from deploykit.compiler.tir.temporaries import without_lets


def schedule_kernel(
    function: tirx.PrimFunc, cpu: Cpu, approximates: bool, portable: bool = False
) -> Scheduled:
    tag = routine_tag(function)
    if isinstance(tag.family, Routine):
        routine, buffers = tag.family.portable() if portable else tag.family, tensors_of(function)
        body = routine.write(buffers, cpu)
        if approximates and routine.has_functions:
            body = approximated(body)
        return Scheduled(
            function.with_body(without_lets(body)),
            kind=routine.name,
            tuned=bool(tag.choices),
            needs_target=routine != routine.portable(),
            work=as_terms([routine.work(buffers)], buffers),
            multiplies=str(buffers[0].dtype),
        )
    stages = read_stages(function)
    if stages is None:
        return Scheduled(function)
    work, outputs = count_operations(function, stages), frozenset(function.params)
    anchor, tag = find_anchor(stages)
    family = tag.family.portable() if tag.family and portable else tag.family
    if anchor and isinstance(family, Family):
        body = family.schedule(FusedKernel(stages, outputs, anchor), cpu)
    else:
        body = stage_by_stage(inline_stages(stages, outputs), outputs, cpu)
    if approximates:
        body = approximated(body)
    return Scheduled(
        function.with_body(without_lets(body)),
        kind=family.name if family else "generic",
        tuned=bool(tag.choices),
        needs_target=family is not None and family != family.portable(),
        work=work,
        multiplies=multiplied_dtype(anchor) if anchor else None,
    )
