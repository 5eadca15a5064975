"""What both SSH transports offer: running a script on the board, linked to its standard streams."""

import re
import shlex
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from urllib.parse import unquote

from deploykit.device.children import explained_by
from deploykit.device.link import Link, LinkError, SilenceError
from deploykit.errors import InputError

PASSWORD_VARIABLE = "DEPLOYKIT_SSH_PASSWORD"
LOGIN_SECONDS = 30.0

# Whatever the login scripts print comes before this.
_START = "@@deploykit-start"
_MAX_OUTPUT_BYTES = 2**22


@dataclass(frozen=True)
class Login:
    host: str
    user: str | None = None
    port: int | None = None


def parse_login(text: str) -> Login:
    """From `[user@]host[:port]`."""
    user, _, place = text.rstrip("/").rpartition("@")
    if ":" in user:
        raise InputError(
            "a password in an address would show in logs and in the list of processes",
            f"Leave it out and type it at the prompt, or set {PASSWORD_VARIABLE}.",
        )
    parts = re.fullmatch(r"(?:\[([\w:.%]+)\]|(\w[\w.+-]*))(?::(\d{1,5}))?", place)
    if not parts or not 0 < int(parts[3] or 22) < 2**16 or unquote(user).startswith("-"):
        raise InputError(f"'{text}' is not an SSH address", "Write ssh://[USER@]HOST[:PORT].")
    return Login(parts[1] or parts[2], unquote(user) or None, int(parts[3]) if parts[3] else None)


@dataclass(frozen=True)
class RemoteProcess:
    link: Link
    errors: Callable[[], str]
    wait: Callable[[], int]
    """Its exit status, or a negative number if the board did not tell."""


@dataclass(frozen=True)
class Finished:
    status: int
    output: bytes
    errors: str


class Shell:
    """A login. It needs neither SFTP nor port forwarding."""

    name: str

    def _start(self, command: str) -> AbstractContextManager[RemoteProcess]:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    @contextmanager
    def start(self, script: str, *arguments: object) -> Iterator[RemoteProcess]:
        """Each line of `script` is whole: they are joined, because csh refuses a quoted newline."""
        lines = [f"echo {_START}", *filter(None, map(str.strip, script.splitlines()))]
        command = shlex.join(["sh", "-c", "; ".join(lines), "sh", *map(str, arguments)])
        with self._start(command) as process, explained_by(process.errors):
            with process.link.hurried(LOGIN_SECONDS):
                process.link.receive_until(f"{_START}\n".encode(), 2**16)
            yield process

    def run(
        self, script: str, *arguments: object, feed: Iterable[bytes | memoryview] = ()
    ) -> Finished:
        with self.start(script, *arguments) as process:
            try:
                for chunk in feed:
                    process.link.send(chunk)
            except SilenceError:
                raise
            except LinkError:
                pass  # The script has stopped reading, and its status says why.
            with suppress(OSError, EOFError):
                process.link.stream.shutdown(socket.SHUT_WR)
            try:
                output = process.link.receive_until(None, _MAX_OUTPUT_BYTES)
            except SilenceError:
                raise
            except LinkError:
                output = b""
            if (status := process.wait()) < 0:
                raise LinkError(f"the link to {self.name} broke")
            return Finished(status, output, process.errors())
