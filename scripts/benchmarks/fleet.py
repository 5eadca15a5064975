"""The time of a deploy to one emulated board and to many, each behind a slow link."""

import argparse
import socket
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import deploykit

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
from boards import FlakyLink, running_board
from helpers import DIGITS

LATENCY_SECONDS = 0.02
BYTES_A_SECOND = 250_000


class SlowLink(FlakyLink):
    def _pump(self, source: socket.socket, sink: socket.socket, counted: bool) -> None:
        with suppress(OSError):
            while data := source.recv(2**16):
                time.sleep(LATENCY_SECONDS + len(data) / BYTES_A_SECOND)
                sink.sendall(data)
        self._hang_up(sink)


def seconds_for(count: int, bundle: Path, folder: Path) -> float:
    with ExitStack() as stack:
        lines = []
        for number in range(count):
            board = stack.enter_context(running_board(folder / str(number), big_endian=True))
            link = stack.enter_context(SlowLink(board.port, "cut"))
            lines += [f"Host board{number}", "HostName 127.0.0.1", "User board"]
            lines += [f"Port {link.port}", f"IdentityFile {board.key}"]
        (folder / "config").write_text("\n".join(lines))
        ssh = deploykit.SshOptions(
            known_hosts=folder / "known_hosts", accept_new_host_key=True, config=folder / "config"
        )
        devices, start = [f"board{number}" for number in range(count)], time.perf_counter()
        table = deploykit.deploy(bundle, to="~/app", devices=devices, ssh=ssh)
        assert table.passed, [result.summary for result in table.results]
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--boards", type=int, default=20)
    count = parser.parse_args().boards
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        bundle = deploykit.build(DIGITS, profile="s390x", output=folder / "bundle").bundle
        # So that neither measurement builds the agent or the runner.
        seconds_for(1, bundle, folder / "first")
        one, many = (seconds_for(n, bundle, folder / f"{n}-boards") for n in (1, count))
    print(f"One board: {one:.1f} s. {count} boards: {many:.1f} s, {many / one:.2f} times as long.")


if __name__ == "__main__":
    main()
