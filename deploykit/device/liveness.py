"""Tells a board that is busy from one that is gone, long before --timeout would."""

import socket
import struct

PULSE_SECONDS = 3.0
MOST_MISSED_PULSES = 8

# Of the kernel's struct tcp_info: tcpi_retransmits and tcpi_last_ack_recv.
_TCP_INFO = struct.Struct("2xB53xI")


def longest_silence() -> float:
    return PULSE_SECONDS * MOST_MISSED_PULSES


def keep_alive(stream: socket.socket) -> None:
    """Has the kernel end an idle connection whose other end does not answer."""
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, max(1, int(PULSE_SECONDS)))
    stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, max(1, int(PULSE_SECONDS)))
    stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, MOST_MISSED_PULSES - 1)


def is_acknowledged(stream: socket.socket) -> bool:
    """False if what was sent has long been resent in vain. Keepalives do not run meanwhile.

    TCP_USER_TIMEOUT would also end the connection to a board that is only too busy to read.
    """
    info = stream.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    retransmits, silent_ms = _TCP_INFO.unpack(info)
    return bool(not retransmits or silent_ms < 1000 * longest_silence())
