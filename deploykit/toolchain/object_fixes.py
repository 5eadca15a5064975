"""Mends object files that TVM's code generator gets wrong."""

import re
import struct
from pathlib import Path

from deploykit.profile.cpus import enabled_features, lacks_vector_fma
from deploykit.profile.schema import Profile
from deploykit.support.processes import run_commands
from deploykit.toolchain.half_stores import with_half_stores_near
from deploykit.toolchain.narrow_lanes import with_narrow_lanes_hidden
from deploykit.toolchain.zig import Zig, zig_command

_PPC_PLT_CALL = 18
_PPC_TABLE_OFFSET = 0x8000


def kernel_format(profile: Profile) -> str:
    """What to ask TVM for: an object, or LLVM IR for `compile_ir`.

    TVM's code generator always asks for fused multiply-adds, which rules out ARMv7's unfused one.
    The separate products then spill the tile, and the inner loop is twice as long.
    """
    architecture = profile.architecture
    needs_mending = (
        architecture.widens_arguments
        or architecture.overruns_half_stores
        or architecture.misjoins_narrow_lanes
        or architecture.code_generator_flags
    )
    return "ll" if needs_mending or lacks_vector_fma(profile) else "o"


def compile_ir(source: Path, profile: Profile) -> Path:
    if profile.architecture.widens_arguments:
        source.write_text("\n".join(map(_widened, source.read_text().splitlines())))
    if profile.architecture.misjoins_narrow_lanes:
        source.write_text(with_narrow_lanes_hidden(source.read_text()))
    if profile.architecture.overruns_half_stores and "vector" in enabled_features(profile):
        source.write_text(with_half_stores_near(source.read_text()))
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
    for flag in profile.architecture.code_generator_flags:
        flags += ["-mllvm", flag]
    output = source.with_suffix(".o")
    run_commands([zig_command("compiling the model", ["cc", *flags, "-c", source, "-o", output])])
    return output


def _widened(line: str) -> str:
    """Marks each 32-bit argument and result as extended to 64 bits.

    TVM does not, so half of such a register is left over from before. GCC's code then reads
    "0 tasks" as some other number.
    """
    if "@llvm." in line or not re.match(r"define |declare |\s.*\bcall ", line):
        return line
    line = re.sub(r"(?<!range)(\(|, )i32(?=[ ,)])", r"\1i32 signext", line)
    return re.sub(r"\bi32 (?=[@%][^ (,]+\()", "signext i32 ", line)


def mend_object(path: Path) -> None:
    """On 32-bit PowerPC, a call through the PLT must say where r30 points.

    TVM sets no PIC level, so LLVM points r30 into the file's own table but does not say so. Every
    call to libm then jumps astray.
    """
    from elftools.elf.elffile import ELFFile

    with path.open("r+b") as file:
        elf = ELFFile(file)
        for section in elf.iter_sections("SHT_RELA") if elf["e_machine"] == "EM_PPC" else ():
            for index, relocation in enumerate(list(section.iter_relocations())):
                if relocation["r_info_type"] == _PPC_PLT_CALL:
                    file.seek(section["sh_offset"] + (index + 1) * section["sh_entsize"] - 4)
                    file.write(struct.pack(">i", relocation["r_addend"] or _PPC_TABLE_OFFSET))
