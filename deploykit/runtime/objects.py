"""Compiles and links units for a toolchain. Each object is cached by content."""

from collections.abc import Sequence
from dataclasses import astuple, replace
from pathlib import Path

from deploykit.runtime.cxx_library import cxx_library_flags, cxx_library_units
from deploykit.runtime.linking import link_executable, link_flags
from deploykit.runtime.patches import Patch
from deploykit.runtime.sources import stage_sources
from deploykit.runtime.units import NATIVE, Unit
from deploykit.support import progress
from deploykit.support.cache import cache_path, content_key, ensure_cached, mark_used
from deploykit.support.packages import version
from deploykit.support.processes import Command, run_commands
from deploykit.toolchain.base import Arguments, Toolchain

_FLAGS = ["-g0", "-DNDEBUG", "-ffunction-sections", "-fdata-sections"]
_FLAGS += ["-fvisibility=hidden", "-fPIC"]


def product_path(toolchain: Toolchain, units: Sequence[Unit], name: str, *inputs: object) -> Path:
    objects = [_object_path(toolchain, unit).parent.name for unit in _completed(toolchain, units)]
    key = content_key(objects, link_flags(toolchain), *inputs)
    return cache_path("products", f"{toolchain.profile.architecture.name}-{key}", name)


def build_program(
    toolchain: Toolchain, units: Sequence[Unit], patches: Sequence[Patch], name: str, title: str
) -> Path:
    """Links the program `name`, or finds it in the cache. The user is shown its `title`."""

    def link(scratch: Path) -> Path:
        objects, program = build_objects(toolchain, units, patches, scratch, title), scratch / name
        with progress.step(f"Linking {title}, with the parts of libc that it needs"):
            link_executable(toolchain, objects, program)
        return program

    return ensure_cached(product_path(toolchain, units, name), link)


def build_objects(
    toolchain: Toolchain, units: Sequence[Unit], patches: Sequence[Patch], scratch: Path, title: str
) -> list[Path]:
    """The objects of these units and of the C++ library. Only those not yet cached are compiled."""
    objects = {_object_path(toolchain, unit): unit for unit in _completed(toolchain, units)}
    missing = [path for path in objects if not path.is_file()]
    for path in objects:
        mark_used(path)
    if not missing:
        return list(objects)
    includes = stage_sources(scratch, patches)
    commands = [_compile(toolchain, objects[path], includes, scratch) for path in missing]
    if any(path.stem == "tvm_core" for path in missing):
        title = f"TVM's runtime and {title}"
    description = f"Building {title} for {toolchain.profile.name} (first time only)"
    with progress.step(description, len(commands)) as advance:
        run_commands(commands, advance)
    for path in missing:
        path.parent.mkdir(parents=True, exist_ok=True)
        (scratch / path.name).replace(path)
    return list(objects)


def _completed(toolchain: Toolchain, units: Sequence[Unit]) -> list[Unit]:
    return [*units, *cxx_library_units(toolchain)]


def _compile(toolchain: Toolchain, unit: Unit, includes: Sequence[Path], scratch: Path) -> Command:
    source = scratch / unit.file_name
    source.write_text(unit.text)
    flags = [*_compile_flags(toolchain, unit), *unit.flags]
    # Error messages quote __FILE__, which must not carry this machine's paths to the device.
    flags += [f"-ffile-prefix-map={folder}/=" for folder in (*includes, NATIVE)]
    flags += [f"-isystem{folder}" for folder in includes] + [f"-I{NATIVE}"]
    arguments: Arguments = [*flags, "-c", source, "-o", source.with_suffix(".o")]
    command = toolchain.cxx(f"compiling {source.name}", arguments)
    # zig would keep a second copy of the object.
    environment = {**command.environment, "ZIG_LOCAL_CACHE_DIR": str(scratch)}
    return replace(command, environment=environment)


def _object_path(toolchain: Toolchain, unit: Unit) -> Path:
    flags = _compile_flags(toolchain, unit)
    key = content_key(_tvm_versions(), toolchain.identity, flags, astuple(unit))
    folder = f"{toolchain.profile.architecture.name}-{key}"
    return cache_path("objects", folder, f"{Path(unit.file_name).stem}.o")


def _compile_flags(toolchain: Toolchain, unit: Unit) -> list[str]:
    """A unit may name its own level of optimisation."""
    has_level = any(flag.startswith("-O") for flag in unit.flags)
    return [*([] if has_level else toolchain.size_flags), *_FLAGS, *cxx_library_flags(toolchain)]


def _tvm_versions() -> list[str]:
    return [version("apache-tvm"), version("apache-tvm-ffi")]
