"""The cache: keyed by content, safe for parallel commands, and safe to delete."""

import fcntl
import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

import platformdirs

from deploykit.errors import ToolError
from deploykit.support import progress
from deploykit.support.cache_claims import Claims
from deploykit.support.cache_entries import DAY_SECONDS, remove_unwanted

# Builds share it, and whatever removes entries holds it alone. Its time is the last tidying's.
_ROOT_LOCK = "deploykit.lock"
_SECONDS_BETWEEN_TIDYING = 10

# Of this process. A command's threads cannot be told from another's, so each claim goes to all.
_running_commands: list[Claims] = []


def cache_root() -> Path:
    chosen = os.environ.get("DEPLOYKIT_CACHE") or platformdirs.user_cache_dir("deploykit")
    return Path(chosen).expanduser().absolute()


def content_key(*parts: object) -> str:
    """A short digest of values that JSON can hold."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]


def cache_path(kind: str, key: str, name: str) -> Path:
    """A file's place. No pruning removes it, or what is beside it, until this command ends."""
    return cache_folder(kind, key) / name


def cache_folder(*names: str) -> Path:
    """A folder from which no pruning removes anything until this command ends."""
    folder = Path(*names)
    for claims in [claims for claims in _running_commands if folder not in claims]:
        with pruning_held_off():
            claims.add(folder)
    return cache_root() / folder


@contextmanager
def running_command() -> Iterator[None]:
    """Keeps every place in the cache that is asked for in the block, until the block ends."""
    with ExitStack() as stack:
        # A read-only cache takes no claims, and this user cannot prune it either.
        with suppress(ToolError), pruning_held_off():
            claims = Claims(cache_root())
            stack.callback(claims.release)
            _running_commands.append(claims)
            stack.callback(_running_commands.remove, claims)
        yield


def mark_used(path: Path) -> None:
    """Keeps the entry that holds `path` from growing old. A cache may be read-only."""
    with suppress(OSError):
        os.utime(path.parent)


def ensure_cached(path: Path, make: Callable[[Path], Path]) -> Path:
    """Returns `path`. If it is absent, `make` first builds that file in a scratch folder."""
    mark_used(path)
    if path.is_file():
        _tidy_after(DAY_SECONDS)
        return path
    with pruning_held_off():
        _build(path, make)
    _tidy_after(_SECONDS_BETWEEN_TIDYING)
    return path


def pruning_held_off() -> AbstractContextManager[None]:
    """For whatever writes into the cache."""
    return _root_locked(fcntl.LOCK_SH, "Waiting for another command that is pruning the cache")


def builds_held_off() -> AbstractContextManager[None]:
    """Waits for the builds that are running, and keeps others from starting."""
    return _root_locked(fcntl.LOCK_EX, "Waiting for other commands to finish building")


def _build(path: Path, make: Callable[[Path], Path]) -> None:
    scratch = path.with_name(f"{path.name}.build")
    waiting = f"Waiting for another command that is building {path.name}"
    with _locked(path.with_name(f"{path.name}.lock"), fcntl.LOCK_EX, waiting):
        try:
            if not path.is_file():
                shutil.rmtree(scratch, ignore_errors=True)
                scratch.mkdir()
                make(scratch).replace(path)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _tidy_after(seconds: float) -> None:
    """Tidies, if that was last done so long ago and no build is running."""
    lock = cache_root() / _ROOT_LOCK
    with suppress(OSError):
        if time.time() - lock.stat().st_mtime < seconds:
            return
        with lock.open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            remove_unwanted(cache_root())
            lock.touch()


@contextmanager
def _root_locked(mode: int, waiting: str) -> Iterator[None]:
    try:
        with _locked(cache_root() / _ROOT_LOCK, mode, waiting):
            yield
    except OSError as error:
        raise ToolError(
            f"cannot use the cache at {cache_root()}: {error}",
            "Set DEPLOYKIT_CACHE to a writable folder with 1 GB free.",
        ) from error


@contextmanager
def _locked(path: Path, mode: int, waiting: str) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+") as file:
        try:
            fcntl.flock(file, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            with progress.step(waiting):
                fcntl.flock(file, mode)
        try:
            yield
        finally:
            # Closing would not do, if a child that was forked meanwhile is still alive.
            fcntl.flock(file, fcntl.LOCK_UN)
