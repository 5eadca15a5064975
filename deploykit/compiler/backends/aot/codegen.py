"""Compiles the stages that a plan calls, each to `int stage(const Argument*)`.

The plan has checked every shape, so they take bare pointers and sizes. One that threads share first
takes the range of its iterations.
"""

import functools
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.tirx.build import codegen_build

from deploykit.compiler.backends.aot.caches import TOKEN_AXIS
from deploykit.compiler.backends.aot.plan import Call, Operand, Plan
from deploykit.compiler.backends.aot.stages import Kernel, KernelStage, is_buffer
from deploykit.compiler.backends.cpu import pass_context
from deploykit.compiler.backends.kept_code import compiled_once
from deploykit.compiler.backends.library import finished_object, with_a_kernel
from deploykit.compiler.kernels.family import routine_tag
from deploykit.compiler.parallel import in_parallel
from deploykit.compiler.target import llvm_target
from deploykit.compiler.tir import dims, loops
from deploykit.errors import InputError
from deploykit.profile.schema import Profile
from deploykit.toolchain.object_fixes import kernel_format

# TVM's number for the value in a TVMFFIAny, which `Argument` is laid out as.
_VALUE_FIELD = 15
# The first makes the entry that is replaced here, and the others must follow that.
_LAST_PASSES = ("MakePackedAPI", "FP8StorageLegalize", "BF16StorageLegalize")
# They change no kernel for a CPU, but each reads all of it.
_ACCELERATOR_PASSES = """
    AnnotateIrregularLoop InferFragment InjectDoubleBuffer InjectPermutedLayout
    InjectSoftwarePipeline InjectVirtualThread LiftThreadBinding LowerAutoCopy
    LowerCrossThreadReduction LowerThreadAllreduce LowerVtcmAlloc ManifestSharedMemoryLocalStage
    MergeSharedMemoryAllocations ThreadSync TransformMmaBufferLayout UnifyThreadBinding
    VerifyVTCMLimit
"""
FOR_ACCELERATORS = tuple(f"s_tir.{name}" for name in _ACCELERATOR_PASSES.split())
# Half of TVM's time. A routine does without: it names what it shares and places its own tests.
FOR_SPEED = (
    "s_tir.HoistIfThenElse",
    "s_tir.RenormalizeSplitPattern",
    "tirx.CommonSubexprElim",
    "tirx.RemoveNoOp",
)
_STAGES_IN_AN_OBJECT = 16
_MOST_OBJECTS = 12


def compile_stages(
    plan: Plan, kernels: Mapping[str, Kernel], profile: Profile, scratch: Path
) -> Path:
    """One object file that needs no runtime."""
    path = scratch / "kernels.o"
    return _object_of(_name_stages(plan), plan, kernels, profile, path, has_runtime=False)


def compile_stages_for_vm(
    plan: Plan, kernels: Mapping[str, Kernel], profile: Profile, scratch: Path
) -> list[Path]:
    """Object files, which are made side by side. Their number does not depend on the machine."""
    calls = list(_name_stages(plan).items())
    count = min(math.ceil(len(calls) / _STAGES_IN_AN_OBJECT), _MOST_OBJECTS)

    def compile_share(number: int) -> Path:
        share, path = dict(calls[number::count]), scratch / f"kernels{number}.o"
        return _object_of(share, plan, kernels, profile, path, has_runtime=True)

    tasks = [functools.partial(compile_share, number) for number in range(count)]
    return in_parallel(f"generating code for {profile.name}", tasks)


def _object_of(
    calls: Mapping[str, Call],
    plan: Plan,
    kernels: Mapping[str, Kernel],
    profile: Profile,
    path: Path,
    has_runtime: bool,
) -> Path:
    functions = {name: _function(call, kernels[call.kernel.name]) for name, call in calls.items()}

    def compile_() -> None:
        built = _module_of(functions, calls, plan.alignment, profile, keeps_messages=has_runtime)
        if not has_runtime:
            _check_needs_no_runtime(built.inspect_source("ll"), calls)
        written = path.with_suffix(f".{kernel_format(profile)}")
        built.write_to_file(str(written), kernel_format(profile))
        finished_object(written, profile)

    entries = [(call.tasks is None, sorted(_unaligned(call))) for call in calls.values()]
    module, settings = tvm.IRModule(functions), [entries, plan.alignment, has_runtime]
    return compiled_once(path, compile_, module, llvm_target(profile), profile, settings)


def _name_stages(plan: Plan) -> dict[str, Call]:
    """Gives each call its symbol, and returns the first call of each symbol."""
    first_calls: dict[object, Call] = {}
    for call in plan.calls:
        variant = tuple(call.in_place), tuple(call.pitched), _unaligned(call)
        key = call.kernel.name, call.stage, variant
        if key not in first_calls:
            call.symbol = f"stage{len(first_calls)}_{call.kernel.name[:48]}"
        call.symbol = first_calls.setdefault(key, call).symbol
    return {call.symbol: call for call in first_calls.values()}


