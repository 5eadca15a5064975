"""Writes an export's folder, perhaps over an earlier one, and discards nothing of the user's."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from deploykit.errors import InputError
from deploykit.support.files import check_replaceable, remove, replacing, sha256

_LISTING = ".deploykit-export"
_SAVED = ".deploykit-replaced"
_OTHER_FOLDER = "Choose another folder with -o."

Listing = dict[str, str | None]
"""The hash of each file as it was exported. None for a folder, and where it was not recorded."""


@contextmanager
def exporting(folder: Path, notes: list[str]) -> Iterator[Path]:
    """Yields an empty folder to fill, whose files then replace those of the earlier export."""
    _read_listing(folder)
    with replacing(folder) as draft:
        draft.mkdir()
        yield draft
        listing = {
            path.relative_to(draft).as_posix(): sha256(path) if path.is_file() else None
            for path in sorted(draft.rglob("*"))
        }
        notes += _carry_over_edits(folder, draft, listing)
        (draft / _LISTING).write_text(json.dumps(listing, indent=1), encoding="utf-8")


def _read_listing(folder: Path) -> Listing:
    """That of the earlier export. It refuses a folder that holds anything else."""
    try:
        stored = json.loads((folder / _LISTING).read_bytes())
        listing = dict.fromkeys(stored) if isinstance(stored, list) else dict(stored)
    except (OSError, ValueError, TypeError):
        listing = {}

    def is_ours(name: str) -> bool:
        is_kept_by_us = bool(listing) and name.partition("/")[0] in (_LISTING, _SAVED)
        return name in listing or is_kept_by_us

    check_replaceable(folder, is_ours, "exporting", _OTHER_FOLDER)
    return listing


def _carry_over_edits(folder: Path, draft: Path, new: Listing) -> list[str]:
    """Copies the files that the user has changed into the draft, and returns notes on that.

    The example is the user's to change. Any other file must suit the library, so an edit to it
    stays only while the export itself would not change it.
    """
    old, kept, unsure = _read_listing(folder), [], []
    for name in _changed_files(folder, old, new):
        if name.startswith("example/") or (old[name] and old[name] == new.get(name)):
            kept.append(name)
        elif old[name] is None and not _is_newer(folder / name, folder / _LISTING):
            unsure.append(name)
        else:
            raise InputError(
                f"{folder}: exporting there would discard your changes to '{name}'",
                f"Move that file away. Or: {_OTHER_FOLDER}",
            )
    notes = []
    if (folder / _SAVED).is_dir():
        shutil.copytree(folder / _SAVED, draft / _SAVED, symlinks=True)
    if unsure:
        (draft / _SAVED).mkdir(exist_ok=True)
        saved = Path(tempfile.mkdtemp(dir=draft / _SAVED, prefix=""))
        for name in unsure:
            _copy(folder / name, saved / name)
        notes.append(
            "The earlier export does not tell which files you changed, so those that were "
            f"replaced are saved in {folder / saved.relative_to(draft)}."
        )
    for name in kept:
        _copy(folder / name, draft / name)
        for entry in (Path(name), *Path(name).parents[:-1]):
            new.setdefault(entry.as_posix(), old.get(entry.as_posix()))
    if kept:
        notes.append(
            f"These have changes of yours, and stay as they are: {', '.join(kept)}. "
            "Remove one to have it written afresh."
        )
    return notes


def _changed_files(folder: Path, old: Listing, new: Listing) -> Iterator[str]:
    """The files there that are neither as they were exported, nor as they are about to be."""
    for name in sorted(old):
        path = folder / name
        if Path(name).is_absolute() or ".." in Path(name).parts:
            continue
        if any((folder / parent).is_symlink() for parent in Path(name).parents[:-1]):
            continue
        if path.is_symlink() or (path.is_file() and sha256(path) not in (old[name], new.get(name))):
            yield name


def _is_newer(path: Path, other: Path) -> bool:
    return path.lstat().st_mtime_ns > other.stat().st_mtime_ns


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if target.is_dir():
        message = f"{source}: it is a link, where the export has a folder of its own"
        raise InputError(message, _OTHER_FOLDER)
    remove(target)
    shutil.copy2(source, target, follow_symlinks=False)
