"""Builds the loops from which schedules are made."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from deploykit.compiler.tir import dims
from deploykit.compiler.tir.stages import Buffer, Expr, is_call, substitute

Stmt = Any

# Below this many operations, waking the other threads costs more than they save.
_LEAST_PARALLEL_WORK = 2**15
_NARROWEST_VECTOR = 4
# Threads under musl have 128 KB of stack.
_MOST_STACK_ELEMENTS = 1024


def sequence(statements: Iterable[Stmt]) -> Stmt:
    items = list(statements)
    return tirx.stmt_seq(*items) if items else tirx.Evaluate(0)


def loop(extent: dims.Dim, body: Callable[[Expr], Stmt], kind: int = tirx.ForKind.SERIAL) -> Stmt:
    if dims.is_value(extent, 1):
        return body(dims.as_expr(0))
    var = tirx.Var("i", "int64")
    return tirx.For(var, dims.as_expr(0), dims.as_expr(extent), kind, body(var))


def unrolled(extent: dims.Dim, factor: int, body: Callable[[Expr], Stmt], counter: str) -> Stmt:
    """TVM narrows no `counter` that meets a symbolic size, and a 32-bit CPU then adds in pairs."""

    def counted(count: dims.Dim, iteration: Callable[[Expr], Stmt]) -> Stmt:
        if dims.is_value(count, 1):
            return iteration(dims.as_expr(0))
        var, end = tirx.Var("i", counter), dims.as_expr(count).astype(counter)
        start = tirx.const(0, counter)
        return tirx.For(var, start, end, tirx.ForKind.SERIAL, iteration(var.astype("int64")))

    if factor < 2 or not dims.is_static(extent):
        return counted(extent, body)
    whole = extent // factor
    parts = []
    if whole:
        parts.append(
            counted(whole, lambda i: sequence(body(i * factor + k) for k in range(factor)))
        )
    return sequence([*parts, *(body(dims.as_expr(k)) for k in range(whole * factor, extent))])


def vector(lanes: int, body: Callable[[Expr], Stmt]) -> Stmt:
    """A prefetch in the body is made once, for the first lane."""

    def with_prefetches_once(lane: Expr) -> Stmt:
        def once(statement: Stmt) -> Stmt:
            if not is_call(statement.value, "prefetch"):
                return statement
            return tirx.Evaluate(substitute(statement.value, {lane: 0}))

        return tvm_ffi.structural_map(body(lane), (tirx.Evaluate, once))

    if lanes == 1:
        return loop(lanes, body)
    return loop(lanes, with_prefetches_once, tirx.ForKind.VECTORIZED)


def nest(extents: Sequence[dims.Dim], body: Callable[[list[Expr]], Stmt]) -> Stmt:
    if not extents:
        return body([])
    return loop(extents[0], lambda i: nest(extents[1:], lambda rest: body([i, *rest])))


def in_vectors(extent: dims.Dim, lanes: int, body: Callable[[Expr, Expr], Stmt]) -> Stmt:
    """Covers `extent` in whole vectors and a tail. `body` gets the position and the lane."""
    whole, rest = dims.plain(extent // lanes), dims.plain(extent % lanes)
    parts = []
    if not dims.is_value(whole, 0):
        parts.append(loop(whole, lambda i: vector(lanes, lambda j: body(i * lanes + j, j))))
    if dims.is_static(rest) and rest >= _NARROWEST_VECTOR:
        parts.append(in_vectors(rest, lanes // 2, lambda i, j: body(whole * lanes + i, j)))
    elif not dims.is_value(rest, 0):
        parts.append(loop(rest, lambda j: body(whole * lanes + j, j)))
    return sequence(parts)


def when(condition: Expr, then: Stmt, otherwise: Stmt | None = None) -> Stmt:
    return tirx.IfThenElse(condition, then, otherwise)


def as_long_as(condition: Expr, *body: Stmt) -> Stmt:
    return tirx.While(condition, sequence(body))


def require(condition: Expr, kind: str, message: str) -> Stmt:
    return tirx.AssertStmt(condition, tvm.ir.StringImm(kind), [tvm.ir.StringImm(message)])


class Variable:
    """A number that can be assigned to, once its `declaration` has run."""

    def __init__(self) -> None:
        self.declaration, self._buffer = scratch(1, "int64")
        self.value = load(self._buffer, 0)

    def set(self, value: Expr) -> Stmt:
        return store(self._buffer, [0], dims.as_expr(value))


def is_worth_sharing(work: dims.Dim) -> bool:
    return not dims.is_static(work) or bool(work >= _LEAST_PARALLEL_WORK)


def tasks(extents: Sequence[dims.Dim], work: dims.Dim, body: Callable[[list[Expr]], Stmt]) -> Stmt:
    """A nest whose iterations the threads share, if there is enough `work` in it."""
    if not is_worth_sharing(work):
        return nest(extents, body)
    parallel = tirx.ForKind.PARALLEL
    return loop(dims.product(extents), lambda i: let(unflatten(i, extents), body), parallel)


def serial(statement: Stmt) -> Stmt:
    """The same on one thread."""

    def visit(old: Any) -> Any:
        if old.kind != tirx.ForKind.PARALLEL:
            return old
        return tirx.For(old.loop_var, old.min, old.extent, tirx.ForKind.SERIAL, old.body)

    return tvm_ffi.structural_map(statement, (tirx.For, visit))


def let(values: Sequence[Expr], body: Callable[[list[Expr]], Stmt]) -> Stmt:
    """Computes indices once, and hides them from TVM's simplifier, which would expand each use."""
    if all(isinstance(value, int | tirx.IntImm | tirx.Var) for value in values):
        return body(list(values))

    def bind(held: Buffer) -> Stmt:
        hidden = {i: v for i, v in enumerate(values) if not isinstance(v, int | tirx.IntImm)}
        names = [load(held, i) if i in hidden else value for i, value in enumerate(values)]
        return sequence([*(store(held, [i], value) for i, value in hidden.items()), body(names)])

    return with_scratch(len(values), "int64", bind)


