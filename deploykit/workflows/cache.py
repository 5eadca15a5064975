"""The cache verbs."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from deploykit.support.cache import builds_held_off, cache_root
from deploykit.support.cache_entries import entries, remove_unwanted, unclaimed_entries
from deploykit.support.sizes import parse_size


@dataclass(frozen=True)
class CacheUse:
    target: str | None
    """An architecture. None for what serves them all."""
    kind: str
    entries: int
    bytes: int


@dataclass(frozen=True)
class CacheResult:
    folder: Path
    bytes: int
    contents: tuple[CacheUse, ...]
    freed_bytes: int | None = None
    """After pruning or clearing."""
    in_use_bytes: int | None = None
    """How much of what is then left was kept for running commands."""


def cache_show() -> CacheResult:
    """What the cache holds, by target and by kind."""
    counts, sizes = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    for entry in entries(cache_root()):
        group = (entry.architecture or "", entry.kind)
        counts[group] += 1
        sizes[group] += entry.size()
    contents = tuple(
        CacheUse(target or None, kind, count, sizes[target, kind])
        for (target, kind), count in sorted(counts.items())
    )
    return CacheResult(cache_root(), sizes.total(), contents)


def cache_prune(*, max: int | str | None = None) -> CacheResult:
    """Removes old entries and what killed commands left.

    Then it removes the least recently used until at most `max` is left: bytes, or as in "200M".
    """
    limit = None if max is None else parse_size(max, "--max")

    def prune(root: Path) -> None:
        remove_unwanted(root)
        if limit is not None:
            _shrink(root, limit)

    return _freeing(prune)


def cache_clear() -> CacheResult:
    """Removes every entry that no running command needs. Files of other programs stay."""

    def clear(root: Path) -> None:
        for entry in unclaimed_entries(root):
            entry.remove()

    return _freeing(clear)


def _shrink(root: Path, limit: int) -> None:
    total = sum(entry.size() for entry in entries(root))
    for entry in unclaimed_entries(root):
        if total <= limit:
            return
        total -= entry.size()
        entry.remove()


def _freeing(action: Callable[[Path], None]) -> CacheResult:
    with builds_held_off():
        before = cache_show()
        action(cache_root())
        after = cache_show()
        unclaimed = sum(entry.size() for entry in unclaimed_entries(cache_root()))
    # Running commands may be adding to what they have claimed.
    freed, in_use = max(0, before.bytes - after.bytes), max(0, after.bytes - unclaimed)
    return replace(after, freed_bytes=freed, in_use_bytes=in_use)
