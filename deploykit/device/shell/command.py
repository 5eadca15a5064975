"""A shell that a command on this machine gives. The command is run afresh for each script."""

import shlex
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from deploykit.device import liveness
from deploykit.device.children import explained_by, linked_child
from deploykit.device.link import Link, LinkError, SilenceError
from deploykit.device.shell.base import LOGIN_SECONDS, RemoteProcess, Shell
from deploykit.errors import DeviceError
from deploykit.support.processes import Command

_MARK = b"@@deploykit-echo"
_STATUS = 42
# The quotes keep a terminal's echo of this line from passing for the mark.
_PRINT_MARK = 'echo @@deploykit-"echo"'
_ECHO_SCRIPT = f"{_PRINT_MARK}; cat; exit {_STATUS}"
# Every byte, both line endings, and the escapes of ssh and its like.
_PATTERN = bytes(range(256)) + b"\r\n\n~~\r~.\n+++\n" + bytes(reversed(range(256)))
_MOST_BYTES = 2**16
_HINT = (
    "It must give a shell with no terminal, and pass on every byte, the end of its input and the "
    "exit status, as 'docker exec -i NAME sh' and 'ssh -T HOST' do."
)
# How newer and older versions of adb refuse -T.
_OLD_ADBD_REFUSALS = ("only supports allocating a pty", "support PTY args")
_OLD_ADBD_HINT = (
    "An adbd without the shell_v2 feature, as before Android 7, gives only a terminal. If the "
    "board has an SSH server, run 'adb forward tcp:2222 tcp:22' and use --device "
    "ssh://root@127.0.0.1:2222. If not, 'adb push' the agent that 'deploykit build --profile P' "
    "names, make it executable, start it in 'adb shell' with '--port 9090', run 'adb forward "
    "tcp:9090 tcp:9090', and use --device rpc://127.0.0.1:9090."
)


class CommandShell(Shell):
    def __init__(self, name: str, command: Command, timeout: float) -> None:
        self.name = name
        self._command = command
        self._timeout = timeout
        self._can_overlap = False

    def close(self) -> None:
        """Nothing is kept between scripts."""

    def check_stream(self) -> None:
        """Has bytes echoed, and raises DeviceError if the command is no faithful pipe."""
        try:
            self._check_stream()
        except DeviceError as error:
            raise type(error)(error.message, self._cure_for(error.message)) from error

    def _cure_for(self, fault: str) -> str:
        if any(refusal in fault for refusal in _OLD_ADBD_REFUSALS):
            return _OLD_ADBD_HINT
        words = [Path(word).name for word in self._command.arguments]
        if "adb" in words and "-T" not in words:
            return f"Use 'adb shell -T', if 'adb features' lists shell_v2. {_OLD_ADBD_HINT}"
        return _HINT

    def _check_stream(self) -> None:
        with (
            self._start(shlex.join(["sh", "-c", _ECHO_SCRIPT])) as process,
            explained_by(process.errors),
            process.link.hurried(LOGIN_SECONDS),
        ):
            self._await_mark(process.link)
            # A command that admits one shell at a time cannot be asked whether its board lives.
            self._can_overlap = self._answers(liveness.PULSE_SECONDS)
            self._check_echo(process.link)
            if (status := process.wait()) != _STATUS:
                fault = f"it ended with status {status} where its shell gave {_STATUS}"
                raise DeviceError(f"{self.name} loses the exit status: {fault}")

    @contextmanager
    def _start(self, command: str) -> Iterator[RemoteProcess]:
        with linked_child(self._command, self.name, self._timeout) as (link, child):

            def wait() -> int:
                with suppress(subprocess.TimeoutExpired):
                    return child.process.wait(link.timeout)
                return -1

            # A shell may read ahead, so nothing more is sent until the script has answered. If the
            # command has ended already, waiting for that answer reports it.
            with suppress(LinkError):
                link.send(f"exec {command}\n".encode(errors="surrogateescape"))
            if self._can_overlap:
                link.is_alive = self._is_alive
            yield RemoteProcess(link, child.output, wait)

    def _is_alive(self) -> bool:
        deadline = time.monotonic() + liveness.longest_silence()
        while (left := deadline - time.monotonic()) > 0:
            if self._answers(left):
                return True
            time.sleep(min(left, 1))
        return False

    def _answers(self, seconds: float) -> bool:
        """Whether another run of the command gives a shell in time."""
        with suppress(LinkError), linked_child(self._command, self.name, seconds) as (link, _):
            link.send(f"{_PRINT_MARK}; exit\n".encode())
            return bool(link.receive_until(_MARK, _MOST_BYTES))
        return False

    def _await_mark(self, link: Link) -> None:
        try:
            link.receive_until(_MARK, _MOST_BYTES)
            ending = link.receive(1)
        except LinkError as error:
            raise type(error)(f"{self.name} gave no shell: {error.message}") from error
        if ending != b"\n":
            raise self._mangling("it changes line endings, as a terminal does")

    def _check_echo(self, link: Link) -> None:
        link.send(_PATTERN)
        with suppress(OSError):
            link.stream.shutdown(socket.SHUT_WR)
        for sent in _PATTERN:
            try:
                (received,) = link.receive(1)
            except LinkError as error:
                raise self._mangling(f"0x{sent:02x} did not come back") from error
            if received != sent:
                raise self._mangling(f"0x{received:02x} came back in place of 0x{sent:02x}")
        try:
            extra = link.receive_until(None, _MOST_BYTES)
        except SilenceError as error:
            message = f"{self.name} does not pass on the end of its input"
            raise DeviceError(message) from error
        if extra:
            raise self._mangling(f"it adds {extra[:40]!r} to the shell's output")

    def _mangling(self, fault: str) -> DeviceError:
        return DeviceError(f"{self.name} mangles bytes: {fault}")
