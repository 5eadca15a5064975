"""The library of --aot as a shared one, which loads under any libc."""

import re
import zlib
from pathlib import Path

from deploykit.package.static_library import StaticLibrary, made_once
from deploykit.profile.schema import Profile
from deploykit.runtime.musl import shareable_helpers
from deploykit.support.processes import run_commands
from deploykit.toolchain.base import Arguments
from deploykit.toolchain.zig import Zig, zig_command


def soname_of(library: StaticLibrary) -> str:
    """A program holds the header's sizes, the workspace's too. So the version is its checksum."""
    declarations = re.sub(r"/\*.*?\*/", "", library.header, flags=re.S)
    return f"lib{library.name}.so.{zlib.crc32(declarations.encode())}"


def shared_library_of(library: StaticLibrary, profile: Profile) -> Path:
    """The compiler's helpers are inside. What it still needs of libm, the process supplies."""
    soname, zig = soname_of(library), Zig(profile)

    def link(scratch: Path) -> Path:
        inputs: Arguments = ["--whole-archive", library.archive, "--no-whole-archive"]
        if _needs_other_code(library, scratch):
            helpers = shareable_helpers(zig)
            inputs = [*inputs, helpers, f"--exclude-libs={helpers.name}"]
        arguments = [f"-soname={soname}", "-zrelro", "-znow", *inputs]
        run_commands([zig.link_library(arguments, scratch / soname)])
        return scratch / soname

    return made_once(library.folder / soname, link)


def _needs_other_code(library: StaticLibrary, scratch: Path) -> bool:
    from elftools.elf.elffile import ELFFile

    run_commands([zig_command("unpacking", ["ar", "x", "--output", scratch, library.archive])])
    with next(scratch.glob("*.o")).open("rb") as file:
        symbols = ELFFile(file).get_section_by_name(".symtab").iter_symbols()
        return any(symbol.name and symbol["st_shndx"] == "SHN_UNDEF" for symbol in symbols)
