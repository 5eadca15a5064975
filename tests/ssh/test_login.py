"""Logging in to real OpenSSH and dropbear servers."""

import codecs
import os
import pty
import select
import subprocess
from dataclasses import replace

import pytest
from boards import PASSWORD, free_port, make_key, running_board, tool
from helpers import COMMAND, wait_until

import deploykit
from deploykit import DeviceError, InputError, SshOptions
from deploykit.support.processes import Command, started

pytestmark = pytest.mark.usefixtures("home")
TRUSTING = SshOptions(accept_new_host_key=True)


def reaches(device, ssh=TRUSTING):
    return deploykit.probe(device=device, ssh=ssh, timeout=20).architecture == "x86_64"


def at_a_terminal(arguments, *dialogue):
    """Types each answer after its prompt. Returns the exit status and all that was shown."""
    ours, theirs = pty.openpty()
    command = Command("running", ["setsid", "--ctty", "--wait", *COMMAND, *map(str, arguments)])
    shown = b""
    with started(command, stdin=theirs, stdout=theirs, stderr=theirs) as child:

        def has_shown(text):
            nonlocal shown
            while select.select([ours], [], [], 0)[0]:
                shown += os.read(ours, 4096)
            return text.encode() in shown[start:]

        for prompt, answer in dialogue:
            start = len(shown)
            wait_until(lambda: has_shown(prompt))  # noqa: B023
            os.write(ours, f"{answer}\n".encode())
        status, start = child.process.wait(60), 0
        has_shown("")
    os.close(ours)
    os.close(theirs)
    return status, shown.decode()


@pytest.mark.parametrize("kind", ["ed25519", "ecdsa", "rsa"])
def test_default_keys(board, home, kind):
    board.authorise(make_key(home / f".ssh/id_{kind}", kind))
    assert reaches(board.address)


def test_a_passwordless_root(board):
    assert reaches(f"ssh://root@127.0.0.1:{board.port}")


def test_ssh_agent(board, tmp_path, monkeypatch):
    monkeypatch.setenv("SSH_AUTH_SOCK", str(path := tmp_path / "a"))
    with started(Command("starting ssh-agent", [tool("ssh-agent"), "-D", "-a", path])):
        wait_until(path.exists)
        with pytest.raises(DeviceError, match="cannot log in as board@"):
            reaches(board.address)
        subprocess.run(["ssh-add", "-q", board.key], check=True)
        assert reaches(board.address)


def flags_with_key(board, key):
    return [key if word == board.key else word for word in board.flags]


def test_a_wrong_key_is_refused(cli, board, tmp_path):
    outcome = cli("probe", *flags_with_key(board, make_key(tmp_path / "other")))
    assert (outcome.status, "cannot log in as board@127.0.0.1" in outcome.err) == (3, True)


def test_a_password_from_the_environment_is_never_shown(cli, board, monkeypatch):
    for password, status in ((PASSWORD, 0), ("wrong guess", 3)):
        monkeypatch.setenv("DEPLOYKIT_SSH_PASSWORD", password)
        outcome = cli("probe", "--device", board.address, "--accept-new-host-key", "--json")
        assert (outcome.status, password in outcome.out + outcome.err) == (status, False)


def test_a_password_in_the_address_is_refused_and_not_repeated(cli, board):
    outcome = cli("probe", "--device", f"ssh://board:hunter2@127.0.0.1:{board.port}", "--json")
    assert (outcome.status, "hunter2" in outcome.out + outcome.err) == (2, False)


def test_prompts_for_the_host_key_and_the_password(board, home):
    arguments = ["probe", "--device", board.address]
    assert at_a_terminal(arguments, ("Trust it?", "no"))[0] == 3
    dialogue = ("Trust it?", "yes"), ("Password for", "wrong"), ("Password for", PASSWORD)
    status, shown = at_a_terminal(arguments, *dialogue)
    assert (status, PASSWORD in shown) == (0, False)
    assert f"[127.0.0.1]:{board.port} ssh-ed25519" in (home / ".ssh/known_hosts").read_text()


def test_prompts_for_a_key_s_passphrase(board, tmp_path):
    board.authorise(key := make_key(tmp_path / "locked", passphrase="open sesame"))
    arguments = ["probe", *flags_with_key(board, key)]
    assert at_a_terminal(arguments, ("Passphrase for", "open sesame"))[0] == 0


