"""Mends object files that TVM's code generator gets wrong."""

import re
import struct
from collections.abc import Callable
from pathlib import Path

from deploykit.profile.schema import Profile
from deploykit.support.processes import run_commands
from deploykit.toolchain.zig import Zig, zig_command

_PPC_PLT_CALL = 18
_PPC_TABLE_OFFSET = 0x8000


def compile_with_widening(source: Path, profile: Profile) -> Path:
    """Compiles LLVM IR, having marked each 32-bit argument and result as extended to 64 bits.

    TVM does not, so half of such a register is left over from before. GCC's code then reads
    "0 tasks" as some other number.
    """

    def widened(line: str) -> str:
        if "@llvm." in line or not re.match(r"define |declare |\s.*\bcall ", line):
            return line
        line = re.sub(r"(?<!range)(\(|, )i32(?=[ ,)])", r"\1i32 signext", line)
        return re.sub(r"\bi32 (?=[@%][^ (,]+\()", "signext i32 ", line)

    source.write_text("\n".join(map(widened, source.read_text().splitlines())))
    # It is optimised already.
    flags = [
        *Zig(profile).target_flags,
        "-O2",
        "-g0",
        "-fPIC",
        "-w",
        "-Xclang",
        "-disable-llvm-passes",
    ]
    output = source.with_suffix(".o")
    run_commands([zig_command("compiling the model", ["cc", *flags, "-c", source, "-o", output])])
    return output


def mend_object(path: Path) -> None:
    """On 32-bit PowerPC, a call through the PLT must say where r30 points.

    TVM sets no PIC level, so LLVM points r30 into the file's own table but does not say so. Every
    call to libm then jumps astray.
    """
    set_powerpc_call_tables(path, lambda offset: offset or _PPC_TABLE_OFFSET)


def set_powerpc_call_tables(path: Path, change: Callable[[int], int]) -> None:
    """An offset of 0 says that the call needs no table, as holds at a fixed address."""
    from elftools.elf.elffile import ELFFile

    with path.open("r+b") as file:
        elf = ELFFile(file)
        for section in elf.iter_sections("SHT_RELA") if elf["e_machine"] == "EM_PPC" else ():
            for index, relocation in enumerate(list(section.iter_relocations())):
                if relocation["r_info_type"] == _PPC_PLT_CALL:
                    file.seek(section["sh_offset"] + (index + 1) * section["sh_entsize"] - 4)
                    file.write(struct.pack(">i", change(relocation["r_addend"])))
