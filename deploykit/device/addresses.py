"""Reading addresses, and listening on them."""

import ipaddress
import re
import socket
import warnings

from deploykit.device.link import Address
from deploykit.errors import DeviceError, InputError

LOOPBACK = "127.0.0.1"


class ExposedPortWarning(UserWarning):
    """A port is open beyond loopback."""


def parse_address(text: str) -> Address:
    parts = re.fullmatch(r"\[?([^\[\]/\s]+?)\]?:(\d{1,5})", text)
    if not parts or not 0 < int(parts[2]) < 2**16:
        raise InputError(f"'{text}' is not an address", "Write HOST:PORT, such as 127.0.0.1:9190.")
    return parts[1], int(parts[2])


def format_address(address: Address) -> str:
    host, port = address
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def check_key(key: str) -> None:
    if not re.fullmatch(r"[\w.+-]{1,200}", key, re.ASCII):
        raise InputError(f"'{key}' is not a key", "Use letters, digits and . _ + - only.")


def listening(host: str | None, port: int) -> socket.socket:
    if not 0 <= port < 2**16:
        raise InputError(f"--port must be from 0 to 65535, not {port}")
    address = (host or LOOPBACK, port)
    try:
        family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        listener = socket.create_server(address, family=family, backlog=128)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise DeviceError(
            f"cannot listen on {format_address(address)}: {cause}",
            "Choose another --port; 0 takes a free one.",
        ) from error
    if not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        warnings.warn(
            f"listening on {format_address(listener.getsockname()[:2])}: TVM RPC has no "
            "authentication, so anyone who can reach this port can run any code on the devices",
            ExposedPortWarning,
            stacklevel=1,
        )
    return listener
