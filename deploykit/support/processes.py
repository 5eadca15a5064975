"""Child processes that never outlive the call that started them."""

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import IO, Any

from deploykit.errors import ToolError
from deploykit.support.progress import Advance

_OUTPUT_TAIL_BYTES = 4000


@dataclass(frozen=True)
class Command:
    purpose: str
    arguments: Sequence[str | os.PathLike[str]]
    environment: Mapping[str, str | None] = field(default_factory=dict)
    """Changes to this process's. None removes a variable."""
    folder: os.PathLike[str] | None = None


@dataclass(frozen=True)
class Child:
    process: subprocess.Popen[bytes]
    log: IO[bytes]

    def output(self) -> str:
        """The end of what the process has printed."""
        size = os.fstat(self.log.fileno()).st_size
        tail = os.pread(self.log.fileno(), _OUTPUT_TAIL_BYTES, max(0, size - _OUTPUT_TAIL_BYTES))
        return tail.decode(errors="replace").strip()

    def interrupt(self) -> None:
        """Gives it a moment to clean up after itself."""
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(5)


@contextmanager
def started(command: Command, **streams: Any) -> Iterator[Child]:
    """Runs a command for the length of the block, then kills it and all that it started."""
    with tempfile.TemporaryFile() as log:
        defaults = dict(stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)  # noqa: C408
        try:
            process = subprocess.Popen(
                command.arguments,
                cwd=command.folder,
                env={
                    k: v for k, v in {**os.environ, **command.environment}.items() if v is not None
                },
                **{**defaults, **streams},
            )
        except OSError as error:
            raise ToolError(
                f"{command.purpose} failed: cannot run {command.arguments[0]}: {error.strerror}"
            ) from error
        with process:
            try:
                yield Child(process, log)
            finally:
                if process.returncode is None:
                    with suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
                    process.kill()


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))


def run_commands(commands: Sequence[Command], advance: Advance = lambda _: None) -> None:
    """Runs the commands, one a core, in order of starting. The first failure stops them all."""
    waiting = list(reversed(commands))
    running: list[tuple[Command, Child]] = []
    with ExitStack() as stack:
        while waiting or running:
            while waiting and len(running) < usable_cores():
                command = waiting.pop()
                running.append((command, stack.enter_context(started(command))))
            if len(running) == 1:
                running[0][1].process.wait()
            else:
                time.sleep(0.01)
            for command, child in [job for job in running if job[1].process.poll() is not None]:
                if status := child.process.returncode:
                    raise ToolError(
                        f"{command.purpose} failed (status {status}):\n{child.output()}"
                    )
                running.remove((command, child))
                advance(1)


def output_of(command: Command, timeout: float = 120, with_errors: bool = False) -> str:
    """Runs a short command, and returns its standard output."""
    errors = {"stderr": subprocess.STDOUT} if with_errors else {}
    with started(command, stdout=subprocess.PIPE, **errors) as child:
        try:
            output = child.process.communicate(timeout=timeout)[0]
        except subprocess.TimeoutExpired as error:
            raise ToolError(f"{command.purpose} took more than {timeout:g} s") from error
        if status := child.process.returncode:
            printed = (
                output[-_OUTPUT_TAIL_BYTES:].decode(errors="replace")
                if with_errors
                else child.output()
            )
            raise ToolError(f"{command.purpose} failed (status {status}):\n{printed}")
    return output.decode(errors="replace")
