"""The VM's library for a model that has a static plan: the plan, and bytecode that calls it."""

from pathlib import Path

import tvm
from tvm import relax
from tvm.tirx.build import codegen_build

from deploykit.compiler.backends.aot.codegen import compile_stages_for_vm
from deploykit.compiler.backends.aot.for_vm import VmPlan
from deploykit.compiler.backends.aot.vm_source import vm_source
from deploykit.compiler.backends.library import link_executable, with_a_kernel
from deploykit.compiler.calls import OBSERVED_MAIN, STREAMED_MAIN
from deploykit.compiler.failures import compiler_step
from deploykit.compiler.target import llvm_target
from deploykit.profile.schema import Profile
from deploykit.runtime.helpers import compile_c
from deploykit.runtime.plan_entry import build_plan_entry
from deploykit.runtime.units import NATIVE

# In the order in which native/plan/vm_entry.c takes them.
_OPTIONS = ("observer", "reads_inputs", "feeds")
_BUILT_INS = ("alloc_shape_heap", "make_shape", "alloc_storage", "alloc_tensor", "make_tuple")


def write_planned_library(made: VmPlan, profile: Profile, path: Path, scratch: Path) -> None:
    source = scratch / "plan.c"
    with compiler_step(f"generating code for {profile.name}"):
        builder = relax.ExecBuilder()
        for name in _BUILT_INS:
            builder.declare_function(f"vm.builtin.{name}")
        _emit_main(builder, made, "main", [])
        _emit_main(builder, made, OBSERVED_MAIN, ["observer", "reads_inputs"])
        if made.caches:
            _emit_main(builder, made, STREAMED_MAIN, ["feeds"])
        executable = builder.get()
        stages = compile_stages_for_vm(made.plan, made.kernels, profile, scratch)
        # TVM packs the bytecode for the target of a module of code, so it needs one.
        idle = with_a_kernel(tvm.IRModule(), profile)
        executable.mod.import_module(codegen_build(idle, llvm_target(profile)))
        source.write_text(vm_source(made))
        compile_c(profile, source, source.with_suffix(".o"), [NATIVE])
    objects = [build_plan_entry(profile), source.with_suffix(".o"), *stages]
    # The executable holds no kernel, and so no LLVM IR that needs mending.
    link_executable(executable, "o", profile, path, scratch, objects)


def _emit_main(builder: relax.ExecBuilder, made: VmPlan, name: str, options: list[str]) -> None:
    """The function takes those `options` before the model's inputs."""
    first = len(options)
    count = first + made.parameter_count
    with builder.function(name, count):
        *given, result = map(builder.r, range(count + 1))
        chosen = dict.fromkeys(_OPTIONS, builder.imm(0)) | dict(zip(options, given, strict=False))
        built_ins = [builder.f(f"vm.builtin.{each}") for each in _BUILT_INS]
        tensors = [*given[first:], *map(tvm.runtime.tensor, made.plan.constants)]
        builder.emit_call(
            "run_plan", [*chosen.values(), builder.vm_state(), *built_ins, *tensors], result
        )
        builder.emit_ret(result)
