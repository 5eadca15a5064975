"""A binary heap of int64, on the device."""

from collections.abc import Callable

from deploykit.compiler.tir import loops
from deploykit.compiler.tir.stages import Expr


class Heap:
    """`entry` gives the load of a slot. `is_above` tells whether one item belongs over another."""

    def __init__(
        self, entry: Callable[[Expr], Expr], is_above: Callable[[Expr, Expr], Expr]
    ) -> None:
        self._entry, self._is_above = entry, is_above

    def sink(self, item: Expr, slot: Expr, size: Expr) -> loops.Stmt:
        """Puts the item in place of what that slot holds, or as far below as it belongs."""
        parent, child, held = variables = [loops.Variable() for _ in range(3)]
        entry, sibling = self._entry, child.value + 1
        choose = loops.when(self._is_above(entry(sibling), entry(child.value)), child.set(sibling))
        rise = [
            loops.assign(entry(parent.value), entry(child.value)),
            parent.set(child.value),
            child.set(2 * parent.value + 1),
        ]
        must_rise = self._is_above(entry(child.value), held.value)
        descend = loops.as_long_as(
            child.value < size,
            loops.when(sibling < size, choose),
            loops.when(must_rise, loops.sequence(rise), child.set(size)),
        )
        start = [held.set(item), parent.set(slot), child.set(2 * slot + 1)]
        end = loops.assign(entry(parent.value), held.value)
        return loops.sequence([*(each.declaration for each in variables), *start, descend, end])
