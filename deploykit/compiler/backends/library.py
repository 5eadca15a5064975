"""From a module for TVM's VM to a shared library for one profile."""

from collections.abc import Callable, Sequence
from pathlib import Path

import tvm
from tvm import relax, tirx

from deploykit.compiler.failures import compiler_step
from deploykit.compiler.target import llvm_target
from deploykit.profile.schema import Profile
from deploykit.runtime.helpers import build_helpers
from deploykit.support.processes import run_commands
from deploykit.toolchain.checks import check_artefact
from deploykit.toolchain.object_fixes import compile_ir, kernel_format, mend_object
from deploykit.toolchain.selection import select_toolchain


def link_library(
    module: tvm.IRModule,
    profile: Profile,
    target: tvm.target.Target,
    path: Path,
    scratch: Path,
    pack_imports: Callable[..., str] | None = None,
) -> None:
    """`pack_imports` gives an object file of the code that another processor runs."""
    with compiler_step(f"generating code for {profile.name}"):
        executable = relax.build(with_a_kernel(module, profile), target, relax_pipeline=None)
    object_format = kernel_format(profile)
    link_executable(executable, object_format, profile, path, scratch, pack_imports=pack_imports)


def link_executable(
    executable: relax.VMExecutable,
    object_format: str,
    profile: Profile,
    path: Path,
    scratch: Path,
    beside: Sequence[Path] = (),
    pack_imports: Callable[..., str] | None = None,
) -> None:
    """`beside` are further object files."""
    toolchain = select_toolchain(profile)

    def link(output: str, files: list[str]) -> None:
        objects = [*beside, *(finished_object(Path(file), profile) for file in files)]
        # First, so that its definitions replace TVM's.
        run_commands([toolchain.link_library([build_helpers(profile), *objects], Path(output))])

    link.object_format = object_format  # type: ignore[attr-defined]
    with compiler_step(f"generating code for {profile.name}"):
        executable.mod.export_library(
            str(path), fcompile=link, workspace_dir=str(scratch), fpack_imports=pack_imports
        )
    check_artefact(path, toolchain)


def finished_object(file: Path, profile: Profile) -> Path:
    """From TVM's object or its LLVM IR."""
    finished = compile_ir(file, profile) if file.suffix == ".ll" else file
    mend_object(finished)
    return finished


def with_a_kernel(module: tvm.IRModule, profile: Profile) -> tvm.IRModule:
    """Given no kernel at all, as for a lone Reshape, TVM emits C source instead of an object."""
    if any(isinstance(function, tirx.PrimFunc) for function in module.functions.values()):
        return module
    module, target = module.clone(), llvm_target(profile)
    attributes = {"global_symbol": "idle", "target": target.with_host(target)}
    module["idle"] = tirx.PrimFunc([], tirx.Evaluate(0)).with_attr(attributes)
    return module
