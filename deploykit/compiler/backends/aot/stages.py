"""Cuts a scheduled kernel into stages that run one after another, and that take no memory.

A stage is one loop that threads can share, or all that lies between two of those. Memory is planned
by stage, so an input that the first has copied leaves room for the result.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from deploykit.compiler.backends.aot.aliasing import addressed, overwritable, read_wider
from deploykit.compiler.program import LoweredProgram
from deploykit.compiler.relax_passes import kernels_of
from deploykit.compiler.tir import dims, loops
from deploykit.compiler.tir.stages import Buffer, find, loads


@dataclass(frozen=True)
class KernelStage:
    body: loops.Stmt
    symbols: list[tvm.ir.Var]
    buffers: list[Buffer]
    """The kernel's own parameters and scratch, and last those that are `private`."""
    private: int
    """Scratch inside the shared loop."""
    tasks: dims.Dim | None
    may_overwrite: list[tuple[Buffer, Buffer]]
    needs_alignment: list[Buffer]

    @property
    def parameters(self) -> list[tvm.ir.Var]:
        return [*self.symbols, *self.buffers]


@dataclass(frozen=True)
class Kernel:
    function: tirx.PrimFunc
    stages: list[KernelStage]
    checks: tuple[str, ...]


def is_buffer(var: tvm.ir.Var) -> bool:
    return isinstance(var.ty, tirx.buffer.BufferType)


def split_kernels(program: LoweredProgram) -> dict[str, Kernel]:
    generic = {call.name for call in program.description.kernels if call.schedule == "generic"}
    functions = kernels_of(program.module)
    return {name: split_kernel(function, name in generic) for name, function in functions.items()}


def split_kernel(function: tirx.PrimFunc, is_generic: bool) -> Kernel:
    """`is_generic` promises that a stage which never reads its result stores each element once."""
    statements = list(_top_level(function.body))
    allocations = [each for each in statements if isinstance(each, tirx.AllocBuffer)]
    groups = _grouped([each for each in statements if not isinstance(each, tirx.AllocBuffer)])
    used = [set(dims.symbols_in(loops.sequence(group))) for group in groups]
    stages = []
    for group, variables in zip(groups, used, strict=True):
        own = [
            each
            for each in allocations
            if _is_on_stack(each)
            and each.buffer in variables
            and sum(each.buffer in others for others in used) == 1
        ]
        outer = [each.buffer for each in allocations if not any(map(each.same_as, own))]
        stages.append(_stage(function, own, group, outer, is_generic))
    checks = find(function.body, tirx.AssertStmt)
    messages = ("".join(part.value for part in check.message_parts) for check in checks)
    return Kernel(function, stages, tuple(dict.fromkeys(messages)))


def _top_level(statement: loops.Stmt) -> Iterator[loops.Stmt]:
    if isinstance(statement, tirx.SeqStmt):
        for part in statement.seq:
            yield from _top_level(part)
    elif _is_plain_block(statement):
        yield from map(tirx.AllocBuffer, statement.block.alloc_buffers)
        yield from _top_level(statement.block.body)
    else:
        yield statement


def _is_plain_block(statement: loops.Stmt) -> bool:
    if not isinstance(statement, s_tir.SBlockRealize):
        return False
    return not statement.block.iter_vars and not statement.block.match_buffers


def _is_on_stack(allocation: Any) -> bool:
    return "disable_lower_builtin" in allocation.annotations


def _grouped(statements: Sequence[loops.Stmt]) -> list[list[loops.Stmt]]:
    # What a statement names must stay in one function with all that follows it.
    if not statements or any(isinstance(s, tirx.Bind | tirx.DeclBuffer) for s in statements):
        return [list(statements)]
    groups: list[list[loops.Stmt]] = []
    for is_shared, run in itertools.groupby(statements, lambda each: _tasks(each) is not None):
        group = list(run)
        groups += [[each] for each in group] if is_shared else [group]
    return groups


def _tasks(statement: loops.Stmt) -> dims.Dim | None:
    """The extent of its parallel loop, which a test of sizes may choose."""
    if isinstance(statement, tirx.For) and statement.kind == tirx.ForKind.PARALLEL:
        starts_at_zero = dims.is_value(dims.plain(statement.min), 0)
        return statement.extent if starts_at_zero and not loads(statement.extent) else None
    if not isinstance(statement, tirx.IfThenElse) or loads(statement.condition):
        return None
    arms = [_tasks(arm) for arm in (statement.then_case, statement.else_case)]
    if all(arm is None for arm in arms):
        return None
    return tirx.Select(statement.condition, *(dims.as_expr(1 if a is None else a) for a in arms))


def with_loop(old: Any, kind: int, body: loops.Stmt | None = None) -> loops.Stmt:
    return tirx.For(old.loop_var, old.min, old.extent, kind, old.body if body is None else body)


def _serial_within(statement: loops.Stmt | None) -> loops.Stmt | None:
    """Only the loops that `_tasks` counts stay parallel."""
    if statement is None or _tasks(statement) is None:
        return statement and loops.serial(statement)
    if isinstance(statement, tirx.For):
        return with_loop(statement, statement.kind, loops.serial(statement.body))
    arms = _serial_within(statement.then_case), _serial_within(statement.else_case)
    return loops.when(statement.condition, *arms)


def _stage(
    function: tirx.PrimFunc,
    on_stack: Sequence[loops.Stmt],
    group: Sequence[loops.Stmt],
    scratch: Sequence[Buffer],
    is_generic: bool,
) -> KernelStage:
    tasks = _tasks(group[0]) if len(group) == 1 else None
    statements = [loops.serial(each) if tasks is None else _serial_within(each) for each in group]
    body, inner = _without_heap(loops.sequence([*on_stack, *statements]))
    used = set(dims.symbols_in(body))
    given = [var for var in function.params if is_buffer(var) and var in used]
    buffers = [*given, *(b for b in scratch if b in used), *(b for b in inner if b in used)]
    for buffer in buffers:
        used.update(dims.symbols_in(list(buffer.shape)))
    taken = addressed(body, buffers)
    return KernelStage(
        body,
        symbols=[symbol for symbol in _symbols_of(function) if symbol in used],
        buffers=buffers,
        private=0 if tasks is None else sum(buffer in used for buffer in inner),
        tasks=tasks,
        may_overwrite=overwritable(body, [b for b in buffers if b not in taken], is_generic),
        needs_alignment=list(read_wider(body, buffers)),
    )


def _symbols_of(function: tirx.PrimFunc) -> list[tvm.ir.Var]:
    found = []
    for var in function.params:
        found += dims.symbols_in(list(var.shape)) if is_buffer(var) else [var]
    return list(dict.fromkeys(found))


def _without_heap(body: loops.Stmt) -> tuple[loops.Stmt, list[Buffer]]:
    """Also gives what it would have allocated."""
    taken: list[Buffer] = []

    def allocation(statement: Any) -> Any:
        if _is_on_stack(statement):
            return statement
        taken.append(statement.buffer)
        return tirx.Evaluate(0)

    def block(old: Any) -> Any:
        taken.extend(old.alloc_buffers)
        parts = old.iter_vars, old.reads, old.writes, old.name_hint, old.body, old.init
        return s_tir.SBlock(*parts, [], old.match_buffers, old.annotations)

    for change in ((tirx.AllocBuffer, allocation), (s_tir.SBlock, block)):
        body = tvm_ffi.structural_map(body, change)
    return body, list(dict.fromkeys(taken))
