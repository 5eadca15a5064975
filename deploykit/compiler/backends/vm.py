"""Lowers a program's main function for TVM's virtual machine, which allocates as it runs."""

import tvm
import tvm_ffi
from tvm import relax, tirx

from deploykit.compiler.backends.vm_control import with_control_functions
from deploykit.compiler.building.emitter import MAX_TENSOR_BYTES
from deploykit.compiler.failures import compiler_step
from deploykit.compiler.optimisations import Optimisations
from deploykit.compiler.relax_passes import (
    bindings_of,
    is_call_of,
    run_relax_passes,
    straight_functions,
)
from deploykit.compiler.target import llvm_target
from deploykit.compiler.tir import dims, loops
from deploykit.profile.schema import Profile

_ALLOCATE = "relax.builtin.alloc_tensor"
_UNPLANNED = "deploykit.unplanned"
_LOWERING = (
    *("LowerAllocTensor", "KillAfterLastUse", "LowerRuntimeBuiltin", "ComputePrimValue"),
    *("VMShapeLower", "AttachGlobalSymbol"),
)
# Its arguments are the heap, the rank, and for each size a code and a number.
_MAKE_SHAPE = "vm.builtin.make_shape"
_LOAD = 1


def lower_for_vm(
    module: tvm.IRModule, profile: Profile, optimisations: Optimisations
) -> tvm.IRModule:
    with llvm_target(profile), tvm.transform.PassContext(opt_level=3):
        explicit = run_relax_passes(
            module.clone(), ["ToNonDataflow", "CallTIRRewrite"], optimisations
        )
        # If purity went first, the plan would reuse memory that a built-in has a view of.
        planned = _with_memory_planned(explicit, optimisations)
        planned = run_relax_passes(planned, ["RemovePurityChecking"], optimisations)
        with compiler_step("defining control flow"):
            planned = with_control_functions(_with_only_inputs_checked(planned))
        lowered = run_relax_passes(planned, _LOWERING, optimisations)
        with compiler_step("checking sizes"):
            return _with_sizes_checked(_in_fixed_order(lowered))


def _with_memory_planned(module: tvm.IRModule, optimisations: Optimisations) -> tvm.IRModule:
    """Tensors share storage, apart from those with a size that is computed from symbols.

    TVM would give each of those room for the most that it can prove: for min(batch, 10**9), which
    is how exporters slice to the end, 10**9 rows.
    """

    def hidden(call: relax.Call) -> relax.Call:
        if not is_call_of(call, _ALLOCATE):
            return call
        if all(isinstance(size, tirx.IntImm | tirx.Var) for size in call.args[0].values):
            return call
        return _typed(relax.Call(relax.ExternFunc(_UNPLANNED), call.args, None, [call.ty]), call)

    def restored(call: relax.Call) -> relax.Call:
        if not isinstance(call.op, relax.ExternFunc) or call.op.global_symbol != _UNPLANNED:
            return call
        return _typed(relax.Call(tvm.ir.Op.get(_ALLOCATE), call.args), call)

    for name in straight_functions(module):
        module[name] = tvm_ffi.structural_map(module[name], (relax.Call, hidden))
    module = run_relax_passes(module, ["StaticPlanBlockMemory"], optimisations)
    for name in straight_functions(module):
        module[name] = tvm_ffi.structural_map(module[name], (relax.Call, restored))
    return module


def _typed(new: relax.Call, old: relax.Call) -> relax.Call:
    relax.expr._update_type(new, old.ty)
    return new


def _with_only_inputs_checked(module: tvm.IRModule) -> tvm.IRModule:
    """Each check is a call, and a kernel checks its own arguments. Sizes are still matched."""
    for name in straight_functions(module):
        count = sum(var.name.startswith("input") for var in module[name].params)
        module[name] = module[name].with_attr("num_input", count)
    return module


def _in_fixed_order(module: tvm.IRModule) -> tvm.IRModule:
    """TVM computes symbolic sizes in the order of their addresses, which differs between runs."""
    for name, function in module.functions_items():
        if name.name_hint.startswith("shape_func") and isinstance(function.body, tirx.SeqStmt):
            stores = sorted(function.body.seq, key=lambda store: int(store.indices[0]))
            module[name] = function.with_body(tirx.SeqStmt(stores))
    return module


def _with_sizes_checked(module: tvm.IRModule) -> tvm.IRModule:
    """A window larger than its image gives negative sizes, and two of those a positive product.

    A count of bytes that wraps round would give a kernel less memory than it writes.
    """
    checked: dict[tvm.ir.GlobalVar, set[int]] = {}
    for _, caller in module.functions_items():
        values = (
            [b.value for b in bindings_of(caller)] if isinstance(caller, relax.Function) else []
        )
        calls = [value for value in values if isinstance(value, relax.Call)]
        slots = {slot for call in calls for slot in _slots_of_shape(call)}
        for callee in (call.op for call in calls if isinstance(call.op, tvm.ir.GlobalVar)):
            if callee.name_hint.startswith("shape_func"):
                # Functions that compute alike share one.
                checked[callee] = slots & checked.get(callee, slots)
    for callee, slots in checked.items():
        module[callee] = _checking(module[callee], slots)
    return module


def _slots_of_shape(call: relax.Call) -> list[int]:
    """If it makes a shape, where in the VM's heap of sizes that reads."""
    if not isinstance(call.op, relax.ExternFunc) or call.op.global_symbol != _MAKE_SHAPE:
        return []
    numbers = [int(argument) for argument in list(call.args)[2:]]
    return [slot for code, slot in zip(numbers[::2], numbers[1::2], strict=True) if code == _LOAD]


def _checking(function: tirx.PrimFunc, slots: set[int]) -> tirx.PrimFunc:
    body = function.body
    stores = list(body.seq) if isinstance(body, tirx.SeqStmt) else [body]
    sizes = [store for store in stores if int(store.indices[0]) in slots]
    if not sizes:
        return function
    too_large = f"a tensor would take more than {MAX_TENSOR_BYTES:,} bytes, which is the limit"
    negative = "the inputs are too small for the model: a tensor would have a negative size"
    # First, since a product that wraps may also be negative.
    fit = [_saturated(store.value) <= MAX_TENSOR_BYTES for store in sizes]
    are_positive = [loops.load(store.buffer, *store.indices) >= 0 for store in sizes]
    checks = [
        loops.require(tirx.all(*fit), "ValueError", too_large),
        loops.require(tirx.all(*are_positive), "ValueError", negative),
    ]
    return function.with_body(loops.sequence([*stores, *checks]))


def _saturated(size: dims.Dim) -> dims.Dim:
    """The size, with each factor held to just above the limit, so that it cannot overflow."""
    if not isinstance(size, tirx.Mul):
        return size
    ceiling = dims.as_expr(MAX_TENSOR_BYTES + 1)
    return tirx.min(_saturated(size.a), ceiling) * tirx.min(_saturated(size.b), ceiling)
