"""Which sources make the agent, and how they are laid out for a build."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from deploykit.errors import ToolError
from deploykit.runtime.patches import Patch, apply_patches
from deploykit.support.packages import package_folder

NATIVE = Path(__file__).with_name("native")


def _files(folder: str, names: str) -> list[str]:
    return [f"{folder}/{name}.cc" for name in names.split()]


# Each group compiles as one unit: most of a file's time goes on the headers that they all share.
# The slowest come first, so that the cores finish together.
TVM_UNITS = {
    "vm": _files("runtime/vm", "builtin bytecode executable vm")
    + _files("runtime/memory", "memory_manager"),
    "core": _files("runtime", "cpu_device_api device_api file_utils logging module tensor timer")
    + _files("runtime", "thread_pool threading_backend workspace_pool"),
    "ffi": _files("ffi", "backtrace container custom_allocator dtype error function init_once")
    + _files("ffi", "object tensor"),
    "rpc": _files("runtime/rpc", "rpc_endpoint rpc_local_session rpc_module rpc_session"),
    "modules": _files("ffi/extra", "env_c_api env_context json_parser json_writer")
    + _files("ffi/extra", "library_module module"),
    "contrib": _files("runtime/extra/contrib", "random/random sort/sort"),
}


@dataclass(frozen=True)
class SourceTree:
    units: dict[str, Path]
    include_folders: list[Path]


def stage_sources(folder: Path, patches: Sequence[Patch]) -> SourceTree:
    """Copies the wheel's runtime sources into `folder`, completes them and patches them."""
    tvm, ffi = package_folder("tvm"), package_folder("tvm_ffi")
    if not (tvm / "src/runtime").is_dir() or not (ffi / "src/ffi").is_dir():
        raise ToolError(
            f"the TVM at {tvm} has no C++ sources", "Install the apache-tvm wheel from PyPI."
        )
    _copy_files(tvm / "src/runtime", folder / "src/runtime")
    _copy_files(NATIVE / "overlay", folder)
    apply_patches(folder / "src/runtime", patches)
    units = {name: folder / f"tvm_{name}.cc" for name in TVM_UNITS}
    for name, files in TVM_UNITS.items():
        units[name].write_text("".join(f"#include <{file}>\n" for file in files))
    includes = [folder / "include", folder / "src", folder / "3rdparty/compiler-rt"]
    includes += [tvm / "include", ffi / "include", ffi / "src", ffi / "3rdparty/dlpack/include"]
    return SourceTree(units, includes)


def _copy_files(source: Path, destination: Path) -> None:
    """Unlike copytree, leaves modes behind: the copy of a read-only install must be writable."""
    for file in source.rglob("*"):
        if file.is_file():
            copy = destination / file.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
