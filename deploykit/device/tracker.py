"""TVM's RPC tracker: running one, offering it a device, and leasing a device from it."""

import json
import re
import secrets
import socket
import struct
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from deploykit.device.link import CONNECT_SECONDS, Address, Link, LinkError, connected
from deploykit.errors import InputError

LOOPBACK = "127.0.0.1"

_MAGIC = 0x2F271
_MAX_MESSAGE_BYTES = 2**20


class _Code(IntEnum):
    SUCCESS = 0
    PUT = 3
    REQUEST = 4
    UPDATE_INFO = 5


@dataclass(frozen=True)
class Lease:
    address: Address
    match_key: str
    """What the client must show to the device."""


def parse_address(text: str) -> Address:
    parts = re.fullmatch(r"\[?([^\[\]/\s]+?)\]?:(\d{1,5})", text)
    if not parts or not 0 < int(parts[2]) < 2**16:
        raise InputError(f"'{text}' is not an address", "Write HOST:PORT, such as 127.0.0.1:9190.")
    return parts[1], int(parts[2])


def new_match_key(key: str) -> str:
    # The tracker finds the key again by cutting at the last colon.
    return f"{key}:{secrets.token_hex(8)}"


@contextmanager
def embedded_tracker() -> Iterator[Address]:
    """TVM's tracker on a free loopback port, in a thread: its own subprocess takes seconds."""
    import asyncio

    from tornado.ioloop import IOLoop
    from tvm.rpc.tracker import TrackerServerHandler

    ready: Future[tuple[Any, Any]] = Future()

    def serve(listener: socket.socket) -> None:
        asyncio.set_event_loop(asyncio.new_event_loop())
        loop, handler = IOLoop.current(), TrackerServerHandler(listener, secrets.token_hex(16))
        ready.set_result((loop, handler))
        handler.run()
        loop.close()

    with socket.create_server((LOOPBACK, 0)) as listener:
        thread = threading.Thread(target=serve, args=(listener,), name="tracker", daemon=True)
        thread.start()
        loop, handler = ready.result(CONNECT_SECONDS)
        try:
            yield listener.getsockname()
        finally:
            loop.add_callback(handler.stop)
            thread.join(CONNECT_SECONDS)


@contextmanager
def offered(tracker: Address, key: str, offer: Lease) -> Iterator[None]:
    """Lists a device for one lease. The tracker forgets it when the block ends."""
    host, port = offer.address
    with _tracker_link(tracker) as link:
        _ask(link, _Code.UPDATE_INFO, {"key": f"server:{key}", "addr": [host, port]})
        _ask(link, _Code.PUT, key, [port, offer.match_key], host)
        yield


def lease(tracker: Address, key: str) -> Lease:
    with _tracker_link(tracker) as link:
        match _ask(link, _Code.REQUEST, key, "", 1):
            case [_Code.SUCCESS, [str(host), int(port), str(match_key)]]:
                return Lease((host, port), match_key)
        raise LinkError(f"{link.peer} refused to lease '{key}'")


@contextmanager
def _tracker_link(tracker: Address) -> Iterator[Link]:
    with connected(tracker, f"the tracker at {tracker[0]}:{tracker[1]}", CONNECT_SECONDS) as link:
        link.send(struct.pack("<i", _MAGIC))
        if link.unpack("<i") != (_MAGIC,):
            raise LinkError(f"{link.peer} is not a TVM tracker")
        yield link


def _ask(link: Link, *message: object) -> object:
    text = json.dumps(message).encode()
    link.send(struct.pack("<i", len(text)) + text)
    (size,) = link.unpack("<I")
    try:
        return json.loads(link.receive(min(size, _MAX_MESSAGE_BYTES)))
    except ValueError as error:
        raise LinkError(f"{link.peer} sent a reply that is not JSON") from error
