"""The flash and RAM of each kind of export, from its example program as a user would link it."""

import ctypes
import itertools
import tempfile
from pathlib import Path

from elftools.elf.constants import P_FLAGS
from elftools.elf.elffile import ELFFile

from deploykit.data.plausibility import swapped
from deploykit.data.tensors import Tensors, raw_bytes
from deploykit.device.emulation.qemu import find_emulator
from deploykit.package import sdk
from deploykit.package.aot import write_package
from deploykit.package.build_files import render
from deploykit.package.bundle.folder import Bundle
from deploykit.package.kept_libraries import static_library_of
from deploykit.profile.host import why_host_cannot_run
from deploykit.support import progress
from deploykit.support.isolation import isolated
from deploykit.support.processes import Command, output_of, run_commands
from deploykit.toolchain.base import CLEAN_ENVIRONMENT
from deploykit.toolchain.selection import select_toolchain
from deploykit.toolchain.zig import Zig
from deploykit.workflows.inspection.results import Footprint, LiveTensor, Peak

_PAGE_BYTES = 4096
# The program's arguments and environment, and its deepest kernel's frame.
_STACK_BYTES = 4 * _PAGE_BYTES
_PR_SET_THP_DISABLE = 41


def aot_footprint(bundle: Bundle) -> tuple[Footprint, Peak]:
    """It has no heap, so its segments are all that it takes."""
    toolchain = select_toolchain(bundle.manifest.profile)
    with tempfile.TemporaryDirectory(prefix="deploykit-") as scratch:
        folder = Path(scratch, "export")
        folder.mkdir()
        library = bundle.static_library or static_library_of(bundle)
        write_package(library, bundle.manifest, toolchain, folder)
        program = _linked(folder, library.name, folder / "example/example.c")
        mapped, written = _segment_bytes(program)
        ram = mapped + written + _STACK_BYTES
        plan = library.plan
        alive = tuple(LiveTensor(name, size) for name, size in plan.peak.alive)
        peak = Peak(plan.workspace_bytes, plan.peak.nodes, alive)
        return Footprint("aot", program.stat().st_size, ram, mapped), peak


def sdk_footprint(bundle: Bundle, inputs: Tensors, timeout: float, notes: list[str]) -> Footprint:
    """Its heap depends on the run, so a program runs on one thread, here or under QEMU."""
    profile = bundle.manifest.profile
    toolchain = select_toolchain(profile)
    emulator = find_emulator(profile) if why_host_cannot_run(profile) else None
    if emulator and not toolchain.is_static and not toolchain.sysroot:
        toolchain = Zig(profile)
        notes.append(f"Profile {profile.name} has no sysroot, so the SDK was linked statically.")
    with tempfile.TemporaryDirectory(prefix="deploykit-") as scratch:
        folder, data = Path(scratch, "export"), Path(scratch, "inputs")
        sdk.write_sdk(bundle, toolchain, folder)
        example = _linked(folder, sdk.NAME, folder / "example/example.c")
        _write_probe(bundle, inputs, folder / "resident.c", data)
        probe = _linked(folder, sdk.NAME, folder / "resident.c", "-Wl,--wrap=free")
        words = [str(probe), str(folder / "bundle"), str(data)]
        command = Command(
            "running the model with the SDK",
            emulator.command(words, toolchain.sysroot).arguments if emulator else words,
        )
        with progress.step("Measuring the SDK's memory"):
            printed = isolated(lambda: _without_huge_pages(command, timeout))
        written, mapped = map(int, printed.split())
        files = [example, *(bundle.path / name for name in bundle.device_files)]
        return Footprint("sdk", sum(f.stat().st_size for f in files), mapped + written, mapped)


def _linked(export: Path, name: str, source: Path, *flags: str) -> Path:
    """Stripped, with the export's own compiler and the flags that it gives pkg-config."""
    package = (export / f"lib/pkgconfig/{name}.pc").read_text().splitlines()
    libraries = next(line for line in package if line.startswith("Libs:")).split()[1:]
    needed = [word for word in libraries if "$" not in word]
    program = source.with_suffix("")
    words = ["-Os", "-s", f"-I{export}/include", str(source), f"-L{export}/lib", *needed, *flags]
    arguments = [str(export / "bin/cc"), *words, "-Wl,--gc-sections", "-o", str(program)]
    with progress.step(f"Linking {source.name} with lib{name}.a"):
        run_commands([Command(f"linking {source.name}", arguments, CLEAN_ENVIRONMENT, export)])
    return program


def _segment_bytes(program: Path) -> tuple[int, int]:
    """Of the read-only ones and of the writable ones, in whole pages."""
    read_only = writable = 0
    with program.open("rb") as file:
        for segment in ELFFile(file).iter_segments("PT_LOAD"):
            span = segment["p_vaddr"] % _PAGE_BYTES + segment["p_memsz"]
            size = -(-span // _PAGE_BYTES) * _PAGE_BYTES
            if segment["p_flags"] & P_FLAGS.PF_W:
                writable += size
            else:
                read_only += size
    return read_only, writable


def _write_probe(bundle: Bundle, inputs: Tensors, source: Path, data: Path) -> None:
    manifest = bundle.manifest
    is_big_endian = manifest.profile.architecture.byte_order == "big"
    with data.open("wb") as file:
        for array in inputs.values():
            file.write(raw_bytes(swapped(array) if is_big_endian else array))
    offsets = itertools.accumulate((array.nbytes for array in inputs.values()), initial=0)
    carried = {state.input for state in manifest.state}
    rows = [
        (name, array, offset, name in carried)
        for (name, array), offset in zip(inputs.items(), offsets, strict=False)
    ]
    # A run holds the state before it and the state after it. One that grows never settles.
    steps = 1 if any(state.grows for state in manifest.state) else 3 if carried else 2
    render("resident.c", source, inputs=rows, steps=steps)


def _without_huge_pages(command: Command, timeout: float) -> str:
    """This machine's would round each region up, as a small device's kernel does not."""
    ctypes.CDLL(None).prctl(_PR_SET_THP_DISABLE, 1, 0, 0, 0)
    return output_of(command, timeout)
