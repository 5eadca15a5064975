"""`local`: the agent as a child process. It opens no port."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from deploykit.device.children import talking_to
from deploykit.device.emulation.qemu import Emulator
from deploykit.device.link import Link
from deploykit.device.rpc.handshake import greet
from deploykit.device.transports.base import Destination, Device, Starter, Traits, Usage
from deploykit.errors import InputError
from deploykit.profile.hardware import Facts
from deploykit.profile.host import host_cpu_files, host_facts, why_host_cannot_run
from deploykit.profile.schema import Profile
from deploykit.runtime.agent import build_agent
from deploykit.support.cache import cache_folder
from deploykit.support.processes import Command
from deploykit.toolchain.base import Toolchain
from deploykit.toolchain.selection import select_toolchain

TRAITS = Traits("local")


def make_device(destination: Destination, profile: Profile, usage: Usage) -> Device:
    toolchain = select_toolchain(profile)
    if obstacle := why_host_cannot_run(profile):
        raise InputError(
            f"code for {profile.describe_target()} cannot run on device local: {obstacle}",
            "Use --device qemu, or build with --profile host.",
        )
    device = LocalDevice(destination.name, toolchain, usage.timeout)
    return device.keeping_weights(destination) if usage.shared else device


def read_facts(destination: Destination, timeout: float) -> Facts:
    return replace(host_facts(), cpu_files=host_cpu_files())


@dataclass
class LocalDevice(Device):
    """Runs the agent directly, or under `emulator`."""

    name: str
    toolchain: Toolchain
    timeout: float
    emulator: Emulator | None = None
    agent_flags: Sequence[str] = ()
    notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.emulator:
            command = self.emulator.command([], self.toolchain.sysroot)
            self.launcher = tuple(str(word) for word in command.arguments)

    def toolchain_for(self, profile: Profile) -> Toolchain:
        return self.toolchain

    @property
    def peer(self) -> str:
        return "the agent under QEMU" if self.emulator else "the local agent"

    def agent_command(self, *flags: str) -> Command:
        return self._command([str(build_agent(self.toolchain)), *flags, *self.agent_flags])

    def _command(self, arguments: Sequence[str]) -> Command:
        if self.emulator is None:
            return Command(f"starting {Path(arguments[0]).name}", arguments)
        return self.emulator.command(arguments, self.toolchain.sysroot)

    def keeping_weights(self, destination: Destination) -> "LocalDevice":
        """The same device, with a cache of weights that outlasts a session."""
        folder = cache_folder("weights")
        folder.mkdir(parents=True, exist_ok=True)
        return replace(self, agent_flags=["--cache", str(folder), *destination.cache_flags])

    @contextmanager
    def connect(self) -> Iterator[Link]:
        with talking_to(self.agent_command("--stdio"), self.peer, self.timeout) as link:
            yield greet(link)

    @contextmanager
    def starting(self) -> Iterator[Starter]:
        peer = "the runner under QEMU" if self.emulator else "the local runner"
        yield lambda path, _: talking_to(self._command([str(path), "--stdio"]), peer, self.timeout)
