"""Compiles CUDA source to machine code, with the NVRTC of the 'cuda' extra or a toolkit's nvcc.

Source is never left for the board, whose TVM would compile it with --use_fast_math.
"""

import ctypes
import importlib.util
import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from deploykit.errors import InputError, ToolError
from deploykit.support.processes import Command, output_of, run_commands

_PACKAGES = ("cuda_nvrtc", "cuda_runtime", "cuda_cccl")
_STANDARD = "-std=c++17"


class Nvrtc:
    description = "the NVRTC of the 'cuda' extra"

    def __init__(self, folders: list[Path]) -> None:
        self._folders = folders
        libraries = folders[0] / "lib"
        # NVRTC looks for this one by name.
        ctypes.CDLL(str(min(libraries.glob("libnvrtc-builtins.so.*"))))
        self._library = ctypes.CDLL(str(min(libraries.glob("libnvrtc.so.*"))))

    def architectures(self) -> list[str]:
        count = ctypes.c_int()
        self._library.nvrtcGetNumSupportedArchs(ctypes.byref(count))
        numbers = (ctypes.c_int * count.value)()
        self._library.nvrtcGetSupportedArchs(numbers)
        return [f"sm_{number}" for number in numbers]

    def cubin(self, source: bytes, arch: str) -> bytes:
        nvrtc, program = self._library, ctypes.c_void_p()
        flags = [f"-arch={arch}", _STANDARD, "-default-device"]
        flags += [f"-I{folder}/include" for folder in self._folders]
        options = (ctypes.c_char_p * len(flags))(*map(os.fsencode, flags))
        nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"kernels.cu", 0, None, None)
        try:
            if nvrtc.nvrtcCompileProgram(program, len(flags), options):
                log = self._fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
                errors = [line for line in log.splitlines() if "error" in line]
                raise InputError(
                    f"NVRTC cannot compile the kernels for {arch}: {' '.join(errors[:3]) or log}"
                )
            return self._fetch(program, "CUBIN")
        finally:
            nvrtc.nvrtcDestroyProgram(ctypes.byref(program))

    def _fetch(self, program: ctypes.c_void_p, what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(self._library, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        content = ctypes.create_string_buffer(size.value)
        getattr(self._library, f"nvrtcGet{what}")(program, content)
        return content.raw


@dataclass(frozen=True)
class Nvcc:
    program: str

    @property
    def description(self) -> str:
        return self.program

    def architectures(self) -> list[str]:
        return output_of(Command("running nvcc", [self.program, "--list-gpu-code"])).split()

    def cubin(self, source: bytes, arch: str) -> bytes:
        with tempfile.TemporaryDirectory(prefix="deploykit-") as scratch:
            given, made = Path(scratch, "kernels.cu"), Path(scratch, "kernels.cubin")
            given.write_bytes(source)
            words = [self.program, "-cubin", f"-arch={arch}", _STANDARD, str(given), f"-o={made}"]
            # nvcc reads more flags from these, which may be set for another project.
            unset = dict.fromkeys(("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"))
            run_commands([Command(f"compiling the kernels for {arch}", words, unset)])
            return made.read_bytes()


def find_compiler(arch: str) -> Nvrtc | Nvcc:
    """The first that knows the architecture."""
    compilers: list[Nvrtc | Nvcc] = []
    if folders := _nvrtc_folders():
        compilers.append(Nvrtc(folders))
    if nvcc := shutil.which("nvcc"):
        compilers.append(Nvcc(nvcc))
    known = []
    for compiler in compilers:
        architectures = compiler.architectures()
        if arch in architectures:
            return compiler
        known.append(f"{compiler.description} knows {' '.join(architectures)}")
    if folders:
        raise InputError(
            f"no compiler here knows the GPU {arch}: {'; '.join(known)}",
            "Check the profile's 'arch', or put the nvcc of a toolkit that knows it on PATH.",
        )
    raise ToolError(
        "; ".join([f"kernels for {arch} need a CUDA compiler", *known]),
        "Install the 'cuda' extra, which needs no GPU: pip install '.[cuda]'",
    )


def _nvrtc_folders() -> list[Path] | None:
    """Of the packages of the 'cuda' extra, if they are installed."""
    spec = importlib.util.find_spec("nvidia")
    roots = [Path(place) for place in (spec and spec.submodule_search_locations) or ()]
    found = [
        next((root / name for root in roots if (root / name / "include").is_dir()), None)
        for name in _PACKAGES
    ]
    return [folder for folder in found if folder] if all(found) else None
