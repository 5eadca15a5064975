"""Cross-builds the runner of --aot, from native/aot: around a model, or bare."""

from collections.abc import Sequence
from pathlib import Path

from deploykit.runtime.c_programs import cached_path, compile_command, link_c_program
from deploykit.runtime.units import NATIVE, including, native_hashes
from deploykit.support.cache import ensure_cached
from deploykit.support.processes import run_commands
from deploykit.toolchain.base import Arguments, Toolchain

_ATOMICS = "loader/atomics.cc"
_SHARED = ("core/system", "core/crc32", "core/machine", "aot/rpc", "aot/machine")
_RELEASE = ("core/params", "core/comparison", "core/release", "aot/hosted_release")
_WITH_MODEL = (*_SHARED, *_RELEASE, "aot/pool", "aot/inference", "aot/runner")
_BARE = (*_SHARED, "core/sha256", "core/files", "aot/bare")


def link_runner(
    toolchain: Toolchain, model: Sequence[Path], program: Path, includes: Sequence[Path]
) -> None:
    """The files of `model` define all that native/aot/model.h declares."""

    def compile_(scratch: Path) -> Path:
        source = _unit(_WITH_MODEL, scratch / "runner.c")
        run_commands([compile_command(toolchain, source, [NATIVE], toolchain.size_flags)])
        return source.with_suffix(".o")

    place = cached_path(toolchain, "runner.o", toolchain.size_flags, _hashes())
    runner = ensure_cached(place, compile_)
    inputs = [runner, _atomics(toolchain), *model]
    link_c_program(toolchain, inputs, program, [*includes, NATIVE], unwinds=False)


def build_bare_runner(toolchain: Toolchain) -> Path:
    """With no model. It tells what a device is, and handles its files."""

    def link(scratch: Path) -> Path:
        link_c_program(toolchain, [_unit(_BARE, scratch / "bare.c")], scratch / "bare", [NATIVE])
        return scratch / "bare"

    return ensure_cached(cached_path(toolchain, "deploykit-runner", _hashes()), link)


def _atomics(toolchain: Toolchain) -> Path:
    """On ARMv5, libc's threads need them."""

    def compile_(scratch: Path) -> Path:
        flags = ["-Os", "-g0", "-fno-exceptions", "-ffunction-sections", "-c"]
        arguments: Arguments = [*flags, NATIVE / _ATOMICS, "-o", scratch / "atomics.o"]
        run_commands([toolchain.cc("compiling atomics.cc", arguments)])
        return scratch / "atomics.o"

    return ensure_cached(cached_path(toolchain, "atomics.o", native_hashes(_ATOMICS)), compile_)


def _unit(names: Sequence[str], path: Path) -> Path:
    path.write_text(including([f"{name}.c" for name in names]))
    return path


def _hashes() -> dict[str, str]:
    return native_hashes("aot/*", "core/*", "plan/cache.h")
