"""Runs TVM's passes over Relax, and mends what they leave."""

from collections.abc import Iterable

import tvm
import tvm_ffi
from tvm import relax, tirx

from deploykit.compiler.building import closures
from deploykit.compiler.building.size_order import in_size_order, with_sizes_in_order
from deploykit.compiler.failures import compiler_step
from deploykit.compiler.optimisations import Optimisations
from deploykit.compiler.tir.dims import symbols_in


def run_relax_passes(
    module: tvm.IRModule, names: Iterable[str], optimisations: Optimisations
) -> tvm.IRModule:
    for name in filter(optimisations.runs, names):
        with compiler_step(f"the pass {name}"):
            module = getattr(relax.transform, name)()(module)
    return module


def reshapes_as_views(module: tvm.IRModule, optimisations: Optimisations) -> tvm.IRModule:
    """TVM's test for a reshape fails on some copies of symbolic size, so it is not shown those."""
    module = module.clone()
    hidden = {name: f for name, f in kernels_of(module).items() if _breaks_reshape_test(f)}
    for name, function in hidden.items():
        module[name] = function.with_body(tirx.Evaluate(0))
    module = run_relax_passes(module, ["RewriteDataflowReshape"], optimisations)
    for name, function in hidden.items():
        module[name] = function
    return module


def _breaks_reshape_test(function: tirx.PrimFunc) -> bool:
    try:
        relax.analysis.has_reshape_pattern(function)
    except tvm.error.InternalError:
        return True
    return False


def sizes_before_uses(module: tvm.IRModule) -> tvm.IRModule:
    """Fusion sorts by tensors alone, and so may move a kernel above the size that it needs."""
    for name in straight_functions(module):
        module[name] = _with_sizes_first(module[name])
    return module


def _with_sizes_first(main: relax.Function) -> relax.Function:
    bindings = bindings_of(main)
    casts = [binding for binding in bindings if isinstance(binding, relax.MatchCast)]
    given = {symbol for var in main.params for symbol in symbols_in(var.ty)}
    found = {symbol for cast in casts for symbol in symbols_in(cast.ty)} - given
    if not found:
        return main
    missing = found | {binding.var for binding in bindings}
    ordered, waiting = [], []
    for binding in bindings:
        needs = set(symbols_in(binding.value))
        waiting.append(
            (binding, needs if binding in casts else needs | set(symbols_in(binding.var.ty)))
        )
        while ready := [item for item in waiting if missing.isdisjoint(item[1])]:
            waiting = [item for item in waiting if not missing.isdisjoint(item[1])]
            for done, _ in ready:
                ordered.append(done)
                missing -= {done.var, *symbols_in(done.var.ty)}
    if waiting:
        raise ValueError("a size is used by the kernel that computes it")
    body = relax.SeqExpr([relax.DataflowBlock(ordered)], main.body.body)
    return relax.Function(main.params, body, main.ret_ty, main.is_pure, main.attrs)


def with_ordered_sizes(module: tvm.IRModule) -> tvm.IRModule:
    """FuseTIR gives a fused kernel its size parameters in no fixed order."""
    module, kernels = module.clone(), kernels_of(module)
    ordered = {name: with_sizes_in_order(kernel) for name, kernel in kernels.items()}
    changed = {name for name, kernel in kernels.items() if not ordered[name].same_as(kernel)}

    def reordered(call: relax.Call) -> relax.Call:
        if not is_call_of(call, "relax.call_tir") or call.args[0].name_hint not in changed:
            return call
        var, operands = call.args
        operands = relax.Tuple(in_size_order(kernels[var.name_hint], operands.fields))
        made = relax.Call(call.op, [var, operands], call.attrs, call.ty_args)
        relax.expr._update_type(made, call.ty)
        return made

    for name in changed:
        module[name] = ordered[name]
    for name in straight_functions(module) if changed else ():
        module[name] = tvm_ffi.structural_map(module[name], (relax.Call, reordered))
    return module


def straight_functions(module: tvm.IRModule) -> list[str]:
    """Main, and then each branch and each part of a loop, in the order in which they are met."""
    names = ["main"]
    for name in names:
        values = (binding.value for binding in bindings_of(module[name]))
        bodies = (v.args[0].name_hint for v in values if is_call_of(v, "relax.make_closure"))
        names += [body for body in dict.fromkeys(bodies) if body not in names]
    return names


def with_public_bodies(module: tvm.IRModule) -> tvm.IRModule:
    """FuseTIR drops a private function's unused parameters, though a closure still passes them."""
    for name in straight_functions(module):
        module[name] = module[name].with_attr("global_symbol", name)
    return module


def is_call_of(expr: relax.Expr, operator: str) -> bool:
    return isinstance(expr, relax.Call) and expr.op.same_as(tvm.ir.Op.get(operator))


def with_kernels_apart(module: tvm.IRModule) -> tuple[tvm.IRModule, dict[tuple[str, str], str]]:
    """No two functions share a kernel, so that a kernel's name says where a run has got to.

    Those that join a loop's rows are named as control is, since a static plan does without them.
    Also gives the new names, by function and old name.
    """
    module, users, renamed = module.clone(), dict[str, str](), dict[tuple[str, str], str]()
    for number, name in enumerate(straight_functions(module)):
        values = (binding.value for binding in bindings_of(module[name]))
        kernels = {v.args[0].name_hint: None for v in values if is_call_of(v, "relax.call_tir")}
        copies = {}
        for kernel in kernels:
            if name.startswith(closures.JOIN):
                renamed[name, kernel] = f"{name}_{kernel}"
            elif users.setdefault(kernel, name) != name:
                renamed[name, kernel] = f"{kernel}_in{number}"
            else:
                continue
            copies[kernel] = copy = tvm.ir.GlobalVar(renamed[name, kernel])
            relax.expr._update_type(copy, module.get_global_var(kernel).ty)
            module[copy] = module[kernel]
        if copies:
            change = tvm.ir.GlobalVar, lambda var, new=copies: new.get(var.name_hint, var)
            module[name] = tvm_ffi.structural_map(module[name], change)
    return module, renamed


def kernels_of(module: tvm.IRModule) -> dict[str, tirx.PrimFunc]:
    functions = module.functions_items()
    return {var.name_hint: f for var, f in functions if isinstance(f, tirx.PrimFunc)}


def bindings_of(function: relax.Function) -> list[relax.Binding]:
    return [binding for block in function.body.blocks for binding in block.bindings]
