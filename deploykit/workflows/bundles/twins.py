"""The host twin of a bundle: its graph, compiled again for this machine."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx

from deploykit.compiler.driver import attempt
from deploykit.compiler.failures import CompilerError
from deploykit.compiler.program import Description
from deploykit.data.params import write_params
from deploykit.device.session import Program
from deploykit.errors import InputError
from deploykit.package.bundle.folder import Bundle
from deploykit.package.recompiling import (
    compile_again,
    job_of,
    same_weight_layout,
    weights_packed_by,
)
from deploykit.package.release import is_of_this_release
from deploykit.workflows.shared.programs import program_of


@dataclass(frozen=True)
class Twin:
    program: Program
    description: Description


def twin_of(bundle: Bundle, library: Path, description: Description) -> Twin:
    """For a library that reads the bundle's own packed weights."""
    program = replace(program_of(bundle), library=library, profile=None, static_library=None)
    return Twin(program, description)


def compile_twin(
    bundle: Bundle, scratch: Path, plan: Path | None = None, dump: Path | None = None
) -> Twin | None:
    """None without the host part, or if this release cannot use its graph and weights.

    The static plan, if it is wanted and missing, comes from the same lowering.
    """
    if not bundle.has_host_part:
        return None
    try:
        description = compile_again(bundle, plan, scratch / "twin.so", dump)
    except (InputError, CompilerError):
        # Another release's graph may be beyond this one, and its own code still runs.
        if plan or is_of_this_release(bundle.manifest):
            raise
        return None
    assert description
    twin = twin_of(bundle, scratch / "twin.so", description)
    if is_of_this_release(bundle.manifest) and same_weight_layout(description.transform, bundle):
        return twin
    weights = weights_packed_by(description.transform, bundle)
    if weights is None:
        return None
    write_params(params := scratch / "twin.params", weights)
    return replace(twin, program=replace(twin.program, params=params, params_hash=None))


def compile_exposed_twin(bundle: Bundle, names: Sequence[str], twin: Path) -> bool:
    """A twin with those values as further outputs. False if it cannot use the bundle's weights."""
    job = job_of(bundle)
    for position, name in enumerate(names, len(bundle.manifest.outputs)):
        job.graph.proto.graph.output.insert(position, onnx.ValueInfoProto(name=name))
    try:
        return same_weight_layout(attempt(replace(job, twin=twin)).transform, bundle)
    except (InputError, CompilerError):
        return False
