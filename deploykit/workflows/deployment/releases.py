"""A folder of releases on a device. `current` only ever points at one that is whole and tested.

A release is made under a hidden name, checked, and renamed. Only then is the link replaced.
"""

import posixpath
import re
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Literal

import pydantic

from deploykit.data.params import read_params
from deploykit.device.crashes import crash_of
from deploykit.device.files import RemoteFiles
from deploykit.errors import DeviceError, InputError
from deploykit.package.bundle.folder import MANIFEST, TEST_INPUTS, TEST_OUTPUTS
from deploykit.package.bundle.manifest import read_manifest
from deploykit.support import progress
from deploykit.support.cache import content_key
from deploykit.support.files import sha256
from deploykit.support.formats import check_version
from deploykit.workflows.deployment.interfaces import (
    Interface,
    interface_of_example,
    interface_of_manifest,
)
from deploykit.workflows.results.shipping import ReleaseSummary

RUNNER = "run"
FORMAT_VERSION = 1
RECORD = "release.json"
UNTOUCHED = "Nothing was changed."
_FALLBACK, _COMMAND_LOG = ".fallback", "then.log"
# Into a file, since a program that it leaves running would hold a pipe open.
_RUN_COMMAND = 'cd "$1" && rm -f "$2" && exec /bin/sh -c "$3" >"$2" 2>&1'
_NAME = re.compile(r"\d{6,}-[0-9a-f]{8}")


class Limits(pydantic.BaseModel):
    rtol: float
    atol: float
    noise_rms: float = 0
    noise_largest: float = 0


class Release(pydantic.BaseModel):
    format_version: Literal[1] = 1
    files: dict[str, str]
    """SHA-256 by path."""
    limits: dict[str, Limits]
    """For the recorded test, by output."""
    stream_limits: list[dict[str, Limits]] = []
    """The same for each step of the recorded stream, if the model has state."""
    previous: str | None = None
    """What was current before it, and so where a rollback goes."""
    interface: Interface | None = None
    programs: list[str] = []
    """The user's files that may be run."""
    model: str | None = None
    label: str | None = None
    date: str | None = None

    def can_run(self, name: str) -> bool:
        return name == RUNNER or name in self.programs

    def has_same_contents(self, other: "Release") -> bool:
        ignored = {"previous", "interface", "model", "label", "date"}
        return self.model_dump(exclude=ignored) == other.model_dump(exclude=ignored)


class _Titled(pydantic.BaseModel):
    """A manifest, for a release whose record does not name its model."""

    model: str


