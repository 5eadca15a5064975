"""Branches and loop bodies as functions of their own.

Each is one straight block, as main is, so that it is fused and scheduled like main. The back end
supplies the two functions that run them.
"""

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import relax

from deploykit.compiler.building.emitter import Emitter
from deploykit.compiler.building.scopes import Scope
from deploykit.compiler.tir.dims import symbols_in

PREFIX = "control_"
"""Of the names of all these functions."""
BRANCH = f"{PREFIX}branch"
REPEAT = f"{PREFIX}repeat"
JOIN = f"{PREFIX}join"
FAILS = "deploykit.fails"
"""Marks a function that only reports an error."""
FLAG = relax.TensorType([], "bool")
PROGRESS = relax.TupleType([FLAG, relax.AnyType(), relax.AnyType()])
"""Of a loop: whether to go on, the state, and the rows so far."""


def opaque(name: str) -> relax.Var:
    return relax.Var(name, relax.AnyType())


def closure(
    emit: Emitter,
    scope: Scope,
    result: relax.Expr,
    parameters: Sequence[relax.Var] = (),
    fails: bool = False,
    name: str = f"{PREFIX}body",
) -> relax.Expr:
    """The scope as a function of `parameters`, bound to whatever else it reads."""
    with emit.inside(scope):
        output = emit.builder.emit_output(result)

    def function(given: Sequence[relax.Var], bindings: Sequence[relax.Binding]) -> relax.Function:
        body = relax.SeqExpr([relax.DataflowBlock(bindings)], output)
        return relax.Function(given, body, relax.AnyType())

    captured = list(relax.analysis.free_vars(function(parameters, scope.bindings)))
    captured = [var for var in captured if not isinstance(var.ty, tvm.ir.PrimType)]
    copies = [relax.Var("captured", var.ty) for var in captured]
    bindings = [*map(relax.VarBinding, captured, copies), *scope.bindings]
    if sizes := _outer_sizes(bindings, scope):
        captured.insert(0, relax.ShapeExpr(sizes))
        copies.insert(0, relax.Var("sizes", relax.ShapeType(sizes)))
    whole = relax.utils.copy_with_new_vars(function([*parameters, *copies], bindings))
    if fails:
        whole = whole.with_attr(FAILS, True)
    added = emit.builder.add_func(emit.builder.normalize(whole), name)
    emit.scope.notes += scope.notes
    return emit.builder.emit(relax.op.make_closure(added, captured))


def _outer_sizes(bindings: Sequence[relax.Binding], scope: Scope) -> list[Any]:
    parts = [part for binding in bindings for part in (binding.value, binding.var.ty)]
    found = dict.fromkeys(var for part in parts for var in symbols_in(part))
    sizes = [var for var in found if isinstance(var.ty, tvm.ir.PrimType)]
    return [size for size in sizes if size not in scope.symbols]


def items_of(emit: Emitter, whole: relax.Expr, count: int) -> list[relax.Expr]:
    """Those of a tuple that a function returned."""
    typed = emit.builder.match_cast(whole, relax.TupleType([relax.AnyType()] * count))
    return [emit.builder.emit(relax.TupleGetItem(typed, index)) for index in range(count)]


def branch(
    emit: Emitter, condition: relax.Expr, then: relax.Expr, otherwise: relax.Expr
) -> relax.Expr:
    """Calls one of two closures."""
    call = relax.call_pure_packed(BRANCH, condition, then, otherwise, ty_args=relax.AnyType())
    return emit.builder.emit(call)


def repeat(emit: Emitter, step: relax.Expr, join: relax.Expr, progress: relax.Expr) -> relax.Expr:
    """Calls `step` for as long as the progress says to go on, and gives the last progress.

    `step` makes a progress from a state, and `join` puts two lots of rows together.
    """
    return emit.builder.emit(relax.call_pure_packed(REPEAT, step, join, progress, ty_args=PROGRESS))
