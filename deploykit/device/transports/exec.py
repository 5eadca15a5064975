"""`exec:`: any command that gives a shell on its standard input and output, such as `adb shell`."""

import shlex

from deploykit.device.shell.board import Board, read_board_facts
from deploykit.device.shell.command import CommandShell
from deploykit.device.transports.base import Destination, Traits, Usage
from deploykit.errors import InputError
from deploykit.profile.hardware import Facts
from deploykit.profile.schema import Profile
from deploykit.support.processes import Command

TRAITS = Traits("exec:", "COMMAND", is_remote=True, ssh_options=("folder",))

_HINT = "Write it as one argument, such as --device 'exec:docker exec -i NAME sh'."


def make_device(destination: Destination, profile: Profile | None, usage: Usage) -> Board:
    try:
        words = shlex.split(TRAITS.location_of(destination))
    except ValueError as error:
        raise InputError(f"{destination.name}: cannot read its command: {error}", _HINT) from error
    if not words:
        raise InputError(f"{destination.name}: it names no command", _HINT)
    command = Command(f"reaching {destination.name}", words, folder=destination.project_folder)

    def log_in() -> CommandShell:
        shell = CommandShell(destination.name, command, usage.timeout)
        shell.check_stream()
        return shell

    return Board(destination, profile, usage.timeout, log_in)


def read_facts(destination: Destination, timeout: float) -> Facts | None:
    return read_board_facts(make_device(destination, None, Usage(timeout)))
