"""What the cache's folder holds, and what in it is no longer wanted.

Only names that deploykit makes count, since DEPLOYKIT_CACHE may name a folder with other files.
"""

import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from deploykit.support.cache_claims import claimed_folders
from deploykit.support.files import abandoned_drafts, remove

DAY_SECONDS = 24 * 3600
KEPT_DAYS = 30
SCRATCH = "scratch"
"""The kind that holds what is worth keeping for only a day."""
_KINDS = ("products", "objects", "models", "llvm", "reproducers", SCRATCH)
_KEYED_NAME = re.compile(r"(?:(\w+)-)?[0-9a-f]{20}")
# Each refers to the others, so they stay or go together.
_ZIG_FOLDERS = ("h", "o", "z", "b", "tmp")


@dataclass(frozen=True)
class Entry:
    kind: str
    architecture: str | None
    """None if it serves every target."""
    paths: tuple[Path, ...]
    last_used: float

    @property
    def is_old(self) -> bool:
        days = 1 if self.kind == SCRATCH else KEPT_DAYS
        return time.time() - self.last_used > days * DAY_SECONDS

    def size(self) -> int:
        return sum(map(_size, self.paths))

    def remove(self) -> None:
        for path in self.paths:
            remove(path)


def entries(root: Path) -> list[Entry]:
    """The least recently used first."""
    found = []
    for kind in _KINDS:
        for path in root.glob(f"{kind}/*"):
            if name := _KEYED_NAME.fullmatch(path.name):
                found.append(Entry(kind, name[1], (path,), _modified(path)))
    for path in root.glob("weights/*.weights*"):
        found.append(Entry("weights", None, (path,), _modified(path)))
    zig = tuple(root / "zig" / name for name in _ZIG_FOLDERS if (root / "zig" / name).is_dir())
    if zig:
        found.append(Entry("zig", None, zig, max(map(_modified, (root / "zig", *zig)))))
    return sorted(found, key=lambda entry: entry.last_used)


def unclaimed_entries(root: Path) -> list[Entry]:
    """Those that no running command needs. Until they are removed, none may claim any."""
    claimed = claimed_folders(root)
    return [
        entry
        for entry in entries(root)
        if claimed.isdisjoint((entry.paths[0], entry.paths[0].parent))
    ]


def remove_unwanted(root: Path) -> None:
    """Removes old entries, and what killed commands left. No build may be running."""
    for entry in unclaimed_entries(root):
        if entry.is_old:
            entry.remove()
    for entry in entries(root):
        if entry.kind in _KINDS:
            folder = entry.paths[0]
            for path in [*folder.glob("*.build"), *abandoned_drafts(folder)]:
                remove(path)
                # Removing is not using.
                with suppress(OSError):
                    os.utime(folder, (entry.last_used, entry.last_used))
    for path in root.glob("zig/tmp/*"):
        if time.time() - _modified(path) > DAY_SECONDS:
            remove(path)


def _modified(path: Path) -> float:
    try:
        return path.lstat().st_mtime
    except FileNotFoundError:
        return time.time()


def _size(path: Path) -> int:
    """Another command may be removing files meanwhile."""
    files = [Path(folder, name) for folder, _, names in os.walk(path) for name in names]
    total = 0
    for file in files if path.is_dir() else [path]:
        with suppress(FileNotFoundError):
            total += file.lstat().st_size
    return total
