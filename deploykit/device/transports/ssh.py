"""`ssh://`: a board with an SSH server. RPC runs inside the connection, so no port opens there."""

from pathlib import Path

from deploykit.device.shell.base import Shell
from deploykit.device.shell.board import Board, read_board_facts
from deploykit.device.ssh.login import parse_login
from deploykit.device.transports.base import Destination, Traits, Usage
from deploykit.errors import InputError
from deploykit.profile.hardware import Facts
from deploykit.profile.schema import Profile
from deploykit.support.ssh_options import SshOptions

TRAITS = Traits(
    "ssh://", "[USER@]HOST[:PORT]", is_remote=True, ssh_options=tuple(SshOptions.__annotations__)
)


def make_device(destination: Destination, profile: Profile | None, usage: Usage) -> Board:
    login = parse_login(TRAITS.location_of(destination))
    options = destination.ssh
    if options.identity and not Path(options.identity).expanduser().is_file():
        raise InputError(f"{options.identity}: no such key file")
    # What the user typed, for logging in again after a cut.
    secrets: dict[str, str] = {}

    def log_in() -> Shell:
        # Imported here, because paramiko is slow to import.
        if options.system_ssh:
            from deploykit.device.ssh.system_shell import SystemShell

            return SystemShell(destination.name, login, options, usage.timeout)
        from deploykit.device.ssh.fabric_shell import FabricShell

        return FabricShell(destination.name, login, options, usage.timeout, secrets)

    return Board(destination, profile, usage.timeout, log_in)


def read_facts(destination: Destination, timeout: float) -> Facts | None:
    return read_board_facts(make_device(destination, None, Usage(timeout)))
