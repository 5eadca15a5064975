"""A board with an SSH server. RPC runs inside the SSH connection, so no port opens there."""

import math
import posixpath
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from deploykit.device.base import Device
from deploykit.device.destinations import Destination
from deploykit.device.emulator import EMULATOR_VARIABLE
from deploykit.device.fit import check_agent_fits, check_device_fits
from deploykit.device.greeting import greet
from deploykit.device.link import Link, LinkError, SilenceError
from deploykit.device.session import Session
from deploykit.device.ssh.collection import collect_facts
from deploykit.device.ssh.placement import place_agent
from deploykit.device.ssh.shell import LOGIN_SECONDS, Shell, parse_login
from deploykit.errors import InputError
from deploykit.profile.hardware import Facts
from deploykit.profile.schema import Profile
from deploykit.runtime.agent import build_agent
from deploykit.toolchain.selection import select_toolchain


class SshDevice(Device):
    def __init__(self, destination: Destination, profile: Profile | None, timeout: float) -> None:
        self._login = parse_login(destination.address.partition("://")[2])
        self.name, self.launcher = destination.name, destination.launcher
        self._destination, self._profile, self._timeout = destination, profile, timeout
        self._shell: Shell | None = None
        self._agent: str | None = None
        self._secrets: dict[str, str] = {}
        if (key := destination.ssh.identity) and not Path(key).expanduser().is_file():
            raise InputError(f"{key}: no such key file")

    def shell(self) -> Shell:
        """Logs in, the first time and after a broken link."""
        if self._shell is None:
            arguments = self.name, self._login, self._destination.ssh, self._timeout
            if self._destination.ssh.system_ssh:
                from deploykit.device.ssh.system_shell import SystemShell

                self._shell = SystemShell(*arguments)
            else:
                from deploykit.device.ssh.fabric_shell import FabricShell

                self._shell = FabricShell(*arguments, self._secrets)
        return self._shell

    def facts(self) -> Facts:
        return collect_facts(self.shell())

    def check_fit(self) -> None:
        facts = self.facts()
        # Behind a launcher, such as an emulator, only the agent knows what it runs on.
        if self._profile and not self.launcher:
            check_device_fits(self._profile, facts, self.name)

    @contextmanager
    def connect(self) -> Iterator[Link]:
        with ExitStack() as stack:
            was_in_use = self._shell is not None
            try:
                link = self._start_agent(stack)
            except LinkError as error:
                # The board may have rebooted, or dropped a login that sat idle.
                self.close()
                if not was_in_use or isinstance(error, SilenceError):
                    raise
                link = self._start_agent(stack)
            yield link

    @contextmanager
    def open(self) -> Iterator[Session]:
        with super().open() as session:
            if self._profile and self.launcher:
                check_agent_fits(self._profile, session.facts, self.name)
            yield session

    def close(self) -> None:
        if self._shell:
            self._shell.close()
        self._shell = self._agent = None

    def _start_agent(self, stack: ExitStack) -> Link:
        assert self._profile is not None
        if self._agent is None:
            agent, folder = (
                build_agent(select_toolchain(self._profile)),
                self._destination.ssh.folder,
            )
            self._agent = place_agent(self.shell(), agent, folder, self.launcher)
        flags = ["--stdio", "--timeout", max(600, math.ceil(self._timeout))]
        flags += ["--cache", posixpath.dirname(self._agent), *self._destination.cache_flags]
        emulated = any("qemu" in word for word in self.launcher)
        script = f'{f"export {EMULATOR_VARIABLE}=qemu; " * emulated}exec "$@"'
        with ExitStack() as attempt:
            process = attempt.enter_context(
                self.shell().start(script, *self.launcher, self._agent, *flags)
            )
            with process.link.hurried(LOGIN_SECONDS):
                greet(process.link)
            stack.push(attempt.pop_all())
        return process.link
