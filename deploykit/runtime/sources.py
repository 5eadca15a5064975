"""Which sources make the runtime, and how they are laid out for a build."""

import shutil
from collections.abc import Sequence
from dataclasses import astuple
from pathlib import Path

from deploykit.errors import ToolError
from deploykit.runtime.patches import Patch, apply_patches
from deploykit.runtime.units import (
    C_DIALECT,
    NATIVE,
    OWN_CODE_WARNINGS,
    Unit,
    including,
    native_hashes,
)
from deploykit.support.packages import package_folder

_FLAGS = ["-std=c++17", "-DTVM_FFI_USE_LIBBACKTRACE=0", "-DTVM_FFI_BACKTRACE_ON_SEGFAULT=0"]
# TVM forces its small functions inline, which nearly doubles the code. This disarms the attribute.
_FLAGS += ["-Dalways_inline=unused"]
# tvm/ffi/endian.h cannot detect the byte order under musl.
_FLAGS += ["-DTVM_FFI_CMAKE_LITTLE_ENDIAN=(__BYTE_ORDER__==__ORDER_LITTLE_ENDIAN__)"]
# Below -Os, each copy of a reference is several calls. zig's memset and calloc go byte by byte, and
# so are slower than the loops that they would replace.
_VM_FLAGS = ["-Os", "-fno-builtin-memset", "-fno-builtin-calloc"]
_OVERLAY = ("overlay/include/**/*.h", "overlay/src/**/*.h", "system/buffer_pool.h")
_SHARED_HEADERS = ("core/*.h", "loader/*.h", "system/*.h")

# A template that nothing instantiates is read, but no code is made of it. GCC misreads one of
# these as a template, and gets a function that nothing calls.
_SKIP_REGISTRATIONS = """\
#pragma push_macro("TVM_FFI_STATIC_INIT_BLOCK")
#undef TVM_FFI_STATIC_INIT_BLOCK
#ifdef __clang__
#define TVM_FFI_STATIC_INIT_BLOCK() template <int> void TVM_FFI_STR_CONCAT(Skipped, __COUNTER__)()
#else
#define TVM_FFI_STATIC_INIT_BLOCK() static inline void TVM_FFI_STR_CONCAT(Skipped, __COUNTER__)()
#endif
#include <{file}>
#pragma pop_macro("TVM_FFI_STATIC_INIT_BLOCK")
"""
# What these register serves only a Python in the same process.
_UNREGISTERED = {"ffi/container.cc", "ffi/function.cc", "ffi/object.cc", "ffi/extra/module.cc"}


def _files(folder: str, names: str) -> list[str]:
    return [f"{folder}/{name}.cc" for name in names.split()]


_TVM_FILES = {
    "core": [
        *_files("ffi", "backtrace container custom_allocator dtype error function init_once"),
        *_files("ffi", "object tensor extra/env_context extra/library_module extra/module"),
        *_files("runtime", "cpu_device_api device_api module tensor workspace_pool"),
        *_files("runtime", "memory/memory_manager vm/builtin vm/bytecode vm/vm"),
    ],
    # Apart, so that the tests which undo its fixes compile little.
    "executable": _files("runtime", "vm/executable"),
    "rpc": [
        *_files("runtime/rpc", "rpc_endpoint rpc_local_session rpc_module rpc_session"),
        *_files("runtime", "timer"),
    ],
    # Only stock TVM's libraries and its tuner call these.
    "contrib": _files("runtime/extra/contrib", "random/random sort/sort"),
}


def runtime_units(patches: Sequence[Patch], is_static: bool) -> list[Unit]:
    """What the agent and the SDK share, slowest first."""
    # These two give C's functions and the compiler's helpers other types, and so stay apart.
    symbols = ["loader/atomics.cc", "loader/imports.cc"]
    others = [file for file in _own_files("loader", "system") if file not in symbols]
    return [
        tvm_unit("core", patches),
        tvm_unit("executable", patches),
        _own_unit("shared", others),
        _own_unit("symbols", symbols, flags=[f"-DDEPLOYKIT_STATIC={int(is_static)}"]),
        core_unit("system", "sha256", "params"),
    ]


def tvm_unit(name: str, patches: Sequence[Patch]) -> Unit:
    files = _TVM_FILES[name]
    text = including(["type_traits", "tvm/ffi/reflection/registry.h"])
    for file in files:
        is_skipped = file in _UNREGISTERED
        text += _SKIP_REGISTRATIONS.format(file=file) if is_skipped else including([file])
    applied = [astuple(patch) for patch in patches if f"runtime/{patch.file}" in files]
    headers = [*_OVERLAY, "overlay/3rdparty/**/*.h"] if name == "contrib" else _OVERLAY
    flags = [*_FLAGS, "-w", *(_VM_FLAGS if name == "core" else [])]
    return Unit(f"tvm_{name}.cc", text, flags, [applied, native_hashes(*headers)])


def own_unit(folder: str, *folders_used: str) -> Unit:
    """All the C++ in a folder of native/. It may include the headers of those others."""
    return _own_unit(folder, _own_files(folder), [f"{f}/*.h*" for f in (folder, *folders_used)])


def core_unit(*names: str) -> Unit:
    """Those files of native/core, which is in C, and which the runner of --aot shares."""
    return c_unit(f"core_{names[0]}.c", [f"core/{name}.c" for name in names])


def c_unit(file_name: str, files: Sequence[str]) -> Unit:
    # g++ would take them for C++.
    flags = ["-xc", *C_DIALECT, *OWN_CODE_WARNINGS, "-Wno-unused-command-line-argument"]
    return Unit(file_name, including(files), flags, [native_hashes(*files, "core/*.h")])


def _own_unit(
    name: str, files: Sequence[str], headers: Sequence[str] = (), flags: Sequence[str] = ()
) -> Unit:
    hashes = native_hashes(*files, *headers, *_SHARED_HEADERS, *_OVERLAY)
    # tvm_ffi's headers count on it having been read.
    text = including(["type_traits", *files])
    return Unit(f"{name}.cc", text, [*_FLAGS, *OWN_CODE_WARNINGS, *flags], [hashes])


def _own_files(*folders: str) -> list[str]:
    return [f"{f}/{path.name}" for f in folders for path in sorted((NATIVE / f).glob("*.cc"))]


def stage_sources(folder: Path, patches: Sequence[Patch]) -> list[Path]:
    """Copies the wheel's runtime sources into `folder`, completes them and patches them.

    Returns the folders to search for included files.
    """
    tvm, ffi = package_folder("tvm"), package_folder("tvm_ffi")
    if not (tvm / "src/runtime").is_dir() or not (ffi / "src/ffi").is_dir():
        raise ToolError(
            f"the TVM at {tvm} has no C++ sources", "Install the apache-tvm wheel from PyPI."
        )
    _copy_files(tvm / "src/runtime", folder / "src/runtime")
    _copy_files(NATIVE / "overlay", folder)
    apply_patches(folder / "src/runtime", patches)
    includes = [folder / "include", folder / "src", tvm / "include", ffi / "include"]
    includes += [ffi / "src", ffi / "3rdparty/dlpack/include", folder / "3rdparty/compiler-rt"]
    return includes


def _copy_files(source: Path, destination: Path) -> None:
    """Unlike copytree, leaves modes behind: the copy of a read-only install must be writable."""
    for file in source.rglob("*"):
        if file.is_file():
            copy = destination / file.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
