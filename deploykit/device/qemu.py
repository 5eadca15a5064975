"""The agent under QEMU, registered with a tracker and leased from it like any pooled board."""

import re
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from deploykit.device import tracker
from deploykit.device.emulator import Emulator
from deploykit.device.link import Address, Link, LinkError, connected
from deploykit.device.rpc import RpcClient
from deploykit.device.servers import talking_to
from deploykit.device.session import Session
from deploykit.profile.schema import Profile
from deploykit.runtime.agent import build_agent
from deploykit.support.processes import Command

_MAX_BANNER_BYTES = 200


@dataclass(frozen=True)
class QemuDevice:
    profile: Profile
    emulator: Emulator
    tracker_address: Address | None
    """None embeds a tracker."""
    timeout: float
    name: str = "qemu"

    @contextmanager
    def open(self) -> Iterator[Session]:
        # A key of its own, so that on a shared tracker this command leases this emulator.
        key = f"qemu-{self.profile.architecture.name}-{secrets.token_hex(4)}"
        match_key = tracker.new_match_key(key)
        arguments = self.emulator.command_line(build_agent(self.profile))
        arguments += ["--port", "0", "--key", match_key, "--exit-with-stdin"]
        peer = "the agent under QEMU"
        with ExitStack() as stack:
            enter = stack.enter_context
            console = enter(talking_to(Command("starting QEMU", arguments), peer, self.timeout))
            address = self.tracker_address or enter(tracker.embedded_tracker())
            enter(tracker.offered(address, key, tracker.Lease(_await_port(console), match_key)))
            lease = tracker.lease(address, key)
            link = enter(connected(lease.address, peer, self.timeout))
            yield Session(RpcClient(link, lease.match_key), self.name, emulated=True)


def _await_port(console: Link) -> Address:
    banner = b""
    while not banner.endswith(b"\n") and len(banner) < _MAX_BANNER_BYTES:
        banner += console.receive(1)
    if not (announced := re.fullmatch(rb"listening on ([\d.]+):(\d+)\n", banner)):
        raise LinkError(f"{console.peer} did not start: {banner.decode(errors='replace')}")
    return announced[1].decode(), int(announced[2])
