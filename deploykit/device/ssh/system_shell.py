"""Logs in by the `ssh` program. One login carries every command."""

import re
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from deploykit.device import liveness
from deploykit.device.children import explained_by, linked_child
from deploykit.device.link import Link, LinkError, board_gone
from deploykit.device.shell.base import LOGIN_SECONDS, RemoteProcess, Shell
from deploykit.device.ssh.login import OLD_SERVER_SETTINGS, Login
from deploykit.errors import ToolError
from deploykit.support.processes import Command, started
from deploykit.support.ssh_options import SshOptions

_SSH_FAILED = 255
_CLOSING_SECONDS = 0.5
_TYPING_SECONDS = 300.0
_OLD_SERVER_HINT = (
    "If the server is Dropbear before 2020.79, use an RSA or ECDSA key, not ed25519, and put "
    f"{OLD_SERVER_SETTINGS}."
)


class SystemShell(Shell):
    def __init__(self, name: str, login: Login, options: SshOptions, timeout: float) -> None:
        if not shutil.which("ssh"):
            raise ToolError("--system-ssh needs the ssh program", "Install openssh-client.")
        self.name = name
        self._login = login
        self._timeout = timeout
        interactive = bool(sys.stdin and sys.stdin.isatty())
        with ExitStack() as stack:
            # A socket's path must be short, and TMPDIR may not be.
            folder = stack.enter_context(
                tempfile.TemporaryDirectory(prefix="deploykit-", dir="/tmp")
            )
            self._flags = [*_flags(login, options, interactive, timeout), "-S", f"{folder}/ssh"]
            ours, theirs = map(stack.enter_context, socket.socketpair())
            # It ends when its input closes, even if this process is killed.
            master = self._command("echo ready; cat", "-M", "-oControlPersist=no")
            # Only in this process's own group can it prompt on the terminal.
            streams = {"stdin": theirs, "stdout": theirs, "start_new_session": not interactive}
            child = stack.enter_context(started(master, **streams))
            theirs.close()
            patience = _TYPING_SECONDS if interactive else min(timeout, LOGIN_SECONDS)
            try:
                with explained_by(child.output):
                    Link(ours, f"ssh to {name}", patience).receive_until(b"ready\n", 2**16)
            except LinkError as error:
                if re.search("no matching|Permission denied", error.message):
                    raise LinkError(error.message, _OLD_SERVER_HINT) from error
                raise
            self._master = child
            self._stack = stack.pop_all()

    def close(self) -> None:
        self._stack.close()

    @contextmanager
    def _start(self, command: str) -> Iterator[RemoteProcess]:
        # If the login has gone, the ProxyCommand makes this fail, and not log in again.
        through_master = self._command(command, "-oControlMaster=no", "-oProxyCommand=false")
        with linked_child(through_master, self.name, self._timeout) as (link, child):

            def wait() -> int:
                with suppress(subprocess.TimeoutExpired):
                    child.process.wait(self._timeout)
                status = child.process.returncode
                return -1 if status in (None, _SSH_FAILED) else status

            link.loss = self._loss
            yield RemoteProcess(link, child.output, wait)

    def _loss(self) -> LinkError | None:
        with suppress(subprocess.TimeoutExpired):
            self._master.process.wait(_CLOSING_SECONDS)
        if self._master.process.returncode is None:
            return None
        return board_gone(self.name, "not responding" in self._master.output())

    def _command(self, remote: str, *flags: str) -> Command:
        return Command(
            "starting ssh", ["ssh", *flags, *self._flags, "--", self._login.host, remote]
        )


def _flags(login: Login, options: SshOptions, interactive: bool, timeout: float) -> list[str]:
    flags = ["-T", "-oClearAllForwardings=yes", "-oRemoteCommand=none"]
    flags += [f"-oServerAliveInterval={max(1, int(liveness.PULSE_SECONDS))}"]
    flags += [f"-oServerAliveCountMax={liveness.MOST_MISSED_PULSES - 1}"]
    flags += [f"-oConnectTimeout={max(1, int(min(timeout, LOGIN_SECONDS)))}"]
    if not interactive:
        flags.append("-oBatchMode=yes")
    if options.accept_new_host_key:
        flags.append("-oStrictHostKeyChecking=accept-new")
    if options.known_hosts:
        quoted = str(Path(options.known_hosts)).replace("\\", "\\\\").replace('"', '\\"')
        flags.append(f'-oUserKnownHostsFile="{quoted.replace("%", "%%")}"')
    given = {"-l": login.user, "-p": login.port, "-i": options.identity, "-F": options.config}
    for flag, value in given.items():
        if value:
            flags += [flag, str(value)]
    return flags
