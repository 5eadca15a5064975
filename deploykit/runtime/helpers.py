"""Small pieces of C: the helpers that are linked into every model, and plugins for QEMU."""

import platform
from collections.abc import Mapping, Sequence
from pathlib import Path

from deploykit.profile.schema import Profile
from deploykit.runtime.units import NATIVE, OWN_CODE_WARNINGS, native_hashes
from deploykit.support.cache import cache_path, content_key, ensure_cached
from deploykit.support.packages import version
from deploykit.support.processes import run_commands
from deploykit.toolchain.zig import Zig, zig_command

_FLAGS = ["-O2", "-g0", "-fPIC", *OWN_CODE_WARNINGS]
# Without the first, a loop that copies would become a call of memcpy, in memcpy too.
MEMORY_FLAGS = ["-fno-builtin", "-fno-unroll-loops", "-fno-vectorize"]


def build_helpers(profile: Profile) -> Path:
    flags = [*MEMORY_FLAGS, *_beside_kernels(profile)]
    return _compiled("kernel/helpers.c", flags, "helpers.o", included="kernel/*.c")


def compile_c(profile: Profile, source: Path, output: Path, includes: Sequence[Path]) -> None:
    folders = [f"-I{folder}" for folder in (*includes, source.parent)]
    flags = [*_FLAGS, *_beside_kernels(profile), *folders]
    run_commands([zig_command(f"compiling {source.name}", ["cc", *flags, source, "-o", output])])


def _beside_kernels(profile: Profile) -> list[str]:
    """Always by zig, whose LLVM has the same calling conventions as TVM's."""
    flags = ["-c", "-fvisibility=hidden", "-ffunction-sections", "-fno-stack-protector"]
    for flag in profile.architecture.code_generator_flags:
        flags += ["-mllvm", flag]
    return [
        *Zig(profile).target_flags,
        *flags,
        "-fno-unwind-tables",
        "-fno-asynchronous-unwind-tables",
    ]


def build_qemu_plugin(name: str, definitions: Mapping[str, object]) -> Path:
    """Compiles native/qemu/NAME.c for this machine, with those macros defined."""
    flags = ["-target", f"{platform.machine()}-linux-gnu", "-shared"]
    flags += [f"-D{macro}={value}" for macro, value in definitions.items()]
    return _compiled(f"qemu/{name}.c", flags, f"{name}.so", included="qemu/*.h")


def _compiled(source: str, flags: list[str], name: str, included: str) -> Path:
    def make(scratch: Path) -> Path:
        arguments = ["cc", *_FLAGS, *flags, str(NATIVE / source), "-o", str(scratch / name)]
        run_commands([zig_command(f"compiling {source}", arguments)])
        return scratch / name

    hashes = native_hashes(source, included)
    key = content_key(version("ziglang"), _FLAGS, flags, hashes)
    return ensure_cached(cache_path("objects", key, name), make)
