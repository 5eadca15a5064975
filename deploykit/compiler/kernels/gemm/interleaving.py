"""Puts loads between multiply-adds, each as soon as its register is free."""

from collections import deque
from collections.abc import Iterator, Sequence

from deploykit.compiler.kernels.gemm.instructions import Slot


def interleaved(
    products: Sequence[str], slots: Sequence[Slot], length: int, spare: Sequence[str]
) -> Iterator[list[str]]:
    """Pieces with `length` of the products. In each, the `spare` lines fill what loads leave."""
    # Slots keep their order, so each is due as soon as any behind it is.
    waiting = deque[Slot]()
    for slot in reversed(slots):
        latest = min(slot.latest, waiting[0].latest) if waiting else slot.latest
        waiting.appendleft(slot._replace(latest=latest))
    for start in range(0, len(products), length):
        lines, fillers = list[str](), deque(spare)
        for time, product in enumerate(products[start : start + length], start):
            lines += _take_due(waiting, time) or ([fillers.popleft()] if fillers else [])
            lines.append(product)
        yield [*lines, *fillers]


def _take_due(waiting: deque[Slot], time: int) -> list[str]:
    """The slots that can wait no longer, or else the next if its register is free."""
    lines: list[str] = []
    while waiting and waiting[0].earliest <= time and (not lines or waiting[0].latest <= time):
        lines += waiting.popleft().lines
    return lines
