"""`rpc://`: a server on a port that somebody else started, ours or TVM's own."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from deploykit.device.addresses import check_key, parse_address
from deploykit.device.fit import check_agent_fits
from deploykit.device.link import Address, Link, connected
from deploykit.device.relay import check_can_relay, relayed
from deploykit.device.rpc.handshake import greet
from deploykit.device.session import Session
from deploykit.device.transports.base import Destination, Device, Starter, Traits, Usage
from deploykit.profile.hardware import Facts
from deploykit.profile.schema import Profile

TRAITS = Traits("rpc://", "HOST:PORT", is_remote=True, is_served=True)


def make_device(destination: Destination, profile: Profile | None, usage: Usage) -> Device:
    address, key = parse_location(TRAITS.location_of(destination))
    return ServedDevice(destination.name, address, key, profile, usage.timeout)


def read_facts(destination: Destination, timeout: float) -> Facts:
    with make_device(destination, None, Usage(timeout)).open() as session:
        return session.full_facts()


def parse_location(text: str) -> tuple[Address, str]:
    """Reads HOST:PORT[/KEY]."""
    address, _, key = text.rstrip("/").partition("/")
    if key:
        check_key(key)
    return parse_address(address), key


@dataclass
class ServedDevice(Device):
    name: str
    address: Address
    key: str
    profile: Profile | None
    timeout: float

    @contextmanager
    def connect(self) -> Iterator[Link]:
        with connected(self.address, self.name, self.timeout) as link:
            yield greet(link, self.key)

    def check_session(self, session: Session) -> None:
        if self.profile:
            check_agent_fits(self.profile, session.facts, self.name)

    @contextmanager
    def starting(self) -> Iterator[Starter]:
        with self.open() as agent:
            check_can_relay(agent)
            yield lambda program, _: relayed(agent, program)
