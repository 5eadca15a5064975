"""Devices for a profile with a GPU. Our agent has no CUDA runtime, so they run TVM's own server."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from deploykit.device.children import talking_to
from deploykit.device.fit import check_device_fits
from deploykit.device.link import Link, LinkError
from deploykit.device.shell.board import Board
from deploykit.device.transports.base import Destination, Device, Transport, Usage
from deploykit.errors import DeviceError, InputError
from deploykit.profile.host import why_host_cannot_run
from deploykit.profile.schema import Profile
from deploykit.support.processes import Command

_SCRIPT = Path(__file__).with_name("stock_server.py")
_RUN_IF_PRESENT = 'command -v "$1" >/dev/null || { echo "there is no $1"; exit; }; exec "$@"'


def with_stock_server(
    transport: Transport, destination: Destination, profile: Profile, usage: Usage
) -> Device:
    """The transport's device, with TVM's server where it would have started the agent."""
    if transport.TRAITS.is_remote:
        device = transport.make_device(destination, profile, usage)
        return _BoardServer(device, profile) if isinstance(device, Board) else device
    obstacle = "QEMU has no GPU" if transport.TRAITS.is_emulator else why_host_cannot_run(profile)
    if obstacle:
        raise InputError(
            f"code for {profile.describe_target()} cannot run on device {destination.name}: "
            f"{obstacle}",
            "Name the board with --device ssh://, rpc:// or tracker://.",
        )
    return _LocalServer(destination.name, usage.timeout)


@dataclass
class _LocalServer(Device):
    name: str
    timeout: float

    @contextmanager
    def connect(self) -> Iterator[Link]:
        command = Command("starting TVM's server", [sys.executable, "-P", str(_SCRIPT)])
        with talking_to(command, "TVM's server on this machine", self.timeout) as link:
            _await_server(link, self.name)
            yield link


class _BoardServer(Device):
    """The board's `launcher` names the Python that has TVM."""

    def __init__(self, board: Board, profile: Profile) -> None:
        self.name = board.name
        self.launcher = board.launcher
        self._board = board
        self._profile = profile

    def check_fit(self) -> None:
        check_device_fits(self._profile, self._board.facts(), self.name)

    @contextmanager
    def connect(self) -> Iterator[Link]:
        script = _SCRIPT.read_bytes()
        python = self.launcher or ("python3",)
        reader = f"import sys; exec(sys.stdin.buffer.read({len(script)}))"
        try:
            with self._board.shell().start(_RUN_IF_PRESENT, *python, "-c", reader) as process:
                # If there is no Python, its absence is the answer that is awaited next.
                with suppress(LinkError):
                    process.link.send(script)
                _await_server(process.link, self.name)
                yield process.link
        except LinkError:
            self.close()
            raise

    def close(self) -> None:
        self._board.close()


def _await_server(link: Link, device: str) -> None:
    answer = link.receive_until(b"\n", 2**12).decode(errors="replace").strip()
    if answer != "ready":
        raise DeviceError(
            f"cannot start TVM's server on {device}: {answer}",
            "Install apache-tvm and nvidia-cuda-runtime 13 there. A device's 'launcher' can name "
            "the Python that has them.",
        )
