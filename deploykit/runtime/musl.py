"""A libc for a static program, of only the parts of musl that it needs.

zig would compile all of musl's 1,100 files, which takes longer than TVM's runtime does. Here the
linker is asked what is undefined, and the files that define that are compiled, until nothing is.
"""

import functools
import json
import re
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from deploykit.runtime import musl_sources
from deploykit.runtime.musl_sources import libc_folder
from deploykit.support.cache import cache_path, content_key, ensure_cached, pruning_held_off
from deploykit.support.files import sha256
from deploykit.support.packages import version
from deploykit.support.processes import Command, output_of, run_commands
from deploykit.toolchain.base import Arguments
from deploykit.toolchain.zig import Zig, zig_command

# As zig builds its own libc.
_LIBRARY_FLAGS = "-OReleaseSmall -fstrip -fno-builtin -ffunction-sections -fdata-sections"
_C_FLAGS = "-std=c99 -ffreestanding -fexcess-precision=standard -frounding-math -ffp-contract=off"
_C_FLAGS += " -fno-strict-aliasing -fasynchronous-unwind-tables -Wa,--noexecstack"
_C_FLAGS += " -D_XOPEN_SOURCE=700 -Qunused-arguments -w"
_HOT_FOLDERS = ("internal", "string")
_MUSL_ARCHITECTURES = {"armeb": "arm", "aarch64_be": "aarch64", "mipsel": "mips"}
_MUSL_ARCHITECTURES |= {"mips64el": "mips64", "powerpc64le": "powerpc64", "i686": "i386"}
_START = "../crt/crt1.c"
_UNDEFINED = re.compile(r"undefined (?:hidden |protected )?symbol: (\w+)$", re.M)


def with_libc(zig: Zig, inputs: Sequence[Path], scratch: Path) -> list[Path]:
    """All that a link with -nostdlib takes: the start-up code, `inputs`, and the libraries."""
    # Parts of the C library are written in Zig, as the compiler's helpers are.
    in_zig, helpers = _zig_library(zig, "c"), _zig_library(zig, "compiler_rt")
    parts = _Parts(zig)
    parts.compile([_START])
    objects = [parts.object_of(_START), *inputs]
    # First without the helpers, whose plain memcpy and the like would hide musl's faster ones.
    parts.complete(objects, [in_zig])
    parts.complete(objects, [in_zig, helpers])
    archive = scratch / "libc.a"
    archive.unlink(missing_ok=True)
    run_commands([zig_command("archiving libc", ["ar", "rcsD", archive, *parts.compiled()])])
    return [*objects, archive, in_zig, helpers]


