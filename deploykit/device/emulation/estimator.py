"""Adds the plugin that estimates cycles to QEMU."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from deploykit.device.emulation.plugins import api_version
from deploykit.device.emulation.qemu import Emulator
from deploykit.errors import InputError
from deploykit.estimate.cores import find_core, why_no_core
from deploykit.estimate.settings import (
    board_of,
    has_big_endian_code,
    instruction_set_of,
    plugin_settings,
)
from deploykit.profile.schema import Profile
from deploykit.runtime.helpers import build_qemu_plugin
from deploykit.support.processes import Command

_PAGE_BYTES = 4096


@dataclass(frozen=True)
class EstimatingEmulator(Emulator):
    estimator: str = ""
    """The plugin and its settings, as QEMU takes them."""

    def command(self, arguments: Sequence[str], sysroot: Path | None = None) -> Command:
        command = super().command(arguments, sysroot)
        program, *rest = command.arguments
        flags = ["-plugin", self.estimator, *_steady_stack(arguments, command)]
        return replace(command, arguments=[program, *flags, *rest])


def with_estimator(emulator: Emulator, profile: Profile, readings: Path | None = None) -> Emulator:
    """The same emulator, whose counter reads the cycles of the profile's core. Raises NoPlugins.

    Each reading is also added to the file: cycles, cycles of waiting and instructions, in 64 bits.
    """
    core = find_core(profile)
    if core is None:
        raise InputError(why_no_core(profile))
    code = instruction_set_of(profile, core), has_big_endian_code(profile, core)
    settings = plugin_settings(core, board_of(profile, core), *code)
    return with_settings(emulator, {**settings, "readings": readings or ""})


def with_settings(emulator: Emulator, settings: Mapping[str, object]) -> Emulator:
    plugin = build_qemu_plugin("estimate", {"API_VERSION": api_version(emulator)})
    options = [f"{key}={value}" for key, value in {"file": plugin, **settings}.items() if value]
    estimator = ",".join(option.replace(",", ",,") for option in options)
    return EstimatingEmulator(emulator.program, emulator.cpu, emulator.plugins, estimator)


def _steady_stack(arguments: Sequence[str], command: Command) -> list[str]:
    """Flags that start the guest's stack at one place in a page, whoever runs it and from where.

    Above it lie the environment, the arguments and the program's path.
    """
    folder = tempfile.gettempdir()
    used = sum(len(os.fsencode(text)) + 1 for text in [folder, *arguments[:1], *arguments])
    flags = []
    for name in os.environ:
        if name and "," not in name and name not in command.environment:
            flags += ["-U", name]
    if "," not in folder:
        flags += ["-E", f"TMPDIR={folder}"]
    return [*flags, "-E", "PADDING=" + "." * (-used % _PAGE_BYTES)]
