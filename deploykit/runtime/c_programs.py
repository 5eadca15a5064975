"""Compiles and links small programs in C, which need no C++ runtime."""

from collections.abc import Sequence
from pathlib import Path

from deploykit.runtime.linking import link_executable
from deploykit.runtime.units import C_DIALECT, OWN_CODE_WARNINGS
from deploykit.support import progress
from deploykit.support.cache import cache_path, content_key, ensure_cached
from deploykit.support.processes import Command, run_commands
from deploykit.toolchain.base import Arguments, Toolchain

C_FLAGS = [*C_DIALECT, "-Os", "-g0"]
C_FLAGS += ["-ffunction-sections", "-fdata-sections", *OWN_CODE_WARNINGS]
# zig passes -fno-PIC, which clang has no use for on MIPS64.
C_FLAGS += ["-Wno-option-ignored"]


def compile_command(
    toolchain: Toolchain, source: Path, includes: Sequence[Path], flags: Sequence[str] = ()
) -> Command:
    """The object goes beside the source."""
    folders = [f"-I{folder}" for folder in includes]
    arguments: Arguments = [
        *C_FLAGS,
        *flags,
        *folders,
        "-c",
        source,
        "-o",
        source.with_suffix(".o"),
    ]
    return toolchain.cc(f"compiling {source.name}", arguments)


def link_c_program(
    toolchain: Toolchain,
    inputs: Sequence[Path],
    program: Path,
    includes: Sequence[Path] = (),
    unwinds: bool = True,
) -> None:
    """From sources, objects and archives. It is stripped, and keeps only what it uses."""
    sources = [path for path in inputs if path.suffix == ".c"]
    run_commands([compile_command(toolchain, source, includes) for source in sources])
    objects = [path.with_suffix(".o") if path in sources else path for path in inputs]
    with progress.step(f"Linking for {toolchain.profile.name}"):
        link_executable(toolchain, objects, program, is_c=True, unwinds=unwinds)


def cached_path(toolchain: Toolchain, name: str, *inputs: object) -> Path:
    key = content_key(toolchain.identity, C_FLAGS, *inputs)
    return cache_path("products", f"{toolchain.profile.architecture.name}-{key}", name)


def link_empty_program(toolchain: Toolchain) -> Path:
    def link(scratch: Path) -> Path:
        (scratch / "empty.c").write_text("int main(void) { return 0; }\n")
        link_c_program(toolchain, [scratch / "empty.c"], scratch / "empty")
        return scratch / "empty"

    return ensure_cached(cached_path(toolchain, "empty"), link)