class _Parts:
    """The files of musl that have been compiled for a target. They only ever grow in number."""

    def __init__(self, zig: Zig) -> None:
        self._zig = zig
        self._folder = _cached(zig, "parts").parent
        name = zig.profile.architecture.name
        self._architecture = _MUSL_ARCHITECTURES.get(name, name)
        self._definitions = _definitions(self._architecture)

    def object_of(self, file: str) -> Path:
        stem = file.removeprefix("../").rpartition(".")[0].replace("/", "-")
        return self._folder / f"{stem}.o"

    def compiled(self) -> list[Path]:
        return sorted(set(self._folder.glob("*.o")) - {self.object_of(_START)})

    def complete(self, objects: Sequence[Path], libraries: Sequence[Path]) -> None:
        """What musl does not define is left for the real link to name."""
        while True:
            linked = self.compiled()
            # Unused code counts: by it, musl replaces weak stand-ins such as the flush at exit.
            arguments: Arguments = [*objects, "--start-lib", *linked, "--end-lib", *libraries]
            flags = ["--noinhibit-exec", "--no-demangle", "--error-limit=0", "-s", "-o/dev/null"]
            command = zig_command("finding what libc must hold", ["ld.lld", *flags, *arguments])
            names = _UNDEFINED.findall(output_of(command, with_errors=True))
            files = {file for name in names for file in self._definitions.get(name, ())}
            if {self.object_of(file) for file in files} <= set(linked):
                return
            self.compile(sorted(files))

    def compile(self, files: Sequence[str]) -> None:
        missing = [file for file in files if not self.object_of(file).is_file()]
        if not missing:
            return
        # Beside the others, so that each object arrives whole.
        with pruning_held_off(), tempfile.TemporaryDirectory(".build", dir=self._folder) as name:
            folder, arguments = Path(name), [*_LIBRARY_FLAGS.split(), "-femit-bin=parts.a"]
            for file in missing:
                arguments += ["-cflags", *self._c_flags(file), "--", self._stand_in(file, folder)]
            building = ["build-lib", *self._zig.runtime_flags, "--name", "parts", *arguments]
            run_commands([_inside(folder, zig_command("compiling libc", building))])
            run_commands([_inside(folder, zig_command("unpacking libc", ["ar", "x", "parts.a"]))])
            for file in missing:
                (folder / self.object_of(file).name).replace(self.object_of(file))

    def _stand_in(self, file: str, folder: Path) -> str:
        """The name of a file with the same meaning, and which no other shares."""
        source = libc_folder() / "musl/src" / file
        name = self.object_of(file).stem + source.suffix
        text = source.read_bytes() if source.suffix == ".s" else f"#include <{file}>\n".encode()
        (folder / name).write_bytes(text)
        return name

    def _c_flags(self, file: str) -> list[str]:
        own = self._architecture
        folders = [f"musl/arch/{own}", "musl/arch/generic", "musl/src/include", "musl/src/internal"]
        headers = f"include/{self._zig.profile.architecture.zig_name or own}-linux-musl"
        folders += ["musl/include", headers, "include/generic-musl", "musl/src"]
        flags = [*_C_FLAGS.split(), *(f"-I{libc_folder() / folder}" for folder in folders)]
        flags.append("-O3" if file.startswith(_HOT_FOLDERS) else "-Os")
        return [*flags, "-DCRT"] if file == _START else flags


def shareable_helpers(zig: Zig) -> Path:
    """The compiler's helpers, for a shared library."""
    return _zig_library(zig, "compiler_rt", is_pic=True)


def _zig_library(zig: Zig, name: str, is_pic: bool = False) -> Path:
    def build(scratch: Path) -> Path:
        source = libc_folder().with_name(f"{name}.zig")
        flags = [*zig.runtime_flags, *_LIBRARY_FLAGS.split(), "-lc", "-fno-compiler-rt"]
        flags += ["-fPIC"] if is_pic else []
        command = zig_command(f"building lib{name}", ["build-lib", *flags, source])
        run_commands([_inside(scratch, command)])
        return scratch / f"lib{name}.a"

    return ensure_cached(_cached(zig, f"lib{name}{'.pic' if is_pic else ''}.a"), build)


@functools.cache
def _definitions(architecture: str) -> dict[str, list[str]]:
    def write(scratch: Path) -> Path:
        (scratch / "found").write_text(json.dumps(musl_sources.definitions(architecture)))
        return scratch / "found"

    key = content_key(version("ziglang"), architecture, sha256(Path(musl_sources.__file__)))
    path = ensure_cached(cache_path("objects", key, "musl.json"), write)
    return dict(json.loads(path.read_text()))


def _cached(zig: Zig, name: str) -> Path:
    key = content_key(zig.identity, _LIBRARY_FLAGS, _C_FLAGS)
    return cache_path("objects", f"{zig.profile.architecture.name}-{key}", name)


def _inside(folder: Path, command: Command) -> Command:
    """Its outputs, and zig's copies of them, go there. zig's parsed library is kept for the day."""
    for_the_day = command.environment["ZIG_LOCAL_CACHE_DIR"]
    caches = {"ZIG_LOCAL_CACHE_DIR": str(folder), "ZIG_GLOBAL_CACHE_DIR": for_the_day}
    return replace(command, environment={**command.environment, **caches}, folder=folder)
