"""Checks a server's key against known_hosts. Fabric alone would accept any."""

import fnmatch
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import paramiko

from deploykit.errors import DeviceError
from deploykit.support.terminal import ASKING


@dataclass(frozen=True)
class _Entry:
    where: str
    marker: str
    kind: str
    key: str


class HostKeyCheck(paramiko.MissingHostKeyPolicy):
    def __init__(self, name: str, files: Sequence[Path], accept_new: bool) -> None:
        """`name` is as known_hosts spells it. A new key goes into the first of `files`."""
        self._name = name
        self._files = files
        self._accept_new = accept_new
        self._entries = [entry for file in files for entry in _entries_for(name, file)]

    def preferred(self, algorithms: Sequence[str]) -> list[str]:
        """A server with several keys must be asked for one that is on record."""
        kinds = {entry.kind for entry in self._entries}
        if "ssh-rsa" in kinds:
            kinds |= {"rsa-sha2-512", "rsa-sha2-256"}
        return sorted(algorithms, key=lambda algorithm: algorithm not in kinds)

    def missing_host_key(
        self, client: paramiko.SSHClient, hostname: str, key: paramiko.PKey
    ) -> None:
        """Called for every key, because paramiko is given none."""
        known = [entry for entry in self._entries if not entry.marker]
        shown = f"{key.get_name()} {key.fingerprint}"
        for entry in self._entries:
            if (entry.marker, entry.key) == ("@revoked", key.get_base64()):
                raise DeviceError(f"the host key of {self._name} is revoked in {entry.where}")
        if any(entry.key == key.get_base64() for entry in known):
            return
        if known:
            raise DeviceError(
                f"the host key of {self._name} has changed: it is now {shown}, "
                f"not the one in {known[0].where}",
                "Somebody may be intercepting the connection. If the board was reflashed, "
                "delete that line.",
            )
        if not self._accept_new and not _confirmed(f"{self._name} is new. Its key is {shown}."):
            raise DeviceError(
                f"the host key of {self._name} is unknown: {shown}",
                "If that is the board's key, pass --accept-new-host-key.",
            )
        self._record(f"{self._name} {key.get_name()} {key.get_base64()}\n")

    def _record(self, line: str) -> None:
        path = self._files[0]
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            unfinished = path.is_file() and path.read_bytes()[-1:] not in (b"", b"\n")
            with path.open("a") as file:
                file.write(f"\n{line}" if unfinished else line)
        except OSError as error:
            raise DeviceError(
                f"cannot record the host key in {path}: {error.strerror}",
                "Name a writable file with --known-hosts.",
            ) from error


def _entries_for(name: str, path: Path) -> Iterator[_Entry]:
    text = path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""
    for number, line in enumerate(text.splitlines(), 1):
        words = line.partition("#")[0].split()
        marker = words.pop(0) if words and words[0].startswith("@") else ""
        if len(words) >= 3 and _matches(name, words[0]):
            yield _Entry(f"{path}:{number}", marker, words[1], words[2])


def _matches(name: str, patterns: str) -> bool:
    if patterns.startswith("|1|"):
        try:
            return paramiko.HostKeys.hash_host(name, patterns) == patterns
        except (ValueError, AssertionError):
            return False
    found = [
        pattern
        for pattern in patterns.lower().split(",")
        if fnmatch.fnmatchcase(name, pattern.removeprefix("!").replace("[", "[[]"))
    ]
    return bool(found) and not any(pattern.startswith("!") for pattern in found)


def _confirmed(statement: str) -> bool:
    if not (sys.stdin and sys.stdin.isatty()):
        return False
    with ASKING:
        print(f"{statement}\nTrust it? [yes/no] ", end="", file=sys.stderr, flush=True)
        return sys.stdin.readline().strip().lower() in ("y", "yes")
