"""A device's files, through its agent."""

import os
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from deploykit.device.memory import is_on_ram_disk
from deploykit.device.rpc.client import CHUNK_BYTES
from deploykit.device.session import Session
from deploykit.errors import InputError

Place = PurePosixPath


class RemoteFiles:
    def __init__(self, session: Session) -> None:
        if "files" not in session.extensions:
            raise InputError(
                f"the server on {session.device} cannot install files", "Reach the board by ssh://."
            )
        self._session = session
        self._mounts = session.read_facts("mounts")[0].decode(errors="replace")

    def try_lock(self, path: Place) -> bool:
        """Held until the session ends."""
        return bool(self._call("try_lock", path))

    def make_folders(self, path: Place) -> None:
        for folder in (*reversed(path.parents), path):
            self._call("make_folder", folder)

    def names_in(self, folder: Place) -> list[str]:
        return sorted(self._text("list", folder).split("/")[:-1])

    def read_bytes(self, path: Place) -> bytes:
        """This and the next two are empty where there is no such thing. It reads up to 16 MB."""
        content = self._call("read", path, False)
        assert isinstance(content, bytes)
        return content

    def sha256(self, path: Place) -> str:
        return self._text("read", path, True)

    def link_target(self, path: Place) -> str:
        return self._text("link_target", path)

    def upload(
        self, source: Path, path: Place, executable: bool = False, private: bool = False
    ) -> None:
        mode = 0o755 if executable else 0o644
        if private:
            mode &= 0o700
        size = source.stat().st_size
        if is_on_ram_disk(self._mounts, str(path)):
            self._session.check_memory(size, f"{path.name} on a RAM disk")
        with (
            source.open("rb") as file,
            self._session.transfer(f"Sending {path.name} to", size) as advance,
        ):
            calls = (
                (str(path), mode, chunk) for chunk in iter(lambda: file.read(CHUNK_BYTES), b"")
            )
            self._session.client.call_each(
                "deploykit.files.append", calls, lambda sent: advance(len(sent[2]))
            )

    def try_hard_link(self, existing: Place, path: Place) -> bool:
        return bool(self._call("link", existing, path))

    def replace_link(self, path: Place, target: Place) -> None:
        """In one step, and on the disk before it returns."""
        draft = path.with_name(f".{path.name}.next")
        self.remove(draft)
        self._call("symlink", target, draft)
        self.rename(draft, path)

    def rename(self, old: Place, new: Place) -> None:
        self._call("rename", old, new)
        self.sync(new.parent)

    def sync(self, path: Place) -> None:
        self._call("sync", path)

    def remove(self, path: Place) -> None:
        self._call("remove", path)

    def execute(self, words: Sequence[str]) -> tuple[int, str]:
        """The exit status, negative for a signal, and what it printed."""
        status, _, printed = self._text("execute", *words).partition("\n")
        return os.waitstatus_to_exitcode(int(status)), printed.strip()

    def _call(self, name: str, *arguments: Place | str | bool) -> object:
        plain = (a if isinstance(a, bool) else str(a) for a in arguments)
        return self._session.client.call(f"deploykit.files.{name}", *plain)

    def _text(self, name: str, *arguments: Place | str | bool) -> str:
        content = self._call(name, *arguments)
        assert isinstance(content, bytes)
        return content.decode(errors="replace")
