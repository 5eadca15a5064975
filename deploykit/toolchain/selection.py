"""Turns a profile's toolchain section into the tools that this machine has."""

import functools
from pathlib import Path

from deploykit.errors import InputError, ToolError
from deploykit.profile.schema import Profile
from deploykit.toolchain.base import Toolchain
from deploykit.toolchain.gnu import by_prefix, find_gnu
from deploykit.toolchain.zig import Zig


@functools.cache
def select_toolchain(profile: Profile) -> Toolchain:
    section = profile.toolchain
    if section.sysroot and not Path(section.sysroot).is_dir():
        raise InputError(f"profile {profile.name}: its sysroot {section.sysroot} is not a folder")
    if section.kind == "gnu" and (gnu := find_gnu(profile)):
        return gnu
    if section.kind == "zig" or section.glibc:
        return Zig(profile, section.glibc)
    wanted = f"the compiler of {section.sdk}" if section.sdk else f"'{by_prefix(profile)[0]}'"
    raise ToolError(
        f"profile {profile.name} needs {wanted}, which was not found",
        "Install it or put it on PATH. With 'glibc: \"2.28\"' in the toolchain, zig stands in.",
    )
