"""Runs TVM's tracker in a thread: its own subprocess takes seconds to start."""

import heapq
import logging
import secrets
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any

from deploykit.device.addresses import listening
from deploykit.device.link import CONNECT_SECONDS, Address
from deploykit.device.pool.admission import check_users_are_known, is_from_this_user
from deploykit.device.pool.protocol import Code

_MOST_BYTES_FROM_STRANGERS = 1024
# Notices within half a minute that a board was unplugged, and sends short replies at once.
_TCP_OPTIONS = {
    socket.TCP_KEEPIDLE: 15,
    socket.TCP_KEEPINTVL: 5,
    socket.TCP_KEEPCNT: 3,
    socket.TCP_NODELAY: 1,
}


@contextmanager
def running_tracker(
    port: int = 0, host: str | None = None, password: str = ""
) -> Iterator[Address]:
    """It admits whoever first pings it with `password`.

    With none, it admits whoever reaches `host`, and with neither, only this user.
    """
    import asyncio

    ready: Future[tuple[Any, Any]] = Future()

    def serve(listener: socket.socket) -> None:
        asyncio.set_event_loop(loop := asyncio.new_event_loop())
        tracker = make_tracker(listener, secrets.token_hex(16))
        ready.set_result((loop, tracker))
        tracker.run()
        tracker._ioloop.close()

    with listening(host, port) as listener:
        is_for_this_user = not host and not password
        if is_for_this_user:
            check_users_are_known(listener)
        make_tracker = _tracker_class(password, is_for_this_user)
        # Accepted connections inherit these.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _TCP_OPTIONS.items():
            listener.setsockopt(socket.IPPROTO_TCP, option, value)
        thread = threading.Thread(target=serve, args=(listener,), name="tracker", daemon=True)
        thread.start()
        loop, tracker = ready.result(CONNECT_SECONDS)
        try:
            yield listener.getsockname()[:2]
        finally:
            loop.call_soon_threadsafe(tracker.stop)
            thread.join(CONNECT_SECONDS)


def _tracker_class(password: str, is_for_this_user: bool) -> Any:
    from tvm.rpc.tracker import TCPEventHandler, TrackerServerHandler

    # It logs a traceback for every stray byte.
    logging.getLogger("RPCTracker").setLevel(logging.ERROR)

    class Connection(TCPEventHandler):  # type: ignore[misc]
        is_admitted = not password

        def on_message(self, message: bytes) -> None:
            self._tracker.speaker = self
            try:
                super().on_message(message)
                if not self.is_admitted and len(self._data) > _MOST_BYTES_FROM_STRANGERS:
                    self.close()
            except Exception:  # Malformed bytes raise anything, and leave the connection open.
                self.close()

        def call_handler(self, message: list[Any]) -> None:
            if not self.is_admitted:
                code, given = message
                if code != Code.PING or not secrets.compare_digest(given, password):
                    raise PermissionError
                self.is_admitted = True
            super().call_handler(message)
            # TVM keeps each offer that a device ever made, for a `close` that ours replaces.
            self.put_values.clear()

    class Tracker(TrackerServerHandler):  # type: ignore[misc]
        """Forgets clients that left. TVM's counts them as queued until a device turns up."""

        def _on_event(self, _: object) -> None:
            with suppress(OSError):
                client, address = self._sock.accept()
                if is_for_this_user and not is_from_this_user(client):
                    client.close()
                else:
                    Connection(self, client, address)

        def request(self, key: str, user: str, priority: int, callback: Any) -> None:
            callback.client = self.speaker
            super().request(key, user, priority, callback)

        def close(self, connection: Any) -> None:
            self._connections.discard(connection)
            for key, queue in list(self._scheduler_map.items()):
                queue._requests[:] = [r for r in queue._requests if r[-1].client is not connection]
                queue._values[:] = [offer for offer in queue._values if offer[0] is not connection]
                heapq.heapify(queue._requests)
                if not queue._requests and not queue._values:
                    del self._scheduler_map[key]

    return Tracker
