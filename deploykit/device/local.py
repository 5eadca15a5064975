"""The agent as a child process, run directly or by QEMU. It opens no port."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from deploykit.device.base import Device
from deploykit.device.children import talking_to
from deploykit.device.emulator import Emulator
from deploykit.device.greeting import greet
from deploykit.device.link import Link
from deploykit.runtime.agent import build_agent
from deploykit.support.processes import Command
from deploykit.toolchain.base import Toolchain


@dataclass
class LocalDevice(Device):
    name: str
    toolchain: Toolchain
    timeout: float
    emulator: Emulator | None = None
    agent_flags: Sequence[str] = ()
    notes: tuple[str, ...] = ()

    @property
    def peer(self) -> str:
        return "the agent under QEMU" if self.emulator else "the local agent"

    def agent_command(self, *flags: str) -> Command:
        arguments = [str(build_agent(self.toolchain)), *flags, *self.agent_flags]
        if self.emulator is None:
            return Command("starting the agent", arguments)
        return self.emulator.command(arguments, self.toolchain.sysroot)

    @contextmanager
    def connect(self) -> Iterator[Link]:
        with talking_to(self.agent_command("--stdio"), self.peer, self.timeout) as link:
            yield greet(link)
