"""Compiles a graph to libraries, in a process of its own."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from deploykit.compiler.choices import Choices
from deploykit.compiler.codegen import write_library
from deploykit.compiler.failures import CompilerError, guarded
from deploykit.compiler.optimisations import suspects
from deploykit.compiler.pipeline import Description, lower
from deploykit.errors import InputError
from deploykit.model.preparation import Graph
from deploykit.profile.lookup import load_profile
from deploykit.profile.schema import Profile
from deploykit.runtime.helpers import build_helpers
from deploykit.support import progress
from deploykit.support.bisection import culprits
from deploykit.toolchain.selection import select_toolchain


@dataclass(frozen=True)
class Job:
    graph: Graph
    profile: Profile
    disabled: frozenset[str]
    library: Path | None = None
    twin: Path | None = None
    """The target's own scheduled IR, compiled for this machine's CPU."""
    ir: Path | None = None
    choices: Mapping[str, Choices] = field(default_factory=dict)


def compile_graph(job: Job) -> Description:
    """If an optional pass is what fails, the error says how to do without it."""
    try:
        return attempt(job)
    except CompilerError as error:

        def compiles(disabled: frozenset[str]) -> bool:
            try:
                attempt(replace(job, disabled=job.disabled | disabled))
            except InputError:
                return False
            return True

        with progress.step("Looking for the pass that fails"):
            found = culprits(suspects(job.disabled), compiles)
        if not found:
            raise
        flags = " ".join(f"--disable-pass {name}" for name in found)
        raise CompilerError(error.message, f"It compiles with {flags}.") from error


def attempt(job: Job) -> Description:
    prepare_tools(job)
    with tempfile.TemporaryDirectory(prefix="deploykit-") as scratch:
        return guarded(lambda: compile_here(job, Path(scratch)))


def prepare_tools(job: Job) -> None:
    """Before forking, so that the forked process has nothing long to build or to leave behind."""
    for profile in [job.profile] * bool(job.library) + [load_profile("host")] * bool(job.twin):
        select_toolchain(profile)
        build_helpers(profile)


def compile_here(job: Job, scratch: Path) -> Description:
    lowered = lower(job.graph, job.profile, job.disabled, job.choices)
    if job.ir:
        job.ir.write_text(lowered.module.script(), encoding="utf-8")
    if job.library:
        write_library(lowered.module, job.profile, job.library, scratch)
    if job.twin and job.library and load_profile("host") == job.profile:
        job.twin.write_bytes(job.library.read_bytes())
    elif job.twin:
        write_library(lowered.portable_module(), load_profile("host"), job.twin, scratch)
    return lowered.description
