"""Reading users' files with clear errors, and writing ours whole or not at all."""

import errno
import fcntl
import hashlib
import os
import re
import secrets
import shlex
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from deploykit.errors import InputError, ToolError

PathLike = str | os.PathLike[str]

_LFS_POINTER = b"version https://git-lfs"


def check_readable(path: Path, what: str, max_bytes: int | None = None) -> None:
    """Refuses a file that is missing, empty, too large, or a Git LFS pointer in its place."""
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{path}: the {what} is not a regular file")
        with path.open("rb") as file:
            start = file.read(64)
        size = path.stat().st_size
    except OSError as error:
        raise InputError(f"{path}: cannot read the {what}: {error.strerror}") from error
    if not start:
        raise InputError(f"{path}: the {what} is empty")
    if _LFS_POINTER in start:
        raise InputError(
            f"{path}: this is a Git LFS pointer, not the {what} itself",
            "Run 'git lfs pull' in that repository.",
        )
    if max_bytes is not None and size > max_bytes:
        raise InputError(f"{path}: the {what} has {size:,} bytes; the limit is {max_bytes:,}")


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_replaceable(folder: Path, is_ours: Callable[[str], bool], action: str, hint: str) -> None:
    """Refuses to write over a folder that holds an entry, by relative path, that is not ours."""
    if os.path.lexists(folder) and not folder.is_dir():
        raise InputError(f"{folder}: it exists, and is not a folder", hint)
    for entry in folder.rglob("*"):
        relative = entry.relative_to(folder)
        name = relative.as_posix()
        if not _is_draft(relative.parts[0]) and not is_ours(name):
            raise InputError(f"{folder}: {action} there would delete '{name}'", hint)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a name at which to make a file or folder. On success, that becomes `path`.

    What is replaced keeps its mode and owner. A folder that exists stays, and only its contents
    change, since it may be somebody's working folder or a mount point.
    """
    target = Path(os.path.realpath(path))
    is_folder = os.path.isdir(target)  # noqa: PTH112 - unlike Path.is_dir, this never raises
    name = f".{target.name[:100]}.{secrets.token_hex(4)}.part"
    draft = (target if is_folder else target.parent) / name
    try:
        if os.path.lexists(target) and not is_folder and not target.is_file():
            raise InputError(f"{path}: cannot write it: it is not a regular file")
        target.parent.mkdir(parents=True, exist_ok=True)
        for abandoned in abandoned_drafts(target.parent, target.name):
            remove(abandoned)
        # The lock shows that drafts there may be live ones.
        with _locked(target.parent, fcntl.LOCK_SH):
            if target.is_file():
                # The file may be private, and so its draft is.
                draft.touch(0o600)
            yield draft
            if target.is_dir():
                _replace_contents(target, draft)
            else:
                _copy_access(target, draft)
                draft.replace(target)
    except OSError as error:
        wrong_place = (PermissionError, NotADirectoryError, IsADirectoryError, FileExistsError)
        kind = InputError if isinstance(error, (*wrong_place, FileNotFoundError)) else ToolError
        raise kind(f"{path}: cannot write it: {error.strerror or error}") from error
    finally:
        remove(draft)


def _replace_contents(folder: Path, draft: Path) -> None:
    """The old entries end inside the draft. An error or an interrupt puts them back."""
    if not draft.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
    moves: list[tuple[Path, Path]] = []

    def merge(old: Path, new: Path) -> None:
        if _is_real_folder(old) and _is_real_folder(new):
            for name in sorted({entry.name for entry in (*old.iterdir(), *new.iterdir())}):
                if not _is_draft(name):
                    merge(old / name, new / name)
            return
        _copy_access(old, new)
        for source, destination in ((old, draft / f".{len(moves)}.old"), (new, old)):
            if os.path.lexists(source):
                moves.append((source, destination))
                source.rename(destination)

    with _locked(folder, fcntl.LOCK_EX):
        try:
            merge(folder, draft)
        except BaseException:
            for source, destination in reversed(moves):
                if not os.path.lexists(source):
                    destination.rename(source)
            raise


def _is_real_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _copy_access(old: Path, new: Path) -> None:
    """Gives a new file the owner and mode of the one that it replaces, as far as we may."""
    if all(path.is_file() and not path.is_symlink() for path in (old, new)):
        status = old.stat()
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with suppress(OSError):
                os.chown(new, owner, group)
        # FAT and some network file systems have no modes.
        with suppress(OSError):
            shutil.copymode(old, new)


def _is_draft(name: str, of: str | None = None) -> bool:
    stem = re.escape(of[:100]) if of else ".*"
    return bool(re.fullmatch(rf"\.{stem}\.[0-9a-f]{{8}}\.part", name))


def abandoned_drafts(folder: Path, name: str | None = None) -> list[Path]:
    """What `replacing` left there when it was killed: for the entry `name`, or for any."""
    with _opened(folder) as descriptor:
        if not _try_lock(descriptor, fcntl.LOCK_EX):
            return []
        inside = (folder / name).glob(".*.part") if name else ()
        return [path for path in (*folder.iterdir(), *inside) if _is_draft(path.name, name)]


@contextmanager
def _locked(folder: Path, mode: int) -> Iterator[None]:
    """Goes on without the lock after a moment: under `flock . deploykit`, it is never free."""
    with _opened(folder) as descriptor:
        for _ in range(20):
            if descriptor is None or _try_lock(descriptor, mode):
                break
            time.sleep(0.01)
        yield


@contextmanager
def _opened(folder: Path) -> Iterator[int | None]:
    """None for a folder that may be written but not read."""
    descriptor = None
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        if descriptor is not None:
            os.close(descriptor)


def _try_lock(descriptor: int | None, mode: int) -> bool:
    if descriptor is None:
        return False
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def remove(path: Path) -> None:
    """Removes a file or a folder, if it is there."""
    if os.path.isdir(path):  # noqa: PTH112 - unlike Path.is_dir, this never raises
        shutil.rmtree(path, ignore_errors=True)
    elif os.path.lexists(path):
        path.unlink(missing_ok=True)


def write_script(path: Path, words: Sequence[str]) -> None:
    """A shell script that runs the command in its own folder, with any further arguments."""
    text = f'#!/bin/sh\ncd "$(dirname "$0")" && exec {shlex.join(words)} "$@"\n'
    path.write_text(text, encoding="utf-8")
    path.chmod(0o755)
