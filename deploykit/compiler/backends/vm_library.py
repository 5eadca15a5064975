"""From a lowered program to the libraries that TVM's VM loads: the target's, and its host twin."""

from pathlib import Path

from deploykit.compiler.backends.selection import backend_for
from deploykit.compiler.backends.vm import lower_for_vm
from deploykit.compiler.optimisations import Optimisations
from deploykit.compiler.program import LoweredProgram
from deploykit.profile.lookup import load_profile
from deploykit.profile.schema import Profile


def write_vm_libraries(
    program: LoweredProgram,
    profile: Profile,
    optimisations: Optimisations,
    scratch: Path,
    library: Path | None = None,
    twin: Path | None = None,
) -> None:
    """Writes those that are given a path. The program is left as it is."""
    if not library and not twin:
        return
    module, host = lower_for_vm(program.module, profile, optimisations), load_profile("host")
    if library:
        program.backend.write_library(module, library, scratch)
    if twin and library and host == profile:
        twin.write_bytes(library.read_bytes())
    elif twin:
        backend_for(host, optimisations).write_library(program.for_twin(module), twin, scratch)
