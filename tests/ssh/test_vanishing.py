"""A board that is gone is told from one that is busy, by each way of reaching it."""

import os
import shlex
import subprocess
import sys
from dataclasses import replace

import pytest
from boards import FlakyLink, tool
from helpers import open_session

from deploykit import DeviceError
from deploykit.device import liveness


@pytest.fixture(autouse=True)
def impatience(monkeypatch):
    monkeypatch.setattr(liveness, "PULSE_SECONDS", 1.0)
    monkeypatch.setattr(liveness, "MOST_MISSED_PULSES", 3)


def ways_in(board, port):
    command = [tool("ssh"), "-F", "none", "-i", board.key, "-p", port, "-oBatchMode=yes", "-T"]
    command += ["-oStrictHostKeyChecking=no", f"-oUserKnownHostsFile={os.devnull}"]
    command += ["-oKexAlgorithms=curve25519-sha256", "board@127.0.0.1", "sh"]
    address = f"ssh://board@127.0.0.1:{port}"
    return {
        "paramiko": (address, board.ssh),
        "system": (address, replace(board.ssh, system_ssh=True)),
        "exec": (f"exec:{shlex.join(map(str, command))}", None),
    }


@pytest.mark.parametrize("way", ["paramiko", "system", "exec"])
def test_silence_is_waited_for_only_while_the_board_lives(board, mischief, way):
    with FlakyLink(board.port, "silent") as link:
        address, ssh = ways_in(board, link.port)[way]
        with open_session("host", address, 600, ssh) as session:
            hang = session.client.method(session.load_library(mischief), "hang")
            with session.link.hurried(6), pytest.raises(DeviceError, match="raise --timeout"):
                hang()
            link.allowance = -1
            gone = pytest.raises(DeviceError, match="is gone: it gave no sign of life")
            with gone, session.link.hurried(60):
                session.link.receive(1)


@pytest.mark.parametrize("in_flight", ["", "link.send(b'request')"], ids=["idle", "sending"])
def test_a_port_whose_machine_leaves_the_network(in_flight):
    script = f"""if True:
        import socket, subprocess
        from deploykit.device import liveness
        from deploykit.device.link import connected
        liveness.PULSE_SECONDS, liveness.MOST_MISSED_PULSES = 1, 3
        subprocess.run(["busybox", "ifconfig", "lo", "up"], check=True)
        server = socket.create_server(("127.0.0.1", 0))
        with connected(server.getsockname(), "the board", 60) as link:
            subprocess.run(["busybox", "ifconfig", "lo", "down"], check=True)
            {in_flight}
            link.receive(1)
    """
    own_network = ["unshare", "--map-root-user", "--net"]
    done = subprocess.run(
        [*own_network, sys.executable, "-c", script], capture_output=True, text=True
    )
    assert "the board is gone: it gave no sign of life" in done.stderr
