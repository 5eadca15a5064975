"""From a lowered program to the libraries that TVM's VM loads: the target's, and its host twin."""

import functools
from pathlib import Path

import tvm

from deploykit.compiler.backends.aot.codegen import FOR_ACCELERATORS, FOR_SPEED
from deploykit.compiler.backends.aot.for_vm import VmPlan, plan_for_vm
from deploykit.compiler.backends.cpu import pass_context
from deploykit.compiler.backends.kept_code import compiled_once
from deploykit.compiler.backends.library import link_library
from deploykit.compiler.backends.planned import write_planned_library
from deploykit.compiler.backends.vm import lower_for_vm
from deploykit.compiler.failures import compiler_step
from deploykit.compiler.optimisations import Optimisations
from deploykit.compiler.program import LoweredProgram
from deploykit.compiler.target import llvm_target
from deploykit.profile.lookup import load_profile
from deploykit.profile.schema import Profile
from deploykit.toolchain.selection import select_toolchain

# Operations in a run, which then takes some tens of milliseconds.
_MOST_UNOPTIMISED_WORK = 10**7
_TYPICAL_SIZE = 32


def write_vm_libraries(
    program: LoweredProgram,
    profile: Profile,
    optimisations: Optimisations,
    scratch: Path,
    library: Path | None = None,
    twin: Path | None = None,
) -> None:
    """Writes those that are given a path. The program is left as it is."""
    host = load_profile("host")

    @functools.cache
    def by_kernel() -> tvm.IRModule:
        return lower_for_vm(program.module, profile, optimisations)

    if library and (planned := _plan(program, profile, optimisations)):
        write_planned_library(planned, profile, library, scratch)
    elif library and profile.gpu:
        program.backend.write_library(by_kernel(), library, scratch)
    elif library:
        write = functools.partial(program.backend.write_library, by_kernel(), library, scratch)
        linker = select_toolchain(profile).identity
        compiled_once(library, write, by_kernel(), llvm_target(profile), profile, linker)
    if twin and library and host == profile:
        twin.write_bytes(library.read_bytes())
    elif twin:
        # With no static plan, so that it checks the device's.
        module = program.for_twin(by_kernel())
        target = llvm_target(host, {"opt-level": _twin_level(program)})
        with pass_context(without=[*FOR_ACCELERATORS, *FOR_SPEED]):
            link = functools.partial(link_library, module, host, target, twin, scratch)
            compiled_once(twin, link, module, target, host)


def _twin_level(program: LoweredProgram) -> int:
    """A twin runs only a few times, so LLVM's optimising would take longer than it saves."""
    terms = (term for kernel in program.description.kernels for term in kernel.work)
    work = sum(term.factor * _TYPICAL_SIZE ** len(term.sizes) for term in terms)
    return int(work > _MOST_UNOPTIMISED_WORK)


def _plan(program: LoweredProgram, profile: Profile, optimisations: Optimisations) -> VmPlan | None:
    if profile.gpu or not optimisations.runs("StaticPlanBlockMemory"):
        return None
    with compiler_step("planning the memory"):
        return plan_for_vm(program, profile)
