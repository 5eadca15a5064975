"""A loop that runs on the device, for any number of iterations."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from tvm import relax

from deploykit.compiler.building import closures, forms, ragged
from deploykit.compiler.building.checks import sizes_from
from deploykit.compiler.building.context import Context, reshaped
from deploykit.compiler.building.forms import Form, RaggedForm
from deploykit.compiler.building.scopes import Scope
from deploykit.compiler.building.size_limits import LoopSizes
from deploykit.compiler.building.tensor import Tensor
from deploykit.compiler.building.values import (
    Constant,
    Listed,
    Ragged,
    Symbolic,
    Value,
    from_dims,
    object_array,
)
from deploykit.compiler.tir import dims
from deploykit.errors import Unsupported


@dataclass(frozen=True)
class Iteration:
    goes_on: Value
    states: list[Value]
    rows: list[Value]
    """Tensors to collect."""


Body = Callable[[Value, list[Value]], Iteration]
"""Takes the number of the iteration, and the states."""

_COUNTER = forms.form_of(from_dims(0))


def is_true(value: Value) -> bool:
    return isinstance(value, Constant) and bool(value.array.all())


@dataclass(frozen=True)
class _Step:
    """A body, converted for states of some forms."""

    scope: Scope
    parameter: relax.Var
    number: Value
    made: Iteration


def run_loop(
    context: Context,
    limit: Value | None,
    starts: Value,
    states: list[Value],
    body: Body,
    reaches_limit: bool = False,
) -> tuple[list[Value], list[Ragged]]:
    """The last states, and each row's values. It ends at `limit`, or when the body says so."""
    emit = context.emit
    most = Tensor(context, limit).reshape() if limit else None
    count = None
    if most and isinstance(most.value, Constant | Symbolic):
        count = dims.larger(0, object_array(most.value.array).item())
    with context.looping(count if reaches_limit and isinstance(count, int) else None):
        step, carried = _settled(context, states, body)

    def allowed(wish: Value, number: Tensor) -> relax.Expr:
        flag = Tensor(context, wish).reshape()
        if most:
            flag = number < most if is_true(wish) else flag & (number < most)
        return emit.expr(flag.value)

    row_forms = [_row_form(row, step.scope) for row in step.made.rows]
    with emit.inside(step.scope):
        following = Tensor(context, step.number) + 1
        state = forms.all_parts(context, carried, [following.value, *step.made.states])
        rows = [
            part
            for row in zip(row_forms, step.made.rows, strict=True)
            for part in _row_parts(context, *row)
        ]
        progress = _progress(allowed(step.made.goes_on, following), state, rows)
    stepping = closures.closure(emit, step.scope, progress, [step.parameter])

    dtypes = [dtype for form in row_forms for dtype in _part_types(form)]
    first = forms.all_parts(context, carried, [from_dims(0), *states])
    no_rows = [emit.expr(Constant(np.zeros(0, dtype))) for dtype in dtypes]
    start = _progress(allowed(starts, Tensor(context, from_dims(0))), first, no_rows)
    end = closures.repeat(emit, stepping, _joining(context, dtypes), start)

    parts = iter(closures.items_of(emit, emit.builder.emit(end[1]), len(first)))
    done, *states = (form.value(context, parts) for form in carried)
    iterations = count
    if row_forms and (count is None or not is_true(starts) or not is_true(step.made.goes_on)):
        (count,) = sizes_from(context, "Loop", done)
    name = emit.builder.lookup_binding(stepping).args[0].name_hint
    emit.size_limits.loops.setdefault(name, []).append(LoopSizes(iterations, count))
    parts = iter(closures.items_of(emit, emit.builder.emit(end[2]), len(dtypes)))
    vectors = iter([forms.vector_form(dtype).value(context, parts) for dtype in dtypes])
    return states, [_collected(context, form, count, vectors) for form in row_forms]


def _settled(context: Context, states: list[Value], body: Body) -> tuple[_Step, list[Form]]:
    """Frees each size that an iteration changes, and converts the body again, until none does."""
    emit = context.emit
    carried = [_COUNTER, *map(forms.form_of, states)]
    while True:
        scope, parameter = emit.scope.child(True), closures.opaque("state")
        weights = dict(emit.parameters)
        with emit.inside(scope):
            parts = iter(closures.items_of(emit, parameter, sum(form.count for form in carried)))
            number, *given = (form.value(context, parts) for form in carried)
            made = body(number, given)
        after = [_COUNTER, *(forms.form_of(state, scope) for state in made.states)]
        try:
            wider = list(map(forms.covering, carried, after))
        except Unsupported as refusal:
            raise Unsupported(f"from one iteration to the next, {refusal.message}") from refusal
        if all(new is old for new, old in zip(wider, carried, strict=True)):
            return _Step(scope, parameter, number, made), carried
        carried, emit.parameters = wider, weights


def _progress(flag: relax.Expr, state: list[relax.Expr], rows: list[relax.Expr]) -> relax.Expr:
    return relax.Tuple([flag, relax.Tuple(state), relax.Tuple(rows)])


def _row_form(row: Value, scope: Scope) -> RaggedForm:
    form = forms.form_of(row, scope)
    if not isinstance(form, forms.TensorForm):
        raise Unsupported("it collects sequences, and only tensors can be stacked")
    return RaggedForm(form.dtype, form.sizes)


def _part_types(form: RaggedForm) -> list[str]:
    """Rows are collected as vectors: their elements and, if those vary, their shapes."""
    return [form.dtype] if forms.is_fixed(form.sizes) else [form.dtype, "int64"]


def _row_parts(context: Context, form: RaggedForm, row: Value) -> list[relax.Expr]:
    alone = ragged.as_ragged(context, Listed((row,), row.dtype), form.sizes)
    parts = [alone.elements, ragged.flat(context, alone.shapes)]
    return [context.emit.expr(part) for part in parts[: len(_part_types(form))]]


def _collected(
    context: Context, form: RaggedForm, count: dims.Dim, vectors: Iterator[Value]
) -> Ragged:
    elements, table = next(vectors), [count, 1 + len(form.sizes)]
    if not forms.is_fixed(form.sizes):
        return Ragged(elements, reshaped(context, next(vectors), table), form.sizes)
    row = from_dims([dims.product(form.sizes), *form.sizes])
    return Ragged(elements, context.apply("Expand", row, from_dims(table)), form.sizes)


def _joining(context: Context, dtypes: Sequence[str]) -> relax.Expr:
    emit, scope = context.emit, context.emit.scope.child(True)
    lots = [closures.opaque("earlier"), closures.opaque("later")]
    with emit.inside(scope):
        earlier, later = (iter(closures.items_of(emit, lot, len(dtypes))) for lot in lots)
        wholes = []
        for form in map(forms.vector_form, dtypes):
            halves = form.value(context, earlier), form.value(context, later)
            wholes.append(emit.expr(context.apply("Concat", *halves, axis=0)))
    return closures.closure(emit, scope, relax.Tuple(wholes), lots, name=closures.JOIN)
