"""Finds QEMU for a profile, and the CPU for it to emulate."""

import re
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from deploykit.errors import InputError, ToolError, suggest
from deploykit.profile.schema import Profile
from deploykit.support.processes import Command

EMULATOR_VARIABLE = "DEPLOYKIT_EMULATOR"
"""The agent reports it, so that times are labelled however the device is reached."""


@dataclass(frozen=True)
class Emulator:
    program: str
    cpu: str
    plugins: tuple[Path, ...] = ()

    def command(self, arguments: Sequence[str], sysroot: Path | None = None) -> Command:
        flags = ["-cpu", self.cpu]
        for plugin in self.plugins:
            flags += ["-plugin", "file=" + str(plugin).replace(",", ",,")]
        if sysroot:
            # The guest's loader would otherwise read the host's cache of libraries.
            flags += ["-L", str(sysroot), "-E", "LD_LIBRARY_PATH=/lib64:/lib:/usr/lib64:/usr/lib"]
        environment = {EMULATOR_VARIABLE: Path(self.program).name}
        return Command("starting QEMU", [self.program, *flags, *arguments], environment)

    def version(self) -> str:
        return _ask(self.program, "--version").partition("\n")[0]


def find_emulator(profile: Profile) -> Emulator:
    wanted = profile.emulator.program or f"qemu-{profile.architecture.qemu}"
    program = shutil.which(wanted) or shutil.which(f"{wanted}-static")
    if program is None:
        raise ToolError(
            f"QEMU is not installed: profile {profile.name} needs '{wanted}', which was not found",
            "Install it: 'sudo apt-get install qemu-user' on Debian or Ubuntu, "
            "'sudo dnf install qemu-user' on Fedora, 'sudo pacman -S qemu-user' on Arch.",
        )
    listing = _ask(program, "-cpu", "help")
    names = re.findall(r"^ *(?:(?:x86|MIPS|PowerPC|s390) +)?'?([\w.+-]+)", listing, re.M)
    known = {name.lower(): name for name in names if name != "Available"}
    pinned = profile.emulator.cpu or profile.architecture.qemu_cpu_for(profile.features)
    if pinned is None:
        return Emulator(program, known.get(profile.cpu, profile.architecture.qemu_cpu))
    model, comma, options = pinned.partition(",")
    if model.lower() not in known and model.lower().startswith("pxa2"):
        # Newer QEMUs have dropped XScale. This core has the same ARMv5TE instructions.
        model = "arm926"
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
