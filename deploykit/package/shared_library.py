"""The library of --aot as a shared one, which loads under glibc and under musl."""

import re
import zlib
from pathlib import Path

from deploykit.package.static_library import StaticLibrary, made_once
from deploykit.profile.schema import Profile
from deploykit.runtime.musl import shareable_helpers
from deploykit.support.processes import run_commands
from deploykit.toolchain.base import Arguments
from deploykit.toolchain.zig import Zig, zig_command

_SYSTEM_LIBRARIES = ("libm.so.6", "libc.so.6")
"""glibc's names, which musl's loader takes to mean musl itself. lintian wants libc beside libm."""


def soname_of(library: StaticLibrary) -> str:
    """A program holds the header's sizes, the workspace's too. So the version is its checksum."""
    declarations = re.sub(r"/\*.*?\*/", "", library.header, flags=re.S)
    return f"lib{library.name}.so.{zlib.crc32(declarations.encode())}"


def shared_library_of(library: StaticLibrary, profile: Profile) -> Path:
    """The compiler's helpers are inside. It names libm only if it calls that."""
    soname, zig = soname_of(library), Zig(profile)

    def link(scratch: Path) -> Path:
        inputs: Arguments = ["--whole-archive", library.archive, "--no-whole-archive"]
        if _needs_other_code(library, scratch):
            helpers = shareable_helpers(zig)
            inputs = [*inputs, helpers, f"--exclude-libs={helpers.name}"]
        arguments, shared = [f"-soname={soname}", "-zrelro", "-znow", *inputs], scratch / soname
        run_commands([zig.link_library(arguments, shared)])
        if _has_undefined_symbols(shared, ".dynsym"):
            # The stubs are empty: the archive only tells the linker the machine.
            stubs = [scratch / name for name in _SYSTEM_LIBRARIES]
            run_commands(
                [zig.link_library([f"-soname={s.name}", library.archive], s) for s in stubs]
            )
            run_commands([zig.link_library([*arguments, "--no-as-needed", *stubs], shared)])
        return shared

    return made_once(library.folder / soname, link)


def _needs_other_code(library: StaticLibrary, scratch: Path) -> bool:
    run_commands([zig_command("unpacking", ["ar", "x", "--output", scratch, library.archive])])
    return _has_undefined_symbols(next(scratch.glob("*.o")), ".symtab")


def _has_undefined_symbols(path: Path, table: str) -> bool:
    from elftools.elf.elffile import ELFFile

    with path.open("rb") as file:
        symbols = ELFFile(file).get_section_by_name(table).iter_symbols()
        return any(symbol.name and symbol["st_shndx"] == "SHN_UNDEF" for symbol in symbols)
