"""Compiles TVM's runtime and our own C++ for a toolchain. Each object is cached by content."""

import functools
from collections.abc import Sequence
from dataclasses import astuple
from importlib.metadata import version
from pathlib import Path

from deploykit.runtime.patches import Patch
from deploykit.runtime.sources import NATIVE, TVM_UNITS, stage_sources
from deploykit.support import progress
from deploykit.support.cache import cache_path, content_key, ensure_cached
from deploykit.support.files import sha256
from deploykit.support.processes import Command, run_commands
from deploykit.toolchain.base import Arguments, Toolchain
from deploykit.toolchain.checks import check_artefact

OWN_CODE_WARNINGS = ["-Wall", "-Wextra", "-Werror"]

_FLAGS = ["-std=c++17", "-g0", "-DNDEBUG", "-ffunction-sections", "-fdata-sections"]
_FLAGS += ["-DTVM_FFI_USE_LIBBACKTRACE=0", "-DTVM_FFI_BACKTRACE_ON_SEGFAULT=0"]
# TVM forces its small functions inline, which nearly doubles the code. This disarms the attribute.
_FLAGS += ["-Dalways_inline=unused", "-fvisibility=hidden", "-fPIC"]

Unit = str | Path
"""The name of one of TVM's units, or one of our own files."""


def own_files(*folders: str) -> list[Path]:
    return [path for folder in folders for path in sorted((NATIVE / folder).glob("*.cc"))]


def link_flags(toolchain: Toolchain) -> list[str]:
    linkage = ["-static"] if toolchain.is_static else ["-ldl"]
    return ["-Os", "-s", "-Wl,--gc-sections", "-pthread", *linkage]


def object_path(toolchain: Toolchain, unit: Unit, patches: Sequence[Patch]) -> Path:
    sources: list[object]
    if isinstance(unit, Path):
        name, sources = unit.stem, [sha256(unit), _header_hashes(NATIVE)]
    else:
        elsewhere = {file for other, files in TVM_UNITS.items() if other != unit for file in files}
        applied = [astuple(patch) for patch in patches if f"runtime/{patch.file}" not in elsewhere]
        name, sources = (
            f"tvm_{unit}",
            [TVM_UNITS[unit], applied, _header_hashes(NATIVE / "overlay")],
        )
    key = content_key(_tvm_versions(), toolchain.identity, _compile_flags(toolchain), sources)
    return cache_path("objects", key, f"{name}.o")


def product_path(
    toolchain: Toolchain,
    units: Sequence[Unit],
    patches: Sequence[Patch],
    name: str,
    *inputs: object,
) -> Path:
    objects = [object_path(toolchain, unit, patches).parent.name for unit in units]
    key = content_key(objects, link_flags(toolchain), *inputs)
    return cache_path("products", f"{toolchain.profile.architecture.name}-{key}", name)


def build_program(
    toolchain: Toolchain, units: Sequence[Unit], patches: Sequence[Patch], name: str
) -> Path:
    def link(scratch: Path) -> Path:
        objects, program = build_objects(toolchain, units, patches, scratch), scratch / name
        run_commands(
            [toolchain.cxx(f"linking {name}", [*objects, *link_flags(toolchain), "-o", program])]
        )
        check_artefact(program, toolchain)
        return program

    return ensure_cached(product_path(toolchain, units, patches, name), link)


def build_objects(
    toolchain: Toolchain, units: Sequence[Unit], patches: Sequence[Patch], scratch: Path
) -> list[Path]:
    objects = {unit: object_path(toolchain, unit, patches) for unit in units}
    missing = {unit: scratch / path.name for unit, path in objects.items() if not path.is_file()}
    tree = stage_sources(scratch, patches)
    commands = [_warm_up_libraries(toolchain, scratch)]
    for unit, output in missing.items():
        source = unit if isinstance(unit, Path) else tree.units[unit]
        flags = _compile_flags(toolchain) + (OWN_CODE_WARNINGS if source is unit else ["-w"])
        # Error messages quote __FILE__, which must not carry this machine's paths to the device.
        flags += [f"-ffile-prefix-map={f}/=" for f in (*tree.include_folders, source.parent)]
        flags += [f"-isystem{folder}" for folder in tree.include_folders] + [f"-I{NATIVE}"]
        commands.append(
            toolchain.cxx(f"compiling {source.name}", [*flags, "-c", source, "-o", output])
        )
    description = f"Building the runtime for {toolchain.profile.name} (first time only)"
    with progress.step(description, len(commands)) as advance:
        run_commands(commands, advance)
    for unit, output in missing.items():
        objects[unit].parent.mkdir(parents=True, exist_ok=True)
        output.replace(objects[unit])
    return list(objects.values())


def _compile_flags(toolchain: Toolchain) -> list[str]:
    # tvm/ffi/endian.h cannot detect the byte order under musl.
    little_endian = int(toolchain.profile.architecture.byte_order == "little")
    defines = [f"-DTVM_FFI_CMAKE_LITTLE_ENDIAN={little_endian}"]
    defines += [f"-DDEPLOYKIT_STATIC={int(toolchain.is_static)}"]
    return [*toolchain.size_flags, *_FLAGS, *defines]


@functools.cache
def _tvm_versions() -> list[str]:
    return [version("apache-tvm"), version("apache-tvm-ffi")]


@functools.cache
def _header_hashes(folder: Path) -> dict[str, str]:
    return {str(path.relative_to(folder)): sha256(path) for path in folder.rglob("*.h*")}


def _warm_up_libraries(toolchain: Toolchain, scratch: Path) -> Command:
    """zig builds libc and libc++ at a target's first link. Start that beside the compiles."""
    source = scratch / "empty.cc"
    source.write_text("int main() {}\n")
    arguments: Arguments = [source, *link_flags(toolchain), "-o", scratch / "empty"]
    return toolchain.cxx("building libc and libc++", arguments)
