"""Cross-builds the agent, or finds it in the cache."""

import functools
from collections.abc import Sequence
from dataclasses import astuple
from importlib.metadata import version
from pathlib import Path

from deploykit.profile.schema import Profile
from deploykit.runtime.patches import PATCHES, Patch
from deploykit.runtime.sources import NATIVE, TVM_UNITS, SourceTree, stage_sources
from deploykit.support import progress
from deploykit.support.cache import cache_path, content_key, ensure_cached
from deploykit.support.files import sha256
from deploykit.support.processes import Command, run_commands
from deploykit.toolchain.elf import check_built_for
from deploykit.toolchain.zig import Zig

AGENT_NAME = "deploykit-agent"
OWN_CODE_WARNINGS = ["-Wall", "-Wextra", "-Werror"]

_COMPILE_FLAGS = ["-std=c++17", "-Os", "-g0", "-DNDEBUG", "-ffunction-sections", "-fdata-sections"]
_COMPILE_FLAGS += ["-DTVM_FFI_USE_LIBBACKTRACE=0", "-DTVM_FFI_BACKTRACE_ON_SEGFAULT=0"]
# TVM forces its small functions inline, which nearly doubles the agent. This disarms the attribute.
_COMPILE_FLAGS += ["-Dalways_inline=unused", "-fvisibility=hidden"]
# zig turns -Oz into -Os, so it goes straight to clang.
_COMPILE_FLAGS += ["-Xclang", "-Oz"]
_LINK_FLAGS = ["-Os", "-static", "-s", "-Wl,--gc-sections"]


def agent_path(profile: Profile, patches: Sequence[Patch] = PATCHES) -> Path:
    """Where the profile's agent is once it is built."""
    key = content_key(
        [_unit_key(profile, patches, unit) for unit in TVM_UNITS], _LINK_FLAGS, _hashes("agent")
    )
    return cache_path("agents", f"{profile.architecture.name}-{key}", AGENT_NAME)


def build_agent(profile: Profile, patches: Sequence[Patch] = PATCHES) -> Path:
    return ensure_cached(
        agent_path(profile, patches), lambda scratch: _build(profile, patches, scratch)
    )


def _compile_flags(profile: Profile) -> list[str]:
    # tvm/ffi/endian.h cannot detect the byte order under musl.
    little_endian = int(profile.architecture.byte_order == "little")
    return [*_COMPILE_FLAGS, f"-DTVM_FFI_CMAKE_LITTLE_ENDIAN={little_endian}"]


def _unit_key(profile: Profile, patches: Sequence[Patch], unit: str) -> str:
    """TVM's units are cached one by one, so that a change to our own code does not rebuild them."""
    elsewhere = {file for name, files in TVM_UNITS.items() if name != unit for file in files}
    return content_key(
        _package_versions(),
        [Zig(profile).target_flags, _compile_flags(profile), TVM_UNITS[unit], _hashes("overlay")],
        [astuple(patch) for patch in patches if f"runtime/{patch.file}" not in elsewhere],
    )


@functools.cache
def _package_versions() -> list[str]:
    return [version(package) for package in ("apache-tvm", "apache-tvm-ffi", "ziglang")]


@functools.cache
def _hashes(folder: str) -> dict[str, str]:
    files = (path for path in (NATIVE / folder).rglob("*") if path.is_file())
    return {str(path.relative_to(NATIVE)): sha256(path) for path in files}


def _build(profile: Profile, patches: Sequence[Patch], scratch: Path) -> Path:
    zig = Zig(profile)
    tree = stage_sources(scratch, patches)
    cached = {
        source: cache_path("objects", _unit_key(profile, patches, unit), f"{unit}.o")
        for unit, source in tree.tvm_units.items()
    }
    missing = [source for source, path in cached.items() if not path.is_file()]
    fresh = {source: scratch / f"{source.stem}.o" for source in missing + tree.own_files}
    commands = [_warm_up_libraries(zig, scratch)]
    commands += [_compile(zig, tree, source, output) for source, output in fresh.items()]
    objects = cached | {source: fresh[source] for source in tree.own_files}
    agent = scratch / AGENT_NAME
    link = zig.cxx("linking the agent", [*_LINK_FLAGS, *objects.values(), "-o", agent])
    description = f"Building the runtime for {profile.name} (first time only)"
    with progress.step(description, len(commands) + 1) as advance:
        run_commands(commands, advance)
        for source in missing:
            cached[source].parent.mkdir(parents=True, exist_ok=True)
            fresh[source].replace(cached[source])
        run_commands([link], advance)
    check_built_for(agent, profile)
    return agent


def _compile(zig: Zig, tree: SourceTree, source: Path, output: Path) -> Command:
    flags = _compile_flags(zig.profile)
    flags += OWN_CODE_WARNINGS if source in tree.own_files else ["-w"]
    # Error messages quote __FILE__, which must not carry this machine's paths into the agent.
    flags += [f"-ffile-prefix-map={folder}/=" for folder in tree.include_folders]
    flags += [f"-ffile-prefix-map={source.parent}/="]
    flags += [f"-isystem{folder}" for folder in tree.include_folders]
    return zig.cxx(f"compiling {source.name}", [*flags, "-c", source, "-o", output])


def _warm_up_libraries(zig: Zig, scratch: Path) -> Command:
    """zig builds libc and libc++ at a target's first link. Start that beside the compiles."""
    source = scratch / "empty.cc"
    source.write_text("int main() {}\n")
    return zig.cxx("building libc and libc++", [*_LINK_FLAGS, source, "-o", scratch / "empty"])
