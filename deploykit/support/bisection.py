"""Finds which of several things must be switched off."""

from collections.abc import Callable, Sequence


def culprits(suspects: Sequence[str], works_without: Callable[[frozenset[str]], bool]) -> list[str]:
    """A smallest set to do without, given that it fails with all. Empty if none helps."""
    if not suspects or not works_without(frozenset(suspects)):
        return []
    found: list[str] = []
    left = list(suspects)
    while not (found and works_without(frozenset(found))):
        # The shortest run of suspects that is enough. Its last one is needed.
        low, high = 0, len(left)
        while high - low > 1:
            middle = (low + high) // 2
            enough = works_without(frozenset(found + left[:middle]))
            low, high = (low, middle) if enough else (middle, high)
        found.append(left[high - 1])
        if not (left := left[: high - 1]):
            break
    return found[::-1]
