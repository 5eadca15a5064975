"""Starts a runner on a device that is reached only through its agent, which relays for it."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from deploykit.device.files import RemoteFiles
from deploykit.device.link import Link
from deploykit.device.rpc.client import CHUNK_BYTES, RemoteError, RpcClient
from deploykit.device.session import Session
from deploykit.errors import DeviceError, InputError

# RAM disks come first, to spare the flash.
_FOLDERS = ("/tmp", "/dev/shm", "/var/tmp", ".")


class _RelayedStream:
    def __init__(self, client: RpcClient, process: int) -> None:
        self._client, self._process = client, process
        self._unread = memoryview(b"")

    def send(self, data: memoryview, /) -> int:
        return int(self._client.call("deploykit.relay.send", self._process, data[:CHUNK_BYTES]))

    def recv_into(self, buffer: memoryview, /) -> int:
        if not self._unread:
            self._unread = memoryview(self._client.call("deploykit.relay.receive", self._process))
        count = min(len(buffer), len(self._unread))
        buffer[:count], self._unread = self._unread[:count], self._unread[count:]
        return count

    def settimeout(self, seconds: float, /) -> None:
        """The link to the agent has the deadline."""

    def shutdown(self, how: int, /) -> None:
        self._client.call("deploykit.relay.stop", self._process)


def check_can_relay(agent: Session) -> None:
    if not agent.client.has_function("deploykit.relay.start"):
        raise InputError(
            f"the server on {agent.device} cannot start a program, which --aot needs",
            "Reach the board by ssh://, or start this release's agent there.",
        )


@contextmanager
def relayed(agent: Session, program: Path) -> Iterator[Link]:
    files, launcher = RemoteFiles(agent), agent.facts.emulator.split()
    path = _placed(files, program, launcher, agent.device)
    process = agent.client.call("deploykit.relay.start", *launcher, f"{path}", "--stdio")
    stream = _RelayedStream(agent.client, process)
    link = Link(stream, f"the runner on {agent.device}", agent.link.timeout)
    try:
        # Once it answers, it no longer needs its file.
        RpcClient(link)
    finally:
        files.remove(PurePosixPath(path))
    yield link
    stream.shutdown(0)


def _placed(files: RemoteFiles, program: Path, launcher: list[str], device: str) -> str:
    refusals = []
    for folder in _FOLDERS:
        path = f"{folder}/deploykit-runner-{secrets.token_hex(8)}"
        try:
            files.upload(program, PurePosixPath(path), executable=True, private=True)
            status, printed = files.execute([*launcher, path, "--checksum", path])
            if status == 0:
                return path
            refusals.append(f"\n  {folder}: {printed or f'it ended with status {status}'}")
        except RemoteError as error:
            refusals.append(f"\n  {folder}: {error.message}")
        with suppress(RemoteError):
            files.remove(PurePosixPath(path))
    raise DeviceError(f"the runner does not run from any folder on {device}:{''.join(refusals)}")
