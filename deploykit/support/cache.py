"""The cache: keyed by content, safe for parallel commands, and safe to delete."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import platformdirs

from deploykit.errors import ToolError
from deploykit.support import progress


def cache_root() -> Path:
    chosen = os.environ.get("DEPLOYKIT_CACHE") or platformdirs.user_cache_dir("deploykit")
    return Path(chosen).expanduser().absolute()


def content_key(*parts: object) -> str:
    """A short digest of values that JSON can hold."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]


def cache_path(kind: str, key: str, name: str) -> Path:
    return cache_root() / kind / key / name


def ensure_cached(path: Path, make: Callable[[Path], Path]) -> Path:
    """Returns `path`. If it is absent, `make` first builds that file in a scratch folder."""
    if path.is_file():
        return path
    import filelock  # Slow to import, and a warm command never needs it.

    scratch = path.with_name(f"{path.name}.build")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(path.with_name(f"{path.name}.lock"))
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            with progress.step(f"Waiting for another command that is building {path.name}"):
                lock.acquire()
        try:
            if not path.is_file():
                shutil.rmtree(scratch, ignore_errors=True)
                scratch.mkdir()
                make(scratch).replace(path)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
            lock.release()
    except OSError as error:
        raise ToolError(
            f"cannot use the cache at {cache_root()}: {error}",
            "Set DEPLOYKIT_CACHE to a writable folder with 1 GB free.",
        ) from error
    return path
