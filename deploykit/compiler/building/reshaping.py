"""A reshape that leaves the axes in the order in which they lie in memory, as far as it can."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from deploykit.compiler.building.values import Order, identity_order
from deploykit.compiler.tir import dims

# Primes, which stand for free sizes. No fixed size is as large, so none has one as a factor.
_STAND_INS = (2**31 + 11, 2**31 + 45, 2**31 + 65, 2**31 + 95)


class _Group(NamedTuple):
    """Axes of the source and of the result that hold the same elements."""

    old: list[int]
    new: list[int]


def orders_for_reshape(source: dims.Shape, order: Order, shape: dims.Shape) -> tuple[Order, Order]:
    """The order in which to read the source, and that of the result, which is the same memory."""
    plain = identity_order(len(source)), identity_order(len(shape))
    if order == plain[0] or not (groups := _groups(source, shape)):
        return plain
    groups.sort(key=lambda group: max(map(order.index, group.old)))
    read = [axis for group in groups for axis in group.old]
    written = _with_unit_axes([axis for group in groups for axis in group.new], len(shape))
    if read == [axis for axis in order if axis in read]:
        return order, written
    # It takes a copy either way. ONNX's order is then as good, if it keeps the innermost axis.
    if max(read) in groups[-1].old:
        return plain
    return _with_unit_axes(read, len(source)), written


def _groups(source: dims.Shape, shape: dims.Shape) -> list[_Group]:
    """The smallest, without axes of 1. None are found if the sizes cannot be matched."""
    free = list(dict.fromkeys(dims.key(d) for d in (*source, *shape) if not dims.is_static(d)))
    if len(free) > len(_STAND_INS):
        return []
    old, new = (
        [d if dims.is_static(d) else _STAND_INS[free.index(dims.key(d))] for d in sizes]
        for sizes in (source, shape)
    )
    if math.prod(old) != math.prod(new) or 0 in old:
        return []
    ends = sorted(set(_totals(old)) & set(_totals(new)) | {1})

    def between(sizes: Sequence[int], start: int, end: int) -> list[int]:
        totals = enumerate(_totals(sizes))
        return [axis for axis, total in totals if start < total <= end and sizes[axis] > 1]

    return [_Group(between(old, *span), between(new, *span)) for span in itertools.pairwise(ends)]


def _totals(sizes: Sequence[int]) -> list[int]:
    return [math.prod(sizes[: axis + 1]) for axis in range(len(sizes))]


def _with_unit_axes(order: list[int], rank: int) -> Order:
    """Placed so that an image with channels last is still that, with a batch or a side of 1."""
    first, last = min(order), max(order)
    whole = list(range(first))
    for axis in order:
        previous = max((other for other in order if other < axis), default=axis - 1)
        whole += range(previous + 1, rank if axis == last else axis + 1)
    return tuple(whole)
