"""`qemu`: the agent under qemu-user, registered with a tracker and leased like a pooled board."""

import secrets
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass

from deploykit.device.addresses import format_address, parse_address
from deploykit.device.children import talking_to
from deploykit.device.emulation.plugins import (
    why_alignment_is_unchecked,
    with_alignment_check,
    with_counter,
)
from deploykit.device.emulation.qemu import find_emulator
from deploykit.device.link import Address, Link, LinkError
from deploykit.device.pool.leasing import PrivateAgent, leased
from deploykit.device.pool.protocol import summary
from deploykit.device.pool.tracker import running_tracker
from deploykit.device.transports.base import Destination, Device, Starter, Traits, Usage
from deploykit.device.transports.local import LocalDevice
from deploykit.profile.schema import Profile
from deploykit.toolchain.base import Toolchain
from deploykit.toolchain.selection import select_toolchain
from deploykit.toolchain.zig import Zig

TRAITS = Traits("qemu", is_emulator=True)

# In hexadecimal, as many characters as the agent's --private reads.
_SECRET_BYTES = 16


def make_device(destination: Destination, profile: Profile, usage: Usage) -> Device:
    # The clients of a shared device may want counts.
    counted = usage.counted or usage.shared
    device = emulated_device(destination.name, profile, usage.timeout, counted)
    if usage.shared:
        return device.keeping_weights(destination)
    return QemuDevice(device, parse_address(usage.tracker) if usage.tracker else None)


def read_facts(destination: Destination, timeout: float) -> None:
    """Only a profile says what there is to emulate."""


def emulated_device(name: str, profile: Profile, timeout: float, counted: bool) -> LocalDevice:
    """The agent under QEMU, reached by a pipe and not through a tracker."""
    toolchain = select_toolchain(profile)
    notes = []
    if not toolchain.is_static and not toolchain.sysroot:
        toolchain = Zig(profile)
        notes.append(
            f"Profile {profile.name} has no sysroot, so QEMU ran the model's library in the static "
            "agent of the same ABI. The dynamic agent did not run."
        )
    emulator = find_emulator(profile)
    if obstacle := why_alignment_is_unchecked(emulator, toolchain):
        notes.append(f"Unaligned accesses were not looked for: {obstacle}.")
    else:
        emulator = with_alignment_check(emulator, profile)
    if counted:
        emulator = with_counter(emulator)
    return LocalDevice(name, toolchain, timeout, emulator, notes=tuple(notes))


@dataclass
class QemuDevice(Device):
    local: LocalDevice
    tracker: Address | None
    """None embeds one."""

    def __post_init__(self) -> None:
        self.name = self.local.name
        self.notes = self.local.notes
        self.launcher = self.local.launcher

    def toolchain_for(self, profile: Profile) -> Toolchain:
        return self.local.toolchain

    def starting(self) -> AbstractContextManager[Starter]:
        return self.local.starting()

    @contextmanager
    def connect(self) -> Iterator[Link]:
        # A key of its own, so that on a shared tracker this command leases this emulator.
        key = f"qemu-{secrets.token_hex(4)}"
        peer = self.local.peer
        timeout = self.local.timeout
        secret, password = (secrets.token_hex(_SECRET_BYTES) for _ in range(2))
        with ExitStack() as stack:
            tracker = self.tracker or stack.enter_context(running_tracker(password=password))
            # Fails at once if there is no such tracker, where the agent would keep trying.
            summary(tracker, password)
            flags = ["--tracker", format_address(tracker), "--key", key]
            command = self.local.agent_command(*flags, "--private", "--exit-with-stdin")
            console = stack.enter_context(talking_to(command, peer, timeout))
            console.send(f"{secret}{password}".encode())
            # It prints "listening on HOST:PORT".
            address = parse_address(console.receive_until(b"\n", 200).decode().split()[-1])
            agent = PrivateAgent(address, secret, password)
            link = stack.enter_context(leased(tracker, key, peer, timeout, private=agent))
            # Had it died, somebody else might have taken its port.
            if console.has_ended():
                raise LinkError(f"{peer} ended before its session began")
            yield link
