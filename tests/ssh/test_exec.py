"""Boards that are reached by a command which gives a shell."""

import json
import secrets
import shlex
import sys

import numpy as np
import pytest
from boards import APPLETS, tool
from helpers import normal, processes_marked, wait_until

import deploykit
from deploykit import DeviceError, InputError, ToolError

pytestmark = pytest.mark.usefixtures("home")


@pytest.fixture
def marker():
    return secrets.token_hex(8)


@pytest.fixture
def jump(tmp_path, marker):
    """A script that prints a banner, and then gives BusyBox's shell with nothing else in reach."""
    root = tmp_path / "a board"
    for part in ("bin", "tmp"):
        (root / part).mkdir(parents=True)
    for applet in APPLETS.split():
        (root / "bin" / applet).symlink_to(tool("busybox"))
    variables = [f"PATH={root}/bin", f"TMPDIR={root}/tmp", f"HOME={root}", f"MARK={marker}"]
    shell = shlex.join(["env", "-i", *variables, f"{root}/bin/sh"])
    script = root / "jump"
    script.write_text(f"#!/bin/sh\necho Welcome\nexec {shell}\n")
    script.chmod(0o755)
    return script


def address(*words):
    return f"exec:{shlex.join(map(str, words))}"


def test_probe_verify_and_bench(cli, jump, host_bundle, digits_bundle, marker):
    flags = ["--device", address(jump)]
    assert json.loads(cli("probe", *flags, "--json").out)["architecture"] == "x86_64"
    first, second = (cli("verify", host_bundle, *flags) for _ in range(2))
    assert (first.status, second.status) == (0, 0)
    for step in ("Sending the agent", "Sending weights to exec"):
        assert (step in first.err, step in second.err) == (True, False)
    assert json.loads(cli("bench", host_bundle, *flags, "--json").out)["latency_ms"]["median"] > 0
    misfit = cli("verify", digits_bundle, *flags)
    assert (misfit.status, "it is x86_64" in misfit.err) == (2, True)
    wait_until(lambda: not processes_marked(marker))


def test_deploy(jump, host_bundle, tmp_path):
    result = deploykit.deploy(host_bundle, to=str(tmp_path / "app"), device=address(jump))
    assert result.passed
    assert (tmp_path / "app/current/run").is_file()


def test_it_can_be_served(jump, host_bundle):
    with deploykit.serve(profile="host", device=address(jump), port=0) as served:
        assert deploykit.verify(host_bundle, device=served.device).passed


def test_the_ssh_program_as_the_command_carries_large_weights(board, heavy_bundle):
    options = ["-oStrictHostKeyChecking=accept-new", f"-oUserKnownHostsFile={board.folder}/known"]
    login = ["-F", "none", "-i", board.key, "-p", board.port, "board@127.0.0.1"]
    x = normal(1, 1024)
    device = address("ssh", "-T", *options, *login, "sh")
    outputs = deploykit.run(heavy_bundle, {"x": x}, device=device).outputs
    np.testing.assert_allclose(outputs["y"], x @ normal(1024, 2048), atol=1e-3)


def test_a_named_device_s_command_runs_beside_the_project_file(jump, monkeypatch):
    (jump.parent / "deploykit.yaml").write_text("devices: {lab: 'exec:./jump'}")
    monkeypatch.chdir(jump.parent / "tmp")
    assert deploykit.probe(device="lab").architecture == "x86_64"


@pytest.mark.parametrize(
    ("words", "fault"),
    [
        (
            [sys.executable, "-c", "import pty; pty.spawn('sh')"],
            "mangles bytes: it changes line endings, as a terminal does",
        ),
        (["sh", "-c", r"sh | stdbuf -o0 tr -d '\r'"], "0x0e came back in place of 0x0d"),
        (
            ["sh", "-c", r"stdbuf -o0 tr '\200-\377' '\0-\177' | sh"],
            "0x00 came back in place of 0x80",
        ),
        (["sh", "-c", "sh | stdbuf -o0 head -c 33"], "0x10 did not come back"),
        (["sh", "-c", "sh; echo Goodbye"], "it adds b'Goodbye"),
        (["sh", "-c", "sh; true"], "loses the exit status"),
        (["sh", "-c", "(cat; sleep 60) | sh"], "does not pass on the end of its input"),
        (["sh", "-c", "echo no such container >&2"], "(?s)gave no shell.*no such container"),
        (["sleep", "60"], "gave no shell: .* did not answer within 3 s"),
    ],
)
def test_a_command_that_is_no_faithful_pipe_is_named_with_its_fault(words, fault):
    with pytest.raises(DeviceError, match=fault) as caught:
        deploykit.probe(device=address(*words), timeout=3)
    assert address(*words) in caught.value.message


@pytest.mark.parametrize(
    ("text", "kind", "cause"),
    [
        ("exec:", InputError, "names no command"),
        ("exec:sh -c 'open", InputError, "No closing quotation"),
        ("exec:no-such-program", ToolError, "cannot run no-such-program"),
    ],
)
def test_a_bad_command(text, kind, cause):
    with pytest.raises(kind, match=cause):
        deploykit.probe(device=text)


@pytest.mark.parametrize("flags", [["-T"], []])
def test_an_adbd_that_gives_only_a_terminal_gets_its_cure(tmp_path, flags):
    adb = tmp_path / "adb"
    refusal = 'echo "error: device only supports allocating a pty" >&2; exit 1'
    adb.write_text(f'#!/bin/sh\nif [ "$2" = -T ]; then {refusal}; fi\nsh | sed -u "s/$/\\r/"\n')
    adb.chmod(0o755)
    with pytest.raises(DeviceError) as caught:
        deploykit.probe(device=address(adb, "shell", *flags))
    assert "adb forward" in caught.value.hint
    assert ("shell -T" in caught.value.hint) == (not flags)
