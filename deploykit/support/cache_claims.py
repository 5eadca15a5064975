"""Which parts of the cache running commands need.

Each command lists them in a file of its own, and holds a lock on that file while it lives. A forked
helper inherits the file, so what it finds in the cache is kept for its parent too.
"""

import fcntl
import os
import secrets
from contextlib import suppress
from pathlib import Path

_FOLDER = "claims"
_SUFFIX = ".claims"


class Claims:
    """One command's list. Nothing may be pruning the cache while it is made, or added to."""

    def __init__(self, root: Path) -> None:
        self._path = root / _FOLDER / f"{secrets.token_hex(8)}{_SUFFIX}"
        self._path.parent.mkdir(exist_ok=True)
        self._file = self._path.open("ab", buffering=0)
        self._listed: set[Path] = set()
        fcntl.flock(self._file, fcntl.LOCK_EX)

    def __contains__(self, folder: Path) -> bool:
        return folder in self._listed

    def add(self, folder: Path) -> None:
        """`folder` is relative to the cache's root."""
        # Another thread's command may have just ended.
        with suppress(ValueError):
            self._file.write(os.fsencode(folder) + b"\n")
        self._listed.add(folder)

    def release(self) -> None:
        with suppress(OSError):
            self._path.unlink()
        self._file.close()


def claimed_folders(root: Path) -> set[Path]:
    """What running commands have listed. The lists of killed commands are removed."""
    folders = set()
    for path in root.glob(f"{_FOLDER}/*{_SUFFIX}"):
        with suppress(FileNotFoundError), path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                folders |= {root / os.fsdecode(line) for line in file.read().splitlines()}
            else:
                path.unlink()
    return folders
