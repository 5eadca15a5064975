"""How a stage touches its arrays: which it can overwrite, and which must be aligned."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from deploykit.compiler.tir import dims, loops
from deploykit.compiler.tir.stages import Buffer, find, is_call, loads


def addressed(body: loops.Stmt, buffers: Sequence[Buffer]) -> set[Buffer]:
    """Those whose address it takes, other than to prefetch. Anything may be done with that."""
    return _escaping(body, buffers, harmless=["prefetch"])


def read_wider(body: loops.Stmt, buffers: Sequence[Buffer]) -> set[Buffer]:
    """Of those, the ones that must be aligned. Assembly asks for no more than an element does."""
    return _escaping(body, buffers, harmless=["prefetch", "call_extern"])


def _escaping(body: loops.Stmt, buffers: Sequence[Buffer], harmless: list[str]) -> set[Buffer]:
    escaping = Counter[Buffer]()
    for call in find(body, tvm.ir.Call):
        if is_call(call, "address_of"):
            escaping[call.args[0].source] += 1
        elif any(is_call(call, name) for name in harmless):
            addresses = (each for each in call.args if is_call(each, "address_of"))
            escaping.subtract(each.args[0].source for each in addresses)
        else:
            escaping.update(argument for argument in call.args if isinstance(argument, tvm.ir.Var))
    return {buffer for buffer in buffers if escaping[buffer] > 0}


def overwritable(
    body: loops.Stmt, buffers: Sequence[Buffer], is_generic: bool
) -> list[tuple[Buffer, Buffer]]:
    """Pairs of an array that it only reads, and one that it only writes, which can be the same.

    Each element of the second must be stored once, by a statement that is the only reader of that
    element of the first.
    """
    body = tvm_ffi.structural_map(body, (tirx.Evaluate, _unless_prefetch))
    stores = find(body, tirx.BufferStore)
    written, read = {store.buffer for store in stores}, Counter(each.source for each in loads(body))
    targets = [buffer for buffer in buffers if buffer in written and not read[buffer]]
    sources = [buffer for buffer in buffers if buffer not in written and read[buffer]]
    pairs = []
    for target in targets:
        alike = [source for source in sources if _have_one_type(source, target)]
        if alike and (is_generic or _is_stored_once(body, target)):
            matched = Counter(_reads_in_step(body, target))
            pairs += [(source, target) for source in alike if matched[source] == read[source]]
    return pairs


def _unless_prefetch(statement: loops.Stmt) -> loops.Stmt:
    return tirx.Evaluate(0) if is_call(statement.value, "prefetch") else statement


def _have_one_type(first: Buffer, second: Buffer) -> bool:
    if str(first.dtype) != str(second.dtype) or len(first.shape) != len(second.shape):
        return False
    return all(map(dims.same, map(dims.plain, first.shape), map(dims.plain, second.shape)))


def _reads_in_step(body: loops.Stmt, target: Buffer) -> Iterator[Buffer]:
    """For each load of the very element of some array that is about to be stored in `target`."""
    runs = [list(each.seq) for each in find(body, tirx.SeqStmt)]
    for store in find(body, tirx.BufferStore):
        if not store.buffer.same_as(target):
            continue
        for statement in (*_leading_up_to(store, runs), store):
            for load in loads(statement.value):
                if len(load.indices) == len(store.indices) and all(
                    map(_is_same_index, load.indices, store.indices)
                ):
                    yield load.source


def _leading_up_to(store: Any, runs: Sequence[list[loops.Stmt]]) -> Iterator[Any]:
    """The stores just before it, as far back as its index has the same value."""
    held = {load.source for index in store.indices for load in loads(index)}
    for run in runs:
        position = next((i for i, each in enumerate(run) if each.same_as(store)), 0)
        for earlier in reversed(run[:position]):
            if isinstance(earlier, tirx.AllocBuffer):
                continue
            if not isinstance(earlier, tirx.BufferStore) or earlier.buffer in {*held, store.buffer}:
                break
            yield earlier


def _is_same_index(first: Any, second: Any) -> bool:
    return bool(tvm_ffi.structural_equal(first, second)) or dims.same(
        dims.plain(first), dims.plain(second)
    )


def _is_stored_once(body: loops.Stmt, target: Buffer) -> bool:
    """Every element is stored at least once, so it is enough that there are no more stores."""
    elements = dims.product(map(dims.plain, target.shape))
    return dims.is_static(elements) and _most_stores(body, target) <= elements


def _most_stores(statement: Any, target: Buffer) -> float:
    if statement is None:
        return 0
    if isinstance(statement, tirx.SeqStmt):
        return sum(_most_stores(part, target) for part in statement.seq)
    if isinstance(statement, tirx.IfThenElse):
        return max(_most_stores(arm, target) for arm in (statement.then_case, statement.else_case))
    if isinstance(statement, tirx.For):
        each, extent = _most_stores(statement.body, target), statement.extent
        return each and each * (extent.value if isinstance(extent, tirx.IntImm) else math.inf)
    if isinstance(statement, tirx.BufferStore) and statement.buffer.same_as(target):
        return max(
            (tvm.DataType(str(index.ty.dtype)).lanes for index in statement.indices), default=1
        )
    stores = find(statement, tirx.BufferStore)
    return math.inf if any(store.buffer.same_as(target) for store in stores) else 0
