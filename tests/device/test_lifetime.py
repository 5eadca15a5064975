"""No process or port outlives a command, however the command ends."""

import os
import secrets
import signal
import socket
import subprocess
import threading

import pytest
from helpers import COMMAND, DIGITS, model_of, normal, processes_marked, saved, wait_until

import deploykit
from deploykit.device.pool.tracker import running_tracker


@pytest.fixture
def start(tmp_path):
    marker, commands = secrets.token_hex(8), []
    (tmp_path / "tmp").mkdir()

    def launch(*arguments, **environment):
        environment = {**os.environ, **environment, "MARK": marker, "TMPDIR": tmp_path / "tmp"}
        environment.pop("ORT_DISABLE_TELEMETRY", None)
        commands.append(
            subprocess.Popen([*COMMAND, *arguments], env=environment, stderr=subprocess.PIPE)
        )
        return commands[-1]

    launch.processes = lambda: list(processes_marked(marker).values())
    yield launch
    for command in commands:
        command.kill()
        command.communicate()


@pytest.fixture(scope="module")
def slow_model(tmp_path_factory):
    """A minute of work under QEMU, and little for the reference."""
    body = " ".join(f"h{i + 1} = MatMul(h{i}, w)" for i in range(6)) + " y = Relu(h6)"
    model = model_of(body, {"h0": normal(2048, 512)}, w=normal(512, 512) / 23)
    return saved(model, tmp_path_factory.mktemp("slow") / "slow.onnx")


def test_a_finished_verify_leaves_nothing(start, tmp_path, digits_bundle):
    assert start("verify", DIGITS, "--profile", "armeb").wait() == 0
    assert start.processes() == []
    assert not list((tmp_path / "tmp").iterdir())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_during_a_kernel_leaves_nothing(start, tmp_path, slow_model, number):
    command = start("verify", slow_model, "--profile", "armeb")
    assert any(b"Running on qemu" in line for line in command.stderr)
    assert sum("qemu-armeb" in line for line in start.processes()) == 2
    command.send_signal(number)
    if number == signal.SIGKILL:
        wait_until(lambda: not start.processes())
        return
    assert command.wait() == 128 + number
    assert command.stderr.read().endswith(b"interrupted\n")
    assert start.processes() == []
    assert not list((tmp_path / "tmp").iterdir())


def test_ctrl_c_during_the_cross_build_leaves_no_compiler_and_no_agent(start, tmp_path):
    command = start("build", "--profile", "armeb", DEPLOYKIT_CACHE=tmp_path / "cache")
    wait_until(lambda: any("zig" in line for line in start.processes()))
    command.send_signal(signal.SIGINT)
    assert command.wait() == 130
    wait_until(lambda: not start.processes(), 5)
    assert not list((tmp_path / "cache").rglob("deploykit-agent"))


def test_the_embedded_tracker_is_on_loopback_and_goes_away():
    threads = threading.active_count()
    with running_tracker() as address:
        assert address[0] == "127.0.0.1"
        socket.create_connection(address).close()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(address)
    assert threading.active_count() == threads


def test_a_kernel_that_outruns_the_timeout_is_an_error_and_is_stopped(slow_model, monkeypatch):
    monkeypatch.setenv("MARK", marker := secrets.token_hex(8))
    with pytest.raises(deploykit.DeviceError, match="did not answer within 3 s"):
        deploykit.bench(slow_model, profile="armeb", timeout=3)
    assert processes_marked(marker) == {}