@pytest.mark.parametrize("transport", [[], ["--system-ssh"]])
def test_host_keys_are_checked(cli, board, tmp_path, transport):
    known, flags = board.ssh.known_hosts, [*board.flags[:-1], *transport]
    assert cli("probe", *flags).status == 3
    assert not known.exists()
    assert cli("probe", *flags, "--accept-new-host-key").status == 0
    subprocess.run(["ssh-keygen", "-H", "-f", known], check=True, capture_output=True)
    assert cli("probe", *flags).status == 0

    impostor = make_key(tmp_path / "impostor").with_suffix(".pub").read_text()
    known.write_text(content := f"[127.0.0.*]:{board.port} {impostor}")
    outcome = cli("probe", *flags, "--accept-new-host-key")
    assert (outcome.status, "has changed" in outcome.err) == (3, True)
    assert known.read_text() == content


def test_asks_for_the_kind_of_host_key_that_is_on_record(tmp_path):
    with running_board(tmp_path / "board", "openssh") as board:
        line = f"[127.0.0.1]:{board.port} {(board.folder / 'host_ecdsa.pub').read_text()}"
        board.ssh.known_hosts.write_text(f"not a key\n{line}")
        assert reaches(board.address, replace(board.ssh, accept_new_host_key=False))
        board.ssh.known_hosts.write_text(f"{line}@revoked {line}")
        with pytest.raises(DeviceError, match="revoked"):
            reaches(board.address, board.ssh)


@pytest.mark.parametrize("has_ssh", [True, False])
def test_aliases_include_and_proxy_jump(board, home, tmp_path, monkeypatch, has_ssh):
    with running_board(tmp_path / "jump", "openssh", settings=["DisableForwarding no"]) as jump:
        (home / ".ssh/lab").mkdir()
        config = b"Include lab/*\r\nHost *\r\n User board\r\n"
        if not has_ssh:
            monkeypatch.setenv("PATH", str(home))
            # ssh would refuse this mark.
            config = codecs.BOM_UTF8 + config
        (home / ".ssh/config").write_bytes(config)
        for name, host, extra in (("gate", jump, ""), ("router", board, "ProxyJump gate")):
            lines = [f"Host {name}", "HostName 127.0.0.1", f"Port {host.port}"]
            (home / ".ssh/lab" / name).write_text(
                "\n".join([*lines, f"IdentityFile {host.key}", extra])
            )
        with pytest.raises(DeviceError, match=f"{jump.port} is unknown"):
            reaches("ssh://router", SshOptions())
        assert reaches("ssh://router")
        assert reaches("router", SshOptions())
    with pytest.raises(DeviceError, match=f"cannot connect to 127.0.0.1:{jump.port}"):
        reaches("ssh://router")


def test_an_include_that_never_ends(home):
    (home / ".ssh/config").write_text("Include config\n")
    with pytest.raises(InputError, match="Too many recursive"):
        reaches("ssh://127.0.0.1:1")
    with pytest.raises(InputError, match="nested more than 16"):
        reaches("router")


def test_a_proxy_command_runs_in_a_shell_and_beats_a_later_proxy_jump(board, home):
    """Both ports are closed, so only the command can reach the board."""
    (home / ".ssh/config").write_text(
        f"""
        Host router
          HostName 127.0.0.1
          Port {free_port()} # closed
          User board
          IdentityFile {board.key}
          ProxyCommand {tool("busybox")} nc %h $(echo {board.port}) 2>/dev/null
        Match final all
          ProxyJump 127.0.0.1:{free_port()}
        """
    )
    assert reaches("router")


def test_a_server_from_before_rsa_sha2_and_ed25519(tmp_path, monkeypatch):
    """OpenSSH plays an old Dropbear, once its list of signatures is kept from the client."""
    settings = ["PubkeyAcceptedKeyTypes ssh-rsa", "VersionAddendum dropbear"]
    with running_board(tmp_path / "board", "openssh", settings=settings) as board:
        board.authorise(rsa := make_key(tmp_path / "rsa", "rsa"))
        with_rsa = replace(board.ssh, identity=rsa)
        with pytest.raises(DeviceError, match="cannot log in"):
            reaches(board.address, with_rsa)
        monkeypatch.setattr("paramiko.Transport._parse_ext_info", lambda *_: None)
        assert reaches(board.address, with_rsa)
        with pytest.raises(DeviceError, match="cannot log in") as caught:
            reaches(board.address, board.ssh)
        assert "ssh-keygen -t ecdsa" in caught.value.hint


def test_a_server_too_old_for_paramiko_works_by_system_ssh(cli, tmp_path, host_bundle):
    old = "KexAlgorithms diffie-hellman-group14-sha1"
    with running_board(tmp_path / "board", "openssh", settings=[old]) as board:
        refused = cli("verify", host_bundle, *board.flags)
        assert (refused.status, "--system-ssh" in refused.err) == (3, True)
        (tmp_path / "config").write_text(old)
        assert (
            cli(
                "verify", host_bundle, *board.flags, "--system-ssh", "--ssh-config", "config"
            ).status
            == 0
        )
        wait_until(lambda: not board.processes())
