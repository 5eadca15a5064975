"""What every shell offers: running a script on the board, linked to its standard streams."""

import shlex
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass

from deploykit.device.children import explained_by
from deploykit.device.link import Link, LinkError, SilenceError

LOGIN_SECONDS = 30.0

# Whatever the login scripts print comes before this.
_START = "@@deploykit-start"
_MAX_OUTPUT_BYTES = 2**22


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
        """Starts a script for the length of the block.

        Each of its lines must be whole: they are joined, because csh refuses a quoted newline.
        """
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
                raise process.link.loss() or LinkError(f"the link to {self.name} broke")
            return Finished(status, output, process.errors())
