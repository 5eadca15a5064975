"""Whether writing one path would harm another, by whatever names and links they are reached."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from deploykit.errors import InputError

Named = tuple[str, Path]
"""What a message calls a path, and the path."""

# No bundle or dataset is read deeper, and a link to a parent would never end.
_DEPTH = 3


def check_apart(outputs: Sequence[Named], inputs: Iterable[Named]) -> None:
    """Refuses an output that is, holds or lies inside an input or another output."""
    for (name, path), (other_name, other) in itertools.permutations(outputs, 2):
        if _is_same(path, other):
            raise InputError(f"{path}: {name} and {other_name} name the same file")
        # No folder that we write holds a page, so one may join it.
        if _real(other) in _real(path).parents and path.suffix.lower() != ".html":
            raise InputError(f"{path}: {name} lies inside {other_name}, which is written whole")
    if not outputs:
        return
    parts = [(name, part) for name, path in inputs for part in _with_contents(path, _DEPTH)]
    for name, path in outputs:
        hint = f"Give {name} another path."
        own = _identity(path)
        above = set(map(_identity, _real(path).parents))
        is_folder = os.path.isdir(path)  # noqa: PTH112 - unlike Path.is_dir, this never raises
        for input_name, part in parts:
            if (identity := _identity(part)) is None:
                continue
            if identity == own or (is_folder and own in map(_identity, _real(part).parents)):
                raise InputError(f"{path}: {name} would replace {input_name}, {part}", hint)
            if identity in above:
                raise InputError(f"{path}: {name} lies inside {input_name}, {part}", hint)


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _identity(path: Path) -> tuple[int, int] | None:
    """The same for every link to a file. None if there is no such file."""
    with suppress(OSError, ValueError):
        status = _real(path).stat()
        return status.st_dev, status.st_ino
    return None


def _is_same(first: Path, second: Path) -> bool:
    identity = _identity(first)
    return _real(first) == _real(second) or (identity is not None and identity == _identity(second))


def _with_contents(path: Path, depth: int) -> Iterator[Path]:
    """A folder's entries may be links to files elsewhere."""
    yield path
    with suppress(OSError, ValueError):
        for entry in path.iterdir() if depth else ():
            yield from _with_contents(entry, depth - 1)
