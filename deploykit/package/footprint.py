"""What an exported model costs a program, found by linking one with it and one without."""

import json
from dataclasses import dataclass
from pathlib import Path

from deploykit.package.build_files import render
from deploykit.package.static_library import StaticLibrary, made_once
from deploykit.runtime.c_programs import link_c_program, link_empty_program
from deploykit.support.cache import content_key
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


def footprint_of(library: StaticLibrary, toolchain: Toolchain) -> Footprint:
    def measure(scratch: Path) -> Path:
        source, program = scratch / "least.c", scratch / "least"
        library.write_header(scratch / "include")
        render("least_program.c", source, name=library.name, plan=library.plan)
        link_c_program(toolchain, [source, library.archive], program, [scratch / "include"])
        with_model, without = _sizes(program), _sizes(link_empty_program(toolchain))
        added = [size - other for size, other in zip(with_model, without, strict=True)]
        (scratch / "added.json").write_text(json.dumps(added))
        return scratch / "added.json"

    path = library.folder / f"footprint-{content_key(library.name, toolchain.identity)}.json"
    flash_bytes, ram_bytes = json.loads(made_once(path, measure).read_text())
    return Footprint(flash_bytes, ram_bytes, library.plan.workspace_bytes)


def _sizes(program: Path) -> tuple[int, int]:
    """What is loaded from its file, and what is writable. Padding to whole pages is left out."""
    from elftools.elf.constants import SH_FLAGS
    from elftools.elf.elffile import ELFFile

    with program.open("rb") as file:
        loaded = [s for s in ELFFile(file).iter_sections() if s["sh_flags"] & SH_FLAGS.SHF_ALLOC]
    stored = sum(s["sh_size"] for s in loaded if s["sh_type"] != "SHT_NOBITS")
    is_writable = (s for s in loaded if s["sh_flags"] & SH_FLAGS.SHF_WRITE)
    return stored, sum(s["sh_size"] for s in is_writable if s.name != ".relro_padding")
