"""RPC servers that somebody else started: ours or TVM's own, on a port or in a pool."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from deploykit.device.base import Device
from deploykit.device.fit import check_agent_fits
from deploykit.device.greeting import greet
from deploykit.device.link import Address, Link, connected
from deploykit.device.pool.leasing import leased
from deploykit.device.session import Session
from deploykit.profile.schema import Profile


@dataclass
class RemoteDevice(Device):
    name: str
    address: Address
    key: str
    pooled: bool
    """If so, the address is a tracker's."""
    profile: Profile | None
    timeout: float
    patience: float | None = None
    """How long to queue for a device of the pool, if not for `timeout`."""

    @contextmanager
    def connect(self) -> Iterator[Link]:
        if self.pooled:
            with leased(self.address, self.key, self.name, self.timeout, self.patience) as link:
                yield link
        else:
            with connected(self.address, self.name, self.timeout) as link:
                yield greet(link, self.key)

    @contextmanager
    def open(self) -> Iterator[Session]:
        with super().open() as session:
            if self.profile:
                check_agent_fits(self.profile, session.facts, self.name)
            yield session
