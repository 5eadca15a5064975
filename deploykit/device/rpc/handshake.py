"""The exchange of keys with which a TVM RPC connection starts."""

import re
import struct

from deploykit.device.link import Link, LinkError

_MAGIC = 0xFF271
_KEY_MISMATCH = _MAGIC + 2
_MAX_KEY_BYTES = 4096


def greet(link: Link, key: str = "", secret: str = "") -> Link:
    link.send(_message(f"client:{key}{secret}"))
    (answer,) = link.unpack("<i")
    if answer == _KEY_MISMATCH:
        hint = "Give the server's key after its port: rpc://HOST:PORT/KEY."
        raise LinkError(f"{link.peer} refused the key '{key}'", hint)
    _read_key(link, answer, "server")
    return link


def accept_greeting(link: Link, key: str) -> float:
    """Returns the client's own limit on the length of its session, in seconds."""
    offered, _, options = _read_key(link, link.unpack("<i")[0], "client").partition(" ")
    if offered != f"client:{key}":
        link.send(struct.pack("<i", _KEY_MISMATCH))
        raise LinkError(f"{link.peer} gave the wrong key")
    link.send(_message(f"server:{key}"))
    limit = re.search(r"-timeout=(\d+\.?\d*)", options)
    return float(limit[1] if limit else "inf") or float("inf")


def _message(key: str) -> bytes:
    return struct.pack("<ii", _MAGIC, len(key.encode())) + key.encode()


def _read_key(link: Link, magic: int, role: str) -> str:
    if magic != _MAGIC or (size := link.unpack("<I")[0]) > _MAX_KEY_BYTES:
        raise LinkError(f"{link.peer} is not a TVM RPC {role}")
    return link.receive(size).decode(errors="replace")
