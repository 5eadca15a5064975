"""GPU boards. Our agent has no CUDA runtime, so these run TVM's own server."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from deploykit.device.base import Device
from deploykit.device.children import talking_to
from deploykit.device.fit import check_device_fits
from deploykit.device.greeting import greet
from deploykit.device.link import Link, LinkError
from deploykit.device.ssh.board import SshDevice
from deploykit.errors import DeviceError
from deploykit.support.processes import Command

_SCRIPT = Path(__file__).with_name("stock_server.py")


@dataclass
class LocalStockServer(Device):
    name: str
    timeout: float

    @contextmanager
    def connect(self) -> Iterator[Link]:
        command = Command("starting TVM's server", [sys.executable, "-P", str(_SCRIPT)])
        with talking_to(command, "TVM's server on this machine", self.timeout) as link:
            yield _greeted(link, self.name)


class SshStockServer(SshDevice):
    """The device's `launcher` names the Python that has TVM."""

    def check_fit(self) -> None:
        if self._profile:
            check_device_fits(self._profile, self.facts(), self.name)

    @contextmanager
    def connect(self) -> Iterator[Link]:
        script = _SCRIPT.read_bytes()
        reader = f"import sys; exec(sys.stdin.buffer.read({len(script)}))"
        missing = 'command -v "$1" >/dev/null || { echo "there is no $1"; exit; }; exec "$@"'
        try:
            with self.shell().start(
                missing, *(self.launcher or ["python3"]), "-c", reader
            ) as process:
                with suppress(LinkError):
                    process.link.send(script)
                yield _greeted(process.link, self.name)
        except LinkError:
            self.close()
            raise


def _greeted(link: Link, device: str) -> Link:
    if (answer := link.receive_until(b"\n", 2**12).decode(errors="replace").strip()) != "ready":
        raise DeviceError(
            f"cannot start TVM's server on {device}: {answer}",
            "Install apache-tvm there, with CUDA. A device's 'launcher' can name the Python that "
            "has it.",
        )
    return greet(link)
