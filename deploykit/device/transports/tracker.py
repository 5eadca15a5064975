"""`tracker://`: the next free device of a tracker's pool."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from deploykit.device.link import Link
from deploykit.device.pool.leasing import leased
from deploykit.device.pool.protocol import summary
from deploykit.device.transports.base import Destination, Device, Traits, Usage
from deploykit.device.transports.rpc import ServedDevice, parse_location
from deploykit.errors import InputError
from deploykit.profile.hardware import Facts
from deploykit.profile.schema import Profile

TRAITS = Traits("tracker://", "HOST:PORT/KEY", is_remote=True, is_served=True, is_pooled=True)

# Another client may take a free device first, and then it is not worth a wait.
_PEER_PATIENCE_SECONDS = 2


def make_device(destination: Destination, profile: Profile | None, usage: Usage) -> Device:
    location = TRAITS.location_of(destination)
    if "/" not in location.rstrip("/"):
        raise InputError(f"{destination.address}: it has no key", "Write tracker://HOST:PORT/KEY.")
    address, key = parse_location(location)
    return PooledDevice(destination.name, address, key, profile, usage.timeout)


def read_facts(destination: Destination, timeout: float) -> Facts:
    with make_device(destination, None, Usage(timeout)).open() as session:
        return session.full_facts()


@dataclass
class PooledDevice(ServedDevice):
    """Its address is the tracker's."""

    patience: float | None = None
    """How long to queue, if not for `timeout`."""

    @contextmanager
    def connect(self) -> Iterator[Link]:
        with leased(self.address, self.key, self.name, self.timeout, self.patience) as link:
            yield link

    def free_peers(self) -> Sequence[Device]:
        free = sum(status.free for status in summary(self.address) if status.key == self.key)
        return [replace(self, patience=_PEER_PATIENCE_SECONDS) for _ in range(free)]
