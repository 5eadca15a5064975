"""Offers any device on a port, one client at a time, and perhaps in a tracker's pool."""

import logging
import socket
import threading
import time

from deploykit.device.link import Link, LinkError
from deploykit.device.pool.admission import check_users_are_known, is_from_this_user
from deploykit.device.pool.listing import Listing
from deploykit.device.pool.relay import relay
from deploykit.device.rpc.handshake import accept_greeting
from deploykit.device.transports.base import Device
from deploykit.errors import DeploykitError

_GREETING_SECONDS = 5.0
_POLL_SECONDS = 0.5
# Starting the waiting session afresh shows that the device is still there.
_STANDBY_SECONDS = 30.0

_log = logging.getLogger("deploykit")


class Gateway:
    def __init__(
        self,
        device: Device,
        listener: socket.socket,
        key: str,
        listing: Listing | None,
        is_for_this_user: bool,
    ) -> None:
        if is_for_this_user:
            check_users_are_known(listener)
        self._is_for_this_user = is_for_this_user
        self._device = device
        self._listener = listener
        self._key = key
        self._listing = listing
        self.ready = threading.Event()
        self.stop = threading.Event()
        listener.settimeout(_POLL_SECONDS)

    def run(self) -> None:
        """Serves until `stop` is set. The device is offered only while a session stands ready."""
        fault = None
        while not self.stop.is_set():
            try:
                with self._device.connect() as standby:
                    if fault:
                        _log.warning("%s is back", self._device.name)
                    fault = None
                    self._serve_one(standby)
            except (DeploykitError, OSError) as error:
                if str(error) != fault:
                    _log.warning(
                        "%s is away, and will be tried again: %s", self._device.name, error
                    )
                fault = str(error)
                self._withdraw()
                self.stop.wait(1)
        self._withdraw()

    def _serve_one(self, standby: Link) -> None:
        refresh = time.monotonic() + _STANDBY_SECONDS
        while not self.stop.is_set() and time.monotonic() < refresh:
            if self._listing:
                self._listing.keep_offered()
            self.ready.set()
            try:
                client = self._listener.accept()[0]
            except TimeoutError:
                client = None
            if standby.has_ended():
                if client:
                    client.close()
                raise LinkError(f"{standby.peer} ended its session")
            if client and self._serve(client, standby):
                return

    def _serve(self, client: socket.socket, standby: Link) -> bool:
        """Relays one client's session. False for a stranger, who leaves the session unused."""
        with client:
            if self._is_for_this_user and not is_from_this_user(client):
                return False
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            key = self._key
            if self._listing:
                # No client can give a key with a space, so none gets in while nothing is on offer.
                key = self._listing.match_key or " "
            try:
                seconds = accept_greeting(Link(client, "a client", _GREETING_SECONDS), key)
            except LinkError:
                return False
            deadline = time.monotonic() + seconds

            def keep_going() -> bool:
                if self._listing:
                    self._listing.keep_listed()
                return not self.stop.is_set() and time.monotonic() < deadline

            if self._listing:
                self._listing.match_key = None
            relay(client, standby.stream, keep_going)
        return True

    def _withdraw(self) -> None:
        if self._listing:
            self._listing.withdraw()
