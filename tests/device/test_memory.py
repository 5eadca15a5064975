"""The copies and fills that are linked into every model."""

import shutil
import subprocess
from pathlib import Path

from elftools.elf.elffile import ELFFile

from deploykit.device.emulation.qemu import find_emulator
from deploykit.profile.lookup import load_profile
from deploykit.runtime.c_programs import link_c_program
from deploykit.runtime.helpers import build_helpers
from deploykit.toolchain.selection import select_toolchain


def test_they_are_right_at_every_size_and_alignment(profile, tmp_path):
    profile = load_profile(profile)
    source = Path(shutil.copy(Path(__file__).with_name("memory.c"), tmp_path))
    helpers, program = build_helpers(profile), tmp_path / "memory"
    with helpers.open("rb") as file:
        symbols = ELFFile(file).get_section_by_name(".symtab").iter_symbols()
        defined = {symbol.name for symbol in symbols if symbol["st_shndx"] != "SHN_UNDEF"}
    assert {"memcpy", "memmove", "memset"} <= defined
    link_c_program(select_toolchain(profile), [source, helpers], program)
    command = find_emulator(profile).command([str(program)])
    assert subprocess.run(command.arguments, check=False).returncode == 0
