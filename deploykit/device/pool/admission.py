"""Tells which user of this machine is at the other end of a connection to loopback."""

import ipaddress
import logging
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from deploykit.device.link import Address
from deploykit.errors import DeviceError

_CURE = "To admit every user of this machine, pass --listen 127.0.0.1."
_NOBODY = ("0.0.0.0", 0)

_log = logging.getLogger("deploykit")


def check_users_are_known(listener: socket.socket) -> None:
    if _owner(listener.getsockname()[:2], _NOBODY) != os.geteuid():
        raise DeviceError("/proc/net/tcp does not tell which user a connection is from", _CURE)


def is_from_this_user(connection: socket.socket) -> bool:
    """Or from root, from whom nothing can be kept. A refusal is logged."""
    try:
        user = _owner(connection.getpeername()[:2], connection.getsockname()[:2])
    except OSError:
        return False
    if user is not None and user not in (os.geteuid(), 0):
        _log.warning("refused a connection from user %d. %s", user, _CURE)
    return user in (os.geteuid(), 0)


def _owner(local: Address, remote: Address) -> int | None:
    """Of the socket between those addresses. None once it has been closed."""
    for fields in _sockets():
        user, inode = int(fields[7]), int(fields[9])
        # A closed socket lingers with no inode, and is listed as root's.
        if inode and (_address(fields[1]), _address(fields[2])) == (local, remote):
            return user
    return None


def _sockets() -> Iterator[list[str]]:
    # A client may reach an IPv4 port from an IPv6 socket.
    for table in ("tcp", "tcp6"):
        with suppress(OSError), Path("/proc/net", table).open() as rows:
            yield from (row.split() for row in rows if "local_address" not in row)


def _address(text: str) -> Address:
    """The kernel prints each 32 bits of the host as a number in its own byte order."""
    digits, _, port = text.partition(":")
    words = (int(digits[start : start + 8], 16) for start in range(0, len(digits), 8))
    host = ipaddress.ip_address(b"".join(word.to_bytes(4, sys.byteorder) for word in words))
    return str(getattr(host, "ipv4_mapped", None) or host), int(port, 16)