def let_unrelated(values: Sequence[Expr], body: Callable[[list[Expr]], Stmt]) -> Stmt:
    """Hides them from LLVM too, for a store and a load each."""
    if not values:
        return body([])
    plain, passed = scratch(len(values), "int32")
    declaration = tirx.AllocBuffer(passed, annotations={**plain.annotations, "tirx.volatile": True})
    stores = [store(passed, [i], dims.as_expr(x).astype("int32")) for i, x in enumerate(values)]
    fetched = [load(passed, i).astype("int64") for i in range(len(values))]
    return sequence([declaration, *stores, let(fetched, body)])


def unflatten(position: Expr, extents: Sequence[dims.Dim]) -> list[Expr]:
    """Divides in 32 bits: on a 32-bit CPU, a 64-bit division is a long library call."""
    # TVM moves a cast inside a symbolic size, which may have a negative term. Nothing is divided by
    # the first.
    dtype = "uint32" if dims.is_static(*extents[1:]) else "int32"
    index = []
    for axis in reversed(range(len(extents))):
        if dims.is_value(extents[axis], 1):
            index.append(dims.as_expr(0))
        elif all(dims.is_value(extent, 1) for extent in extents[:axis]):
            index.append(position)
        else:
            narrow, extent = (dims.as_expr(x).astype(dtype) for x in (position, extents[axis]))
            index.append(tirx.truncmod(narrow, extent).astype("int64"))
            position = tirx.truncdiv(narrow, extent).astype("int64")
    return index[::-1]


def scratch(
    size: dims.Dim, dtype: str, on_stack: bool = False, alignment: int = 64
) -> tuple[Stmt, Buffer]:
    """A small array goes on the stack. LLVM keeps it in registers if every index is constant."""
    buffer = tirx.decl_buffer([dims.as_expr(size)], dtype, "scratch", scope="local", layout=None)
    # Otherwise TVM calls its allocator each time, however small the array.
    small = on_stack or (dims.is_static(size) and size <= _MOST_STACK_ELEMENTS)
    notes = {
        "disable_lower_builtin": tirx.const(True),
        "buffer_data_alignment": tirx.const(alignment),
    }
    return tirx.AllocBuffer(buffer, annotations=notes if small else {}), buffer


def with_scratch(size: dims.Dim, dtype: str, body: Callable[[Buffer], Stmt]) -> Stmt:
    declaration, buffer = scratch(size, dtype)
    return sequence([declaration, body(buffer)])


def prefetch(element: Expr, distance: Expr, level: int = 2) -> Stmt:
    """Asks for what lies `distance` elements past a load, into that level of cache."""
    *outer, last = element.indices
    address = tirx.address_of(load(element.source, *outer, last + distance))
    return tirx.Evaluate(tirx.call_intrin("void", "tirx.prefetch", address, 0, 4 - level, 1))


def store(buffer: Buffer, index: Sequence[Expr], value: Expr) -> Stmt:
    return tirx.BufferStore(buffer, value, [dims.as_expr(i) for i in index])


def assign(element: Expr, value: Expr) -> Stmt:
    """Stores where a load reads."""
    return store(element.source, element.indices, value)


def load(buffer: Buffer, *index: Expr) -> Expr:
    return tirx.BufferLoad(buffer, [dims.as_expr(i) for i in index])
