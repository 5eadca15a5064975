"""What an exported model costs a program, found by linking one with it and one without."""

from dataclasses import dataclass
from pathlib import Path

from deploykit.package.aot import StaticLibrary
from deploykit.package.build_files import render
from deploykit.runtime.c_programs import link_c_program, link_empty_program
from deploykit.toolchain.base import Toolchain


@dataclass(frozen=True)
class Footprint:
    flash_bytes: int
    """What a stripped program grows by: kernels, weights, and what they need of a static libc."""
    ram_bytes: int
    """The writable memory that it adds: the workspace, inputs, outputs and one state.

    Code and weights are not counted. They are mapped from flash, and the kernel can drop them.
    """
    workspace_bytes: int


def footprint_of(library: StaticLibrary, toolchain: Toolchain, scratch: Path) -> Footprint:
    source, program = scratch / "least.c", scratch / "least"
    render("least_program.c", source, name=library.name, plan=library.plan)
    link_c_program(toolchain, [source, library.archive], program, [library.header.parent])
    with_model, without = _sizes(program), _sizes(link_empty_program(toolchain))
    return Footprint(
        flash_bytes=with_model[0] - without[0],
        ram_bytes=with_model[1] - without[1],
        workspace_bytes=library.plan.workspace_bytes,
    )


def _sizes(program: Path) -> tuple[int, int]:
    """What is loaded from its file, and what is writable. Padding to whole pages is left out."""
    from elftools.elf.constants import SH_FLAGS
    from elftools.elf.elffile import ELFFile

    with program.open("rb") as file:
        loaded = [s for s in ELFFile(file).iter_sections() if s["sh_flags"] & SH_FLAGS.SHF_ALLOC]
    stored = sum(s["sh_size"] for s in loaded if s["sh_type"] != "SHT_NOBITS")
    is_writable = (s for s in loaded if s["sh_flags"] & SH_FLAGS.SHF_WRITE)
    return stored, sum(s["sh_size"] for s in is_writable if s.name != ".relro_padding")