def _module_of(
    functions: Mapping[str, tirx.PrimFunc],
    calls: Mapping[str, Call],
    alignment: int,
    profile: Profile,
    keeps_messages: bool,
) -> tvm.runtime.Module:
    """A module of LLVM's that defines those symbols."""
    target = llvm_target(profile)
    pipeline, finish, _ = tirx.get_tir_pipeline("default")
    bind, module = tirx.transform.BindTarget(target.with_host(target)), tvm.IRModule()
    last_passes = [f"tirx.{name}" for name in _LAST_PASSES]
    routines = {name: f for name, f in functions.items() if routine_tag(f).family}
    others = {name: f for name, f in functions.items() if name not in routines}
    for group, needless in ((routines, FOR_SPEED), (others, ())):
        with pass_context(without=[*last_passes, *FOR_ACCELERATORS, *needless]):
            module.update(pipeline(bind(tvm.IRModule(group))))
    for name, call in calls.items():
        function = module[name]
        if not keeps_messages:
            function = function.with_body(_without_messages(function.body))
        module[name] = _with_entry(function, call, alignment, target)
    with pass_context():
        for name in _LAST_PASSES[1:]:
            module = getattr(tirx.transform, name)()(module)
        return codegen_build(finish()(with_a_kernel(module, profile)), target)


def _unaligned(call: Call) -> frozenset[int]:
    operands = enumerate(call.arguments)
    return frozenset(i for i, a in operands if isinstance(a, Operand) and a.block.is_callers)


def _function(call: Call, kernel: Kernel) -> tirx.PrimFunc:
    stage: KernelStage = kernel.stages[call.stage]
    parameters = stage.parameters
    # LLVM is told that no two arrays overlap, so one that is overwritten must be the result itself.
    merged = {parameters[source]: parameters[target] for source, target in call.in_place}
    for position in call.pitched:
        cache, pitch = parameters[position], tirx.Var("pitch", "int64")
        shape = [pitch if axis == TOKEN_AXIS else size for axis, size in enumerate(cache.shape)]
        parameters[position] = tirx.decl_buffer(shape, cache.dtype, "cache", layout=None)
        parameters.insert(len(parameters) - stage.private, pitch)
        merged[cache] = parameters[position]
    body = tvm_ffi.structural_map(stage.body, (tvm.ir.Var, lambda var: merged.get(var, var)))
    function = tirx.PrimFunc(parameters, body, attrs=kernel.function.attrs)
    return function.with_attr("global_symbol", call.symbol)


def _with_entry(function: tirx.PrimFunc, call: Call, alignment: int, target: Any) -> tirx.PrimFunc:
    arguments = tirx.Var("arguments", "handle")
    bounds = [] if call.tasks is None else [tirx.Var(name, "int64") for name in ("begin", "end")]
    declarations: list[loops.Stmt] = []
    offsets: set[tvm.ir.Var] = set()
    for position, var in enumerate([*bounds, *function.params]):
        if not is_buffer(var):
            value = tirx.tvm_struct_get(arguments, position, _VALUE_FIELD, "int64")
            declarations.append(tirx.Bind(var, value.astype(var.ty.dtype)))
            continue
        for offset in set(dims.symbols_in(var.elem_offset)) - offsets:
            offsets.add(offset)
            declarations.append(tirx.Bind(offset, tirx.const(0, offset.ty.dtype)))
        pointer = tirx.tvm_struct_get(arguments, position, _VALUE_FIELD, arguments.ty)
        declarations.append(tirx.DeclBuffer(var, data=tirx.reinterpret(var.data.ty, pointer)))

    # That scope becomes a function of its own, whose pointers LLVM knows to be distinct.
    body = _between(function.body, bounds) if bounds else function.body
    body = tirx.AttrStmt(0, "compute_scope", tvm.ir.StringImm(f"{call.symbol}_compute_"), body)
    body = loops.sequence([*declarations, body, tirx.Return(tirx.const(0, "int32"))])
    for position, var in enumerate(function.params):
        if is_buffer(var) and position not in _unaligned(call):
            body = tirx.AttrStmt(var, "storage_alignment", tirx.const(alignment, "int32"), body)
    attributes = {"global_symbol": call.symbol, "target": target, "tirx.noalias": True}
    return tirx.PrimFunc([arguments], body, tvm.ir.PrimType("int32")).with_attr(attributes)


def _between(body: loops.Stmt, bounds: Sequence[tvm.ir.Var]) -> loops.Stmt:
    """Its parallel loops run only those iterations. By now their indices have been narrowed."""

    def clipped(old: Any) -> Any:
        if old.kind != tirx.ForKind.PARALLEL:
            return old
        begin, end = (bound.astype(old.loop_var.ty.dtype) for bound in bounds)
        first, last = tirx.max(old.min, begin), tirx.min(old.min + old.extent, end)
        return tirx.For(old.loop_var, first, last - first, tirx.ForKind.SERIAL, old.body)

    return tvm_ffi.structural_map(body, (tirx.For, clipped))


def _without_messages(body: loops.Stmt) -> loops.Stmt:
    """The caller gets only a status, so each check's text would be dead weight."""
    return tvm_ffi.structural_map(
        body, (tirx.AssertStmt, lambda check: loops.require(check.condition, "", ""))
    )


def _check_needs_no_runtime(code: str, calls: Mapping[str, Call]) -> None:
    for name, body in re.findall(r"^define [^\n]*@(\w+)\(.*?\n(.*?)^}", code, re.M | re.S):
        if re.search(r"@_*TVM(Backend|FFIFunctionCall|FFIEnv)", body):
            kernel = calls[name.removesuffix("_compute_")].kernel
            subject = ", ".join(kernel.nodes) or kernel.name
            raise InputError(f"{subject} needs a function of TVM's runtime")
