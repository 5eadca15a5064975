"""Remembers which ONNX nodes each kernel computes. TVM keeps no such record.

The importer ends each node's bindings with a specially named one, a mark. Fusion drops names and
merges equal groups, so calls are matched before and after it by what they compute: two calls are
the same if they run the same kernel on the same values.
"""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import tvm
import tvm_ffi
from tvm import relax

from deploykit.compiler.building import closures
from deploykit.compiler.relax_passes import bindings_of, is_call_of
from deploykit.data.tensors import TensorSpec

_MARK = "mark_"

Nodes = tuple[str, ...]


@dataclass(frozen=True)
class HeldValue:
    """A value of the top-level ONNX graph, and the order of its axes in memory."""

    spec: TensorSpec
    order: tuple[int, ...]


@dataclass(frozen=True)
class Mark:
    nodes: Nodes
    value: HeldValue | None


@dataclass(frozen=True)
class Origin:
    kernel: str
    nodes: Nodes
    results: tuple[HeldValue | None, ...]
    """None for one that ONNX has no name for, such as a padded copy."""


def mark_name(index: int) -> str:
    return f"{_MARK}{index}_"


def _mark_of(binding: relax.Binding, marks: Sequence[Mark]) -> Mark:
    return marks[int(binding.var.name.split("_")[1])]


def with_nodes(marked: relax.Function, marks: Sequence[Mark]) -> list[tuple[relax.Binding, Nodes]]:
    """Each binding, beside the nodes for which it was made."""
    found = []
    nodes: Nodes = ()
    for binding in reversed(bindings_of(marked)):
        if binding.var.name.startswith(_MARK):
            nodes = _mark_of(binding, marks).nodes
        found.append((binding, nodes))
    return found[::-1]


def kernel_calls(
    marked: tvm.IRModule, grouped: tvm.IRModule, function: str, marks: Sequence[Mark]
) -> Iterator[Origin]:
    """Each kernel that one of the grouped module's functions calls."""
    numbering = _Numbering()
    nodes_of: dict[Hashable, deque[Nodes]] = defaultdict(deque)
    held: dict[Hashable, HeldValue | None] = {}
    unclaimed: list[Hashable] = []
    for binding, number, calls in numbering.trace(marked, function):
        unclaimed += calls
        if binding.var.name.startswith(_MARK):
            mark = _mark_of(binding, marks)
            held[number] = held.get(number) or mark.value
            for call in unclaimed:
                nodes_of[call].append(mark.nodes)
            unclaimed = []
    for binding, number, calls in numbering.trace(grouped, function):
        if calls:
            nodes = [name for call in calls if nodes_of[call] for name in nodes_of[call].popleft()]
            callee = binding.value.op if _is_group(binding.value) else binding.value.args[0]
            results = [number]
            if isinstance(kind := binding.var.ty, relax.TupleType):
                results = [numbering.item(number, i) for i in range(len(kind.fields))]
            yield Origin(
                callee.name_hint, tuple(dict.fromkeys(nodes)), tuple(map(held.get, results))
            )


def views(merged: relax.Function, pruned: relax.Function) -> list[bool]:
    """Which calls run no code. Each has become a reshape, or only such a one took its result."""
    running = {b.var for b in bindings_of(pruned) if is_call_of(b.value, "relax.call_tir")}
    return [
        binding.var not in running
        for binding in bindings_of(merged)
        if is_call_of(binding.value, "relax.call_tir") or is_call_of(binding.value, "relax.reshape")
    ]


class _Numbering:
    """Gives equal computations equal numbers, in however many modules."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}

    def trace(
        self, module: tvm.IRModule, function: str
    ) -> Iterator[tuple[relax.Binding, Hashable, list[Hashable]]]:
        """Each binding of the function, its number, and the kernel calls that it makes."""
        main = module[function]
        known: dict[relax.Var, Hashable] = {var: str(i) for i, var in enumerate(main.params)}
        for binding in bindings_of(main):
            calls: list[Hashable] = []
            known[binding.var] = self._value(binding.value, module, known, calls)
            yield binding, known[binding.var], calls

    def item(self, whole: Hashable, index: int) -> Hashable:
        return whole[index] if isinstance(whole, tuple) else self._number(whole, index)

    def _value(
        self,
        expr: relax.Expr,
        module: tvm.IRModule,
        known: dict[relax.Var, Hashable],
        calls: list[Hashable],
    ) -> Hashable:
        def value(part: relax.Expr) -> Hashable:
            return self._value(part, module, known, calls)

        if isinstance(expr, relax.Var):
            return known.get(expr)
        if isinstance(expr, relax.Tuple):
            return tuple(map(value, expr.fields))
        if isinstance(expr, relax.TupleGetItem):
            return self.item(value(expr.tuple_value), expr.index)
        if isinstance(expr, tvm.ir.GenericConst):
            return self._number("constant", tvm_ffi.structural_hash(expr))
        if isinstance(expr, tvm.ir.GlobalVar):
            return self._number("function", expr.name_hint)
        if _is_group(expr):
            group = module[expr.op]
            inner = dict(zip(group.params, map(value, expr.args), strict=True))
            for binding in bindings_of(group):
                inner[binding.var] = self._value(binding.value, module, inner, calls)
            return self._value(group.body.body, module, inner, calls)
        if not isinstance(expr, relax.Call):
            return None
        if not expr.op.same_as(tvm.ir.Op.get("relax.call_tir")):
            return self._number(*map(value, expr.args))
        calls.append(self._number(expr.args[0].name_hint, value(expr.args[1])))
        return calls[-1]

    def _number(self, *parts: Hashable) -> int:
        return self._numbers.setdefault(parts, len(self._numbers))


def _is_group(expr: relax.Expr) -> bool:
    is_call = isinstance(expr, relax.Call) and isinstance(expr.op, tvm.ir.GlobalVar)
    return is_call and not expr.op.name_hint.startswith(closures.PREFIX)
