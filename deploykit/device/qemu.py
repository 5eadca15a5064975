"""The agent under QEMU, registered with a tracker and leased from it like any pooled board."""

import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from deploykit.device.addresses import format_address
from deploykit.device.base import Device
from deploykit.device.children import talking_to
from deploykit.device.link import Address, Link
from deploykit.device.local import LocalDevice
from deploykit.device.pool.leasing import leased
from deploykit.device.pool.protocol import summary
from deploykit.device.pool.tracker import running_tracker
from deploykit.profile.schema import Profile
from deploykit.toolchain.base import Toolchain


@dataclass
class QemuDevice(Device):
    local: LocalDevice
    tracker: Address | None
    """None embeds one."""

    def __post_init__(self) -> None:
        self.name, self.notes, self.launcher = (
            self.local.name,
            self.local.notes,
            self.local.launcher,
        )

    def toolchain_for(self, profile: Profile) -> Toolchain:
        return self.local.toolchain

    @contextmanager
    def connect(self) -> Iterator[Link]:
        # A key of its own, so that on a shared tracker this command leases this emulator.
        key = f"qemu-{secrets.token_hex(4)}"
        peer, timeout = self.local.peer, self.local.timeout
        with ExitStack() as stack:
            tracker = self.tracker or stack.enter_context(running_tracker())
            summary(tracker)
            flags = ["--tracker", format_address(tracker), "--key", key, "--exit-with-stdin"]
            console = stack.enter_context(
                talking_to(self.local.agent_command(*flags), peer, timeout)
            )
            console.receive_until(b"\n", 200)
            yield stack.enter_context(leased(tracker, key, peer, timeout))
