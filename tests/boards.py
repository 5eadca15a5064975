"""Boards for tests: real SSH servers on loopback, in front of nothing but BusyBox."""

import os
import secrets
import shlex
import shutil
import socket
import subprocess
import threading
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from helpers import ROOT, processes_marked, wait_until

from deploykit import SshOptions
from deploykit.support.processes import Command, started

PASSWORD = "correct horse"
S390X_BUSYBOX = ROOT / ".tools/s390x/bin/busybox"
APPLETS = "sh uname cat dd ls rm mv mkdir chmod wc id ln readlink cp sleep sync kill"


def tool(name):
    found = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    assert found, f"{name} is missing; scripts/test installs it"
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_listening(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
        return True
    return False


def make_key(path, kind="ed25519", passphrase=""):
    subprocess.run(["ssh-keygen", "-q", "-t", kind, "-N", passphrase, "-f", path], check=True)
    return path


@dataclass
class Board:
    folder: Path
    port: int
    marker: str
    server_pid: int

    @property
    def address(self):
        return f"ssh://board@127.0.0.1:{self.port}"

    @property
    def key(self):
        return self.folder / "user_key"

    @property
    def ssh(self):
        return SshOptions(self.key, self.folder / "known_hosts", accept_new_host_key=True)

    @property
    def flags(self):
        keys = ["--identity", self.key, "--known-hosts", self.folder / "known_hosts"]
        return ["--device", self.address, *keys, "--accept-new-host-key"]

    def authorise(self, key):
        with (self.folder / "home/.ssh/authorized_keys").open("a") as file:
            file.write(Path(f"{key}.pub").read_text())

    def seen_from_inside(self, path):
        return Path(f"/proc/{self.server_pid}/root{path}")

    def files(self):
        return sorted(
            p for p in self.seen_from_inside(self.folder / "tmp").rglob("*") if p.is_file()
        )

    def processes(self):
        return processes_marked(self.marker)


@contextmanager
def running_board(folder, server="dropbear", big_endian=False, settings=(), mounts=()):
    """`mounts` are (folder, options) of RAM disks, made in a namespace of the server's own."""
    port, marker = free_port(), secrets.token_hex(8)
    for part in ("home/.ssh", "tmp", "bin"):
        (folder / part).mkdir(mode=0o700, parents=True)
    (folder / "home").chmod(0o700)
    login = _userland(folder, marker, big_endian)
    arguments = (_dropbear if server == "dropbear" else _openssh)(folder, port, login, settings)
    arguments = ["env", *_accounts(folder), *arguments]
    if server == "openssh" and os.geteuid() == 0:
        # Run by root, it insists on a folder there.
        mounts = [*mounts, ("/run", "mode=755")]
    if mounts:
        steps = [shlex.join(["mount", "-t", "tmpfs", "-o", o, "none", str(at)]) for at, o in mounts]
        steps += ["mkdir /run/sshd"] * (mounts[-1][0] == "/run" and server == "openssh")
        rights = ["--user", "--map-current-user", "--keep-caps"] * (os.geteuid() != 0)
        script = " && ".join([*steps, 'exec "$@"'])
        arguments = ["unshare", *rights, "--mount", "sh", "-c", script, "sh", *arguments]
    with started(Command("starting the SSH server", arguments)) as child:
        wait_until(lambda: child.process.poll() is not None or is_listening(port))
        assert child.process.poll() is None, child.output()
        board = Board(folder, port, marker, child.process.pid)
        board.authorise(make_key(board.key))
        yield board


def _userland(folder, marker, big_endian):
    busybox = S390X_BUSYBOX if big_endian else Path(tool("busybox"))
    assert busybox.is_file(), f"{busybox} is missing; scripts/test fetches it"
    for applet in APPLETS.split():
        (folder / "bin" / applet).symlink_to(busybox)
    variables = {"PATH": folder / "bin", "TMPDIR": folder / "tmp", "HOME": folder / "home"}
    variables |= {
        "USER": "board",
        "MARK": marker,
        "LD_LIBRARY_PATH": os.getenv("LD_LIBRARY_PATH", ""),
    }
    emulation = [tool("proot"), "-q", tool("qemu-s390x")] if big_endian else []
    words = [
        "env",
        "-i",
        *(f"{k}={v}" for k, v in variables.items()),
        *emulation,
        f"{folder}/bin/sh",
    ]
    login = folder / "login"
    login.write_text(f'echo Welcome\nexec {shlex.join(words)} -c "$SSH_ORIGINAL_COMMAND"\n')
    return f"sh {login}"


def _accounts(folder):
    """Users who exist for this server alone: 'board' has a password, and 'root' has none."""
    hashed = subprocess.check_output(["openssl", "passwd", "-6", PASSWORD], text=True).strip()
    rest = f"{os.geteuid()}:{os.getegid()}::{folder}/home:/bin/sh"
    users = [f"board:{hashed}:{rest}", f"root::{rest}", "sshd:*:65534:65534::/:/bin/false"]
    (folder / "passwd").write_text("\n".join(users) + "\n")
    (folder / "shadow").write_text(f"board:{hashed}:::::::\nroot::::::::\n")
    (folder / "group").write_text(f"board:x:{os.getegid()}:\n")
    files = [
        f"NSS_WRAPPER_{name.upper()}={folder / name}" for name in ("passwd", "shadow", "group")
    ]
    return ["LD_PRELOAD=libnss_wrapper.so", *files]


def _dropbear(folder, port, login, settings):
    key = folder / "host_key"
    subprocess.run(
        [tool("dropbearkey"), "-t", "ed25519", "-f", key], check=True, capture_output=True
    )
    place = ["-p", f"127.0.0.1:{port}", "-P", folder / "pid", "-r", key]
    return [tool("dropbear"), "-F", "-E", "-B", "-j", "-k", *place, "-c", login, *settings]


def _openssh(folder, port, login, settings):
    """Unless `settings` say otherwise, with no SFTP and no forwarding."""
    keys = [make_key(folder / f"host_{kind}", kind) for kind in ("ed25519", "ecdsa")]
    lines = [*settings, f"ListenAddress 127.0.0.1:{port}", *(f"HostKey {key}" for key in keys)]
    lines += ["PidFile none", "StrictModes no", "UsePAM no", "PasswordAuthentication no"]
    lines += ["DisableForwarding yes", "MaxStartups 100", f"ForceCommand {login}"]
    (folder / "sshd_config").write_text("\n".join(lines) + "\n")
    return [tool("sshd"), "-D", "-e", "-f", folder / "sshd_config"]


class FlakyLink:
    """A TCP proxy that cuts or goes silent once `allowance` bytes have gone to the server."""

    def __init__(self, port, fault):
        self.allowance, self.sent = float("inf"), 0
        self._target, self._fault, self._sockets = port, fault, ExitStack()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._hang_up(self._listener)
        self._sockets.close()

    def _accept(self):
        with suppress(OSError):
            while client := self._listener.accept()[0]:
                server = socket.create_connection(("127.0.0.1", self._target))
                for source, sink in ((client, server), (server, client)):
                    self._sockets.callback(self._hang_up, source)
                    arguments = (source, sink, source is client)
                    threading.Thread(target=self._pump, args=arguments, daemon=True).start()

    def _pump(self, source, sink, counted):
        with suppress(OSError):
            while (data := source.recv(2**16)) and self.sent <= self.allowance:
                self.sent += len(data) * counted
                sink.sendall(data)
        if self._fault == "cut" or self.sent <= self.allowance:
            self._hang_up(source)
            self._hang_up(sink)

    @staticmethod
    def _hang_up(end):
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
        end.close()
