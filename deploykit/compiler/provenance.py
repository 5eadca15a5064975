"""Remembers which ONNX nodes each kernel computes. TVM keeps no such record.

The importer ends each node's bindings with a specially named one, a mark. Fusion drops names and
merges equal groups, so calls are matched before and after it by what they compute: two calls are
the same if they run the same kernel on the same values.
"""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence

import tvm
import tvm_ffi
from tvm import relax

_MARK = "mark_"

Nodes = tuple[str, ...]


def mark_name(index: int) -> str:
    return f"{_MARK}{index}_"


def kernel_calls(
    marked: tvm.IRModule, grouped: tvm.IRModule, marks: Sequence[Nodes]
) -> Iterator[tuple[str, Nodes]]:
    """Each kernel that the grouped module's main calls, and its nodes."""
    numbering = _Numbering()
    nodes_of: dict[Hashable, deque[Nodes]] = defaultdict(deque)
    unclaimed: list[Hashable] = []
    for binding, calls in numbering.trace(marked):
        unclaimed += calls
        if binding.var.name.startswith(_MARK):
            for call in unclaimed:
                nodes_of[call].append(marks[int(binding.var.name.split("_")[1])])
            unclaimed = []
    for binding, calls in numbering.trace(grouped):
        if calls:
            nodes = [name for call in calls if nodes_of[call] for name in nodes_of[call].popleft()]
            callee = binding.value.op if _is_group(binding.value) else binding.value.args[0]
            yield callee.name_hint, tuple(dict.fromkeys(nodes))


class _Numbering:
    """Gives equal computations equal numbers, in however many modules."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}

    def trace(self, module: tvm.IRModule) -> Iterator[tuple[relax.Binding, list[Hashable]]]:
        """Each binding of main, and the kernel calls that it makes."""
        main = module["main"]
        known: dict[relax.Var, Hashable] = {var: str(i) for i, var in enumerate(main.params)}
        for binding in _bindings(main):
            calls: list[Hashable] = []
            known[binding.var] = self._value(binding.value, module, known, calls)
            yield binding, calls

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
            whole = value(expr.tuple_value)
            return (
                whole[expr.index] if isinstance(whole, tuple) else self._number(whole, expr.index)
            )
        if isinstance(expr, tvm.ir.GenericConst):
            return self._number("constant", tvm_ffi.structural_hash(expr))
        if _is_group(expr):
            group = module[expr.op]
            inner = dict(zip(group.params, map(value, expr.args), strict=True))
            for binding in _bindings(group):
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


def _bindings(function: relax.Function) -> list[relax.Binding]:
    return [binding for block in function.body.blocks for binding in block.bindings]


def _is_group(expr: relax.Expr) -> bool:
    return isinstance(expr, relax.Call) and isinstance(expr.op, tvm.ir.GlobalVar)
