"""Finds QEMU for a profile, and the CPU for it to emulate."""

import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from deploykit.errors import InputError, ToolError, suggest
from deploykit.profile.schema import Profile

_EVERY_FEATURE = "max"


@dataclass(frozen=True)
class Emulator:
    program: str
    cpu: str

    def command_line(self, executable: Path) -> list[str]:
        return [self.program, "-cpu", self.cpu, str(executable)]

    def version(self) -> str:
        return _ask(self.program, "--version").partition("\n")[0]


def find_emulator(profile: Profile) -> Emulator:
    wanted = profile.emulator.program or f"qemu-{profile.architecture.name}"
    program = shutil.which(wanted) or shutil.which(f"{wanted}-static")
    if program is None:
        raise ToolError(
            f"QEMU is not installed: profile {profile.name} needs '{wanted}', which was not found",
            "Install it: 'sudo apt-get install qemu-user' on Debian or Ubuntu, "
            "'sudo dnf install qemu-user' on Fedora, 'sudo pacman -S qemu-user' on Arch.",
        )
    lines = [
        line.removeprefix("x86 ").split() for line in _ask(program, "-cpu", "help").split("\n")
    ]
    known = {words[0].lower(): words[0] for words in lines if words and words[0] != "Available"}
    pinned = profile.emulator.cpu
    if pinned is None:
        return Emulator(program, known.get(profile.cpu, _EVERY_FEATURE))
    model, comma, options = pinned.partition(",")
    if model.lower() not in known:
        raise InputError(
            f"profile {profile.name}: emulator.cpu: {wanted} has no CPU '{model}'",
            suggest(model, known.values()),
        )
    return Emulator(program, known[model.lower()] + comma + options)


def _ask(program: str, *arguments: str) -> str:
    try:
        # QEMU lists its CPUs with a failing status, so only an empty answer is a fault.
        answer = subprocess.run(
            [program, *arguments], capture_output=True, text=True, errors="replace", timeout=30
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ToolError(f"cannot run {program}: {error}") from error
    if not answer.stdout:
        raise ToolError(f"{program} does not work: {answer.stderr.strip() or 'it printed nothing'}")
    return answer.stdout