class Releases:
    def __init__(self, files: RemoteFiles, root: PurePosixPath, launcher: Sequence[str]) -> None:
        self._files = files
        self._root = root
        self._launcher = launcher
        self._all = root / "releases"
        self._draft = root / "releases/.draft"
        self.state = UNTOUCHED
        """What to tell the user if the link fails now."""
        self.last_known: str | None = None
        """The current release, for that event. None if there is none, or if it is in doubt."""

    def lock(self, timeout: float) -> None:
        self._files.make_folders(self._all)
        if not self._files.try_lock(self._root / ".lock"):
            deadline = time.monotonic() + timeout
            with progress.step(f"Waiting for another deploy to {self._root}"):
                while not self._files.try_lock(self._root / ".lock"):
                    if time.monotonic() > deadline:
                        raise DeviceError(f"another deploy has held {self._root} for {timeout:g} s")
                    time.sleep(0.2)
        if "current" in self._files.names_in(self._root) and not self.current:
            raise InputError(
                f"{self._root}/current is not a link that deploykit made",
                "Choose another folder with --to.",
            )
        self._files.remove(self._draft)
        self.last_known = self.current
        self.state = f"The current release is as it was: {self.last_known or 'there is none'}."

    @property
    def names(self) -> list[str]:
        return list(filter(_NAME.fullmatch, self._files.names_in(self._all)))

    @property
    def current(self) -> str | None:
        return self._linked("current")

    def _linked(self, link: str) -> str | None:
        name = self._files.link_target(self._root / link).removeprefix("releases/")
        return name if _NAME.fullmatch(name) else None

    def record(self, name: str | None) -> Release | None:
        """None if the release is gone, or its record is damaged."""
        if not name or not _NAME.fullmatch(name):
            return None
        text = self._files.read_bytes(self._all / name / RECORD).decode(errors="replace")
        if version := re.search(r'"format_version": ?(\d{1,9})', text):
            check_version(f"{self._all}/{name}", int(version[1]), FORMAT_VERSION)
        with suppress(pydantic.ValidationError):
            return Release.model_validate_json(text)
        return None

    def summaries(self) -> tuple[ReleaseSummary, ...]:
        return tuple(map(self._summary, self.names))

    def _summary(self, name: str) -> ReleaseSummary:
        record = self.record(name) or Release(files={}, limits={})
        model = record.model
        if model is None:
            with suppress(pydantic.ValidationError):
                manifest = self._files.read_bytes(self._all / name / MANIFEST)
                model = _Titled.model_validate_json(manifest).model
        return ReleaseSummary(name, model, record.label, record.date)

    def interface(self, name: str) -> Interface | None:
        """As the release records it, or else as its files show it. None if they are damaged."""
        record = self.record(name)
        if record and record.interface:
            return record.interface
        with tempfile.TemporaryDirectory(prefix="deploykit-") as scratch, suppress(InputError):

            def fetched(file: str) -> Path:
                copy = Path(scratch, posixpath.basename(file))
                copy.write_bytes(self._files.read_bytes(self._all / name / file))
                return copy

            if MANIFEST in self._files.names_in(self._all / name):
                manifest = read_manifest(fetched(MANIFEST))
                return interface_of_manifest(manifest, aot=False, scales={})
            inputs, outputs = (read_params(fetched(file)) for file in (TEST_INPUTS, TEST_OUTPUTS))
            return interface_of_example(inputs, outputs, not record or bool(record.stream_limits))
        return None

    def stage(self, release: Release, sources: Mapping[str, Path], scratch: Path) -> list[str]:
        """Returns the files that had to be sent. Others are links to those of earlier releases."""
        earlier = {name: record for name in reversed(self.names) if (record := self.record(name))}
        (scratch / RECORD).write_text(release.model_dump_json(indent=1) + "\n", encoding="utf-8")
        sent = []
        for name, source in {**sources, RECORD: scratch / RECORD}.items():
            path = self._draft / name
            wanted = release.files.get(name) or sha256(source)
            can_run = release.can_run(name)
            self._files.make_folders(path.parent)
            copies = (
                self._all / other / name
                for other, record in earlier.items()
                if record.files.get(name) == wanted and record.can_run(name) == can_run
            )
            if not any(
                self._files.sha256(c) == wanted and self._files.try_hard_link(c, path)
                for c in copies
            ):
                self._files.upload(source, path, executable=can_run)
                self._files.sync(path)
                if self._files.sha256(path) != wanted:
                    raise DeviceError(
                        f"{path} is not what was sent: the device's storage or the link is faulty"
                    )
                if name != RECORD:
                    sent.append(name)
            self._files.sync(path.parent)
        return sent

    def fault_of(self, name: str | None, release: Release) -> str | None:
        """Why a release, or the draft, must not be current. None if it is whole and passes."""
        folder = self._all / name if name else self._draft
        for file, wanted in release.files.items() if name else ():
            if self._files.sha256(folder / file) != wanted:
                return f"{file} is damaged"
        with progress.step("Running the recorded test on the device"):
            status, printed = self._files.execute(
                [*self._launcher, posixpath.join(".", folder / RUNNER), "test"]
            )
        if crash := crash_of("the runner", -status):
            return f"{crash.message}. {crash.hint} {printed}".strip()
        return (printed or f"the runner ended with status {status}") if status else None

    def next_name(self, release: Release) -> str:
        number = 1 + max((int(name.partition("-")[0]) for name in self.names), default=0)
        return f"{number:06}-{content_key(release.files)[:8]}"

    def commit(self, name: str) -> None:
        self._files.rename(self._draft, self._all / name)

    def discard_draft(self) -> None:
        self._files.remove(self._draft)

    def switch_to(self, name: str) -> None:
        before, self.last_known = self.current or "none", None
        self.state = f"The current release is either {before} or {name}, and it is whole."
        self._files.replace_link(self._root / "current", PurePosixPath("releases", name))
        self.last_known = name
        self.state = f"The current release is now {name}, which passed its test."

    @property
    def fallback(self) -> str | None:
        """What was current before a switch whose command has not succeeded yet."""
        return self._linked(_FALLBACK)

    def set_fallback(self, name: str | None) -> None:
        if name:
            self._files.replace_link(self._root / _FALLBACK, PurePosixPath("releases", name))
        else:
            self._files.remove(self._root / _FALLBACK)

    def run_command(self, command: str) -> str | None:
        """In the folder, by the device's shell. It returns how that failed, if it did."""
        settled, root = self.state, posixpath.join(".", self._root)
        self.state += " The command of --then may not have finished."
        with progress.step("Running the command of --then"):
            words = ["/bin/sh", "-c", _RUN_COMMAND, "sh", root, _COMMAND_LOG, command]
            status, printed = self._files.execute(words)
        self.state = settled
        if not status:
            return None
        printed += self._files.read_bytes(self._root / _COMMAND_LOG)[-2000:].decode(
            errors="replace"
        )
        ending = f"ended with status {status}" if status > 0 else f"was ended by signal {-status}"
        return f"{ending}: {printed.strip()}" if printed.strip() else f"{ending}."

    def prune(self, keep: int) -> None:
        """Keeps the current release, and so many to which rollbacks would lead."""
        kept = [self.current]
        while len(kept) <= keep and (record := self.record(kept[-1])):
            kept.append(record.previous)
        for name in set(self.names) - set(kept):
            # First out of sight, so that no listed release is ever partly gone.
            self._files.rename(self._all / name, self._draft)
            self._files.remove(self._draft)
