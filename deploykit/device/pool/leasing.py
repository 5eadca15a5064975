"""Waiting for a device of the pool."""

import select
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import cast

from deploykit.device.addresses import format_address
from deploykit.device.link import Address, Link, LinkError, connected
from deploykit.device.pool.protocol import Code, hear, summary, tell, tracker_link
from deploykit.device.rpc.handshake import greet
from deploykit.errors import DeviceError, suggest

# A device or the tracker may be away for so long, while it restarts, without failing a client.
_ABSENCE_SECONDS = 8.0
_POLL_SECONDS = 1.0


@dataclass(frozen=True)
class PrivateAgent:
    """One that this command started. Anyone may offer a device under its key, or lease it."""

    address: Address
    client_secret: str
    """What it wants after the key of its offer. No tracker learns it."""
    tracker_password: str


@contextmanager
def leased(
    tracker: Address,
    key: str,
    peer: str,
    timeout: float,
    patience: float | None = None,
    private: PrivateAgent | None = None,
) -> Iterator[Link]:
    """Waits for a device, and yields a link to it. The device is free again after the block."""
    password = private.tracker_password if private else ""
    summary(tracker, password)
    queue = _Queue(tracker, password, key, patience or timeout)
    while True:
        with ExitStack() as stack:
            try:
                address, match_key = queue.wait()
                if private and address != private.address:
                    raise LinkError(f"a stranger's device is on offer in place of {peer}")
                link = stack.enter_context(connected(address, peer, timeout))
                with link.hurried():
                    greet(link, match_key, private.client_secret if private else "")
            except LinkError as error:
                # An offer can outlive its device by a moment, and a tracker can restart.
                queue.note_failure(error)
                continue
            yield link
            return


class _Queue:
    def __init__(self, tracker: Address, password: str, key: str, timeout: float) -> None:
        self._tracker = tracker
        self._password = password
        self._key = key
        self._timeout = timeout
        self._start = self._last_present = time.monotonic()

    def wait(self) -> tuple[Address, str]:
        with tracker_link(self._tracker, self._password) as link:
            tell(link, Code.REQUEST, self._key, "", 1)
            poll = select.poll()
            poll.register(cast(socket.socket, link.stream), select.POLLIN)
            while not poll.poll(1000 * _POLL_SECONDS):
                self._check_pool()
            match hear(link):
                case [Code.SUCCESS, [str(host), int(port), str(match_key)]]:
                    return (host, port), match_key
            raise LinkError(f"{link.peer} refused to lease '{self._key}'")

    def note_failure(self, error: LinkError) -> None:
        if self._should_give_up():
            raise error
        time.sleep(0.1)

    def _check_pool(self) -> None:
        place = f"the tracker at {format_address(self._tracker)}"
        statuses = summary(self._tracker, self._password)
        present = [status.key for status in statuses if status.free or status.busy]
        if self._key in present:
            self._last_present = time.monotonic()
        if self._should_give_up() and self._key in present:
            raise DeviceError(
                f"no device '{self._key}' of {place} became free within {self._timeout:g} s",
                "'deploykit devices' shows the queue. To wait longer, raise --timeout.",
            )
        if self._should_give_up():
            hint = suggest(self._key, present) if present else "Add one with 'deploykit serve'."
            raise DeviceError(f"{place} has no device with the key '{self._key}'", hint)

    def _should_give_up(self) -> bool:
        now = time.monotonic()
        return now - self._start > self._timeout or now - self._last_present > _ABSENCE_SECONDS
