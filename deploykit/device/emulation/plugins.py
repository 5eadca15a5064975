"""Adds deploykit's plugins to QEMU: one counts instructions, and one traps unaligned accesses."""

import functools
import os
import re
from dataclasses import replace
from pathlib import Path

from deploykit.device.emulation.qemu import Emulator
from deploykit.errors import ToolError
from deploykit.profile.cpus import required_alignment
from deploykit.profile.schema import Profile
from deploykit.runtime.helpers import build_qemu_plugin
from deploykit.support.processes import output_of
from deploykit.toolchain.base import Toolchain
from deploykit.toolchain.zig import Zig

NEWEST_API_VERSION = 7
"""Of QEMU's plugin interface, as in QEMU 11.1. native/qemu/plugin.h knows each up to this."""
_NO_SUCH_VERSION = 1000


class NoPlugins(ToolError):
    """This QEMU cannot load deploykit's plugins. The message ends with the cure."""


def with_counter(emulator: Emulator) -> Emulator:
    """The same emulator, counting instructions if it has plugin support."""
    return _with_plugin(emulator, "count")


def with_alignment_check(emulator: Emulator, profile: Profile) -> Emulator:
    """The same emulator, raising SIGBUS at any access that the profile's CPU cannot make."""
    alignment = required_alignment(profile)
    if alignment is None or alignment.plugin_rule is None:
        return emulator
    big_endian = int(profile.architecture.byte_order == "big")
    return _with_plugin(emulator, "align", RULE=alignment.plugin_rule, BIG_ENDIAN_CODE=big_endian)


def why_alignment_is_unchecked(emulator: Emulator, toolchain: Toolchain) -> str | None:
    """What keeps `with_alignment_check` from working. None if nothing does, or none is needed."""
    alignment = required_alignment(toolchain.profile)
    if alignment is None or alignment.plugin_rule is None:
        return None
    is_static_musl = isinstance(toolchain, Zig) and toolchain.is_static
    if alignment.glibc_ignores and not is_static_musl:
        return "under QEMU, glibc makes some that it would not make on a board"
    return why_plugins_fail(emulator)


def why_plugins_fail(emulator: Emulator) -> str | None:
    try:
        api_version(emulator)
    except NoPlugins as error:
        return error.message
    return None


def api_version(emulator: Emulator) -> int:
    """The version of the interface for which to build this QEMU's plugins. Raises NoPlugins."""
    found = _version_or_obstacle(replace(emulator, plugins=()))
    if isinstance(found, str):
        raise NoPlugins(found)
    return found


def _with_plugin(emulator: Emulator, name: str, **definitions: object) -> Emulator:
    if why_plugins_fail(emulator):
        return emulator
    plugin = build_qemu_plugin(name, {"API_VERSION": api_version(emulator), **definitions})
    return replace(emulator, plugins=(*emulator.plugins, plugin))


@functools.cache
def _version_or_obstacle(emulator: Emulator) -> int | str:
    name = Path(emulator.program).name
    # QEMU tells its own version only in refusing a later one.
    refusal = _probe(emulator, _NO_SUCH_VERSION)
    own = re.search(r"up to version (\d+)", refusal)
    if not own and "load plugin" in refusal:
        return f"{name} cannot load a plugin: {refusal.splitlines()[-1]}"
    if not own:
        return (
            f"{name} has no plugin support. No static build has, such as qemu-user-static, or "
            "Debian's qemu-user since Debian 13. Put a QEMU that was configured with "
            "--enable-plugins on the PATH"
        )
    if int(own[1]) > NEWEST_API_VERSION and _probe(emulator, NEWEST_API_VERSION) != "loaded":
        return (
            f"{name} wants version {own[1]} of the plugin interface, and deploykit knows those up "
            f"to {NEWEST_API_VERSION}. Upgrade deploykit, or use QEMU 11.1"
        )
    return min(int(own[1]), NEWEST_API_VERSION)


def _probe(emulator: Emulator, version: int) -> str:
    """What is printed when a plugin of that version is loaded."""
    probe = build_qemu_plugin("probe", {"API_VERSION": version})
    try:
        return output_of(replace(emulator, plugins=(probe,)).command([os.devnull])).strip()
    except ToolError as error:
        return error.message
