"""Talking to TVM's tracker."""

import json
import struct
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from deploykit.device.addresses import format_address
from deploykit.device.link import CONNECT_SECONDS, Address, Link, LinkError, connected

_MAGIC = 0x2F271
_MAX_MESSAGE_BYTES = 2**24


class Code(IntEnum):
    SUCCESS = 0
    PING = 1
    PUT = 3
    REQUEST = 4
    UPDATE_INFO = 5
    SUMMARY = 6
    UNCLAIMED_OFFERS = 7


@dataclass(frozen=True)
class KeyStatus:
    key: str
    free: int
    busy: int
    queued: int
    """Clients that are waiting."""


@contextmanager
def tracker_link(tracker: Address, password: str = "") -> Iterator[Link]:
    with connected(tracker, f"the tracker at {format_address(tracker)}", CONNECT_SECONDS) as link:
        link.send(struct.pack("<i", _MAGIC))
        if link.unpack("<i") != (_MAGIC,):
            raise LinkError(f"{link.peer} is not a TVM tracker")
        if password:
            # A tracker that wants none takes it for a plain ping.
            ask(link, Code.PING, password)
        yield link


def tell(link: Link, *message: object) -> None:
    text = json.dumps(message).encode()
    link.send(struct.pack("<i", len(text)) + text)


def hear(link: Link) -> Any:
    (size,) = link.unpack("<I")
    try:
        return json.loads(link.receive(min(size, _MAX_MESSAGE_BYTES)))
    except ValueError as error:
        raise LinkError(f"{link.peer} sent a reply that is not JSON") from error


def ask(link: Link, *message: object) -> Any:
    tell(link, *message)
    return hear(link)


def summary(tracker: Address, password: str = "") -> list[KeyStatus]:
    """The keys that have a device or a waiting client."""
    with tracker_link(tracker, password) as link:
        reply = ask(link, Code.SUMMARY)
    try:
        queues, servers = reply[1]["queue_info"], reply[1]["server_info"]
        listed = Counter(server["key"].removeprefix("server:") for server in servers)
        statuses = []
        for key in sorted({*listed, *queues}):
            free, queued = (queues.get(key, {}).get(count, 0) for count in ("free", "pending"))
            statuses.append(KeyStatus(key, free, max(0, listed[key] - free), queued))
    except (LookupError, TypeError, AttributeError) as error:
        raise LinkError(f"{link.peer} sent a summary that cannot be read") from error
    return [status for status in statuses if status.free or status.busy or status.queued]
