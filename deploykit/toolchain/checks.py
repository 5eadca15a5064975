"""Checks each artefact against its profile. A wrong one links, and then dies on the device."""

from collections.abc import Iterator
from pathlib import Path

from deploykit.errors import ToolError
from deploykit.toolchain.base import Toolchain
from deploykit.toolchain.elf import expected_identity, read_identity

_LIBRARY_FOLDERS = ("lib", "lib64", "usr/lib", "usr/lib64", "lib/*-linux-*", "usr/lib/*-linux-*")


def check_artefact(path: Path, toolchain: Toolchain) -> None:
    profile = toolchain.profile
    found, expected = read_identity(path), expected_identity(profile)
    if found != expected:
        raise ToolError(
            f"the toolchain made {path.name} for {found}, but {profile.name} is {expected}"
        )
    if faults := list(_unmet_needs(path, toolchain)):
        raise ToolError(
            f"{path.name} would not load on {profile.name}: {'; '.join(faults)}",
            "Use the compiler that belongs to that system, add -static-libstdc++ to the "
            "toolchain's flags, or use 'toolchain: zig', whose agent needs no library.",
        )


def needed_versions(path: Path) -> dict[str, set[str]]:
    """Each library that the file needs, and the symbol versions that it needs from that."""
    from elftools.elf.elffile import ELFFile

    with path.open("rb") as file:
        elf, needs = ELFFile(file), dict[str, set[str]]()
        for section in elf.iter_sections("SHT_DYNAMIC"):
            needs |= {tag.needed: set() for tag in section.iter_tags("DT_NEEDED")}
        for section in elf.iter_sections("SHT_GNU_verneed"):
            needs |= {lib.name: {v.name for v in names} for lib, names in section.iter_versions()}
        return needs


def _unmet_needs(path: Path, toolchain: Toolchain) -> Iterator[str]:
    sysroot, oldest = toolchain.sysroot, toolchain.profile.toolchain.glibc
    for name, versions in needed_versions(path).items():
        if sysroot:
            library = _find_library(name, sysroot, path)
            if library is None:
                yield f"it needs {name}, which {sysroot} lacks"
            elif missing := versions - _defined_versions(library):
                yield f"it needs {', '.join(sorted(missing))}, which {library} lacks"
        elif toolchain.is_static:
            yield f"it needs {name}, but should be static"
        elif oldest and (newer := [v for v in versions if _glibc(v) > _glibc(f"GLIBC_{oldest}")]):
            yield f"it needs {max(newer, key=_glibc)}, but the profile says glibc {oldest}"


def _find_library(name: str, sysroot: Path, user: Path) -> Path | None:
    wanted = read_identity(user)
    for folder in (found for pattern in _LIBRARY_FOLDERS for found in sysroot.glob(pattern)):
        path = folder / name
        # In a copy of a device's files, an absolute link means the device's root.
        if path.is_symlink() and (target := path.readlink()).is_absolute():
            path = sysroot / target.relative_to("/")
        found = read_identity(path) if path.is_file() else None
        if found and wanted and (found.machine, found.bits) == (wanted.machine, wanted.bits):
            return path
    return None


def _defined_versions(library: Path) -> set[str]:
    from elftools.elf.elffile import ELFFile

    with library.open("rb") as file:
        sections = ELFFile(file).iter_sections("SHT_GNU_verdef")
        return {next(names).name for section in sections for _, names in section.iter_versions()}


def _glibc(version: str) -> tuple[int, ...]:
    name, _, number = version.partition("_")
    return tuple(int(part) for part in number.split(".") if name == "GLIBC" and part.isdigit())
