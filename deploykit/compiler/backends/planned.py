"""The VM's library for a model that has a static plan: the plan, and bytecode that calls it."""

import itertools
from pathlib import Path

import tvm
from tvm import relax, tirx

from deploykit.compiler.backends.aot.codegen import compile_stages_for_vm
from deploykit.compiler.backends.aot.for_vm import VmPlan
from deploykit.compiler.backends.aot.plan import Operand
from deploykit.compiler.backends.aot.vm_source import vm_source
from deploykit.compiler.backends.library import link_executable, with_a_kernel
from deploykit.compiler.backends.vm import LOAD_SIZE, MAKE_SHAPE
from deploykit.compiler.calls import OBSERVED_MAIN
from deploykit.compiler.failures import compiler_step
from deploykit.compiler.target import llvm_target
from deploykit.compiler.tir import dims
from deploykit.profile.schema import Profile
from deploykit.runtime.helpers import compile_c
from deploykit.runtime.plan_entry import build_plan_entry
from deploykit.runtime.units import NATIVE

# It gives a vector of int64 in one call, where a tensor takes two.
_ALLOCATE_VECTOR = "vm.builtin.alloc_shape_heap"
_WORD_BYTES = 8


def write_planned_library(made: VmPlan, profile: Profile, path: Path, scratch: Path) -> None:
    source = scratch / "plan.c"
    with compiler_step(f"generating code for {profile.name}"):
        builder = relax.ExecBuilder()
        _emit_main(builder, made, is_observed=False)
        _emit_main(builder, made, is_observed=True)
        executable = builder.get()
        stages = compile_stages_for_vm(made.plan, made.kernels, profile, scratch)
        # TVM packs the bytecode for the target of a module of code, so it needs one.
        idle = with_a_kernel(tvm.IRModule(), profile)
        executable.mod.import_module(tirx.build(idle, llvm_target(profile)))
        source.write_text(vm_source(made))
        compile_c(profile, source, source.with_suffix(".o"), [NATIVE])
    objects = [build_plan_entry(profile), source.with_suffix(".o"), *stages]
    link_executable(executable, profile, path, scratch, objects)


def _emit_main(builder: relax.ExecBuilder, made: VmPlan, is_observed: bool) -> None:
    """The observed one first takes the observer, and whether that reads the kernels' inputs."""
    registers, machine, zero = map(builder.r, itertools.count()), builder.vm_state(), builder.imm(0)
    positions = itertools.count()

    def call(name: str, *arguments: object) -> int:
        result: int = next(registers)
        builder.emit_call(name, list(arguments), result)
        return result

    def allocated(output: Operand, sizes: int) -> int:
        loads = [each for _ in output.shape for each in (LOAD_SIZE, next(positions))]
        shape: object = output.shape
        if not dims.is_static(*output.shape):
            shape = call(MAKE_SHAPE, sizes, *map(builder.imm, (len(output.shape), *loads)))
        dtype, scope = tvm.DataType(output.dtype), builder.convert_constant("global")
        storage = call("vm.builtin.alloc_storage", machine, shape, zero, dtype, scope)
        return call("vm.builtin.alloc_tensor", storage, zero, shape, dtype)

    name, count = (OBSERVED_MAIN, 2) if is_observed else ("main", 0)
    with builder.function(name, count + made.parameter_count):
        observing = [next(registers) for _ in range(count)] or [builder.void_arg(), zero]
        given = [next(registers) for _ in range(made.parameter_count)]
        sizes, words = zero, builder.imm(made.plan.arena_bytes // _WORD_BYTES + 1)
        if made.input_count:
            axes = sum(len(output.shape) for output in made.outputs)
            sizes = call(_ALLOCATE_VECTOR, machine, builder.imm(axes + 1))
            words = call("size_plan", sizes, *given[: made.input_count])
        workspace = call(_ALLOCATE_VECTOR, machine, words)
        constants = map(tvm.runtime.tensor, made.plan.constants)
        outputs = [allocated(output, sizes) for output in made.outputs]
        builder.emit_call("run_plan", [*observing, workspace, *given, *constants, *outputs])
        builder.emit_ret(call("vm.builtin.make_tuple", *outputs))
