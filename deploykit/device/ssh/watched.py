"""An SSH connection that ends when its board stops answering."""

import threading
import time
from contextlib import suppress
from typing import Any

import paramiko
from paramiko.packet import Packetizer

from deploykit.device import liveness


class _CountingPacketizer(Packetizer):
    received = 0

    def read_message(self) -> Any:
        message = super().read_message()
        self.received += 1
        return message


class WatchedTransport(paramiko.Transport):
    """Paramiko's own keepalives ask for no answer, and TCP's are answered by any proxy between."""

    packetizer: _CountingPacketizer
    fell_silent = False

    def __init__(self, stream: Any, **keywords: Any) -> None:
        super().__init__(stream, packetizer_class=_CountingPacketizer, **keywords)

    def start_watching(self) -> None:
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        # Rounds are counted, not timed, so that a pause of this process is no silence.
        rounds, heard = 0, self.packetizer.received
        while self.is_active():
            time.sleep(liveness.PULSE_SECONDS)
            rounds = rounds + 1 if self.packetizer.received == heard else 0
            heard = self.packetizer.received
            if rounds == 1:
                # Apart, because a write to a dead link can block.
                threading.Thread(target=self._ask, daemon=True).start()
            if rounds >= liveness.MOST_MISSED_PULSES:
                self.fell_silent = True
                self.close()

    def _ask(self) -> None:
        with suppress(paramiko.SSHException, OSError, EOFError):
            self.global_request("keepalive@openssh.com")
