"""Compiles a graph to libraries and packs its weights, in a process of its own."""

import importlib
import pickle
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from deploykit.compiler.backends.aot.backend import Signature, compile_plan, make_plan
from deploykit.compiler.backends.aot.plan import Plan
from deploykit.compiler.backends.vm_library import write_vm_libraries
from deploykit.compiler.compiled_plan import CompiledPlan
from deploykit.compiler.failures import CompilerError, compiler_step, guarded
from deploykit.compiler.optimisations import Optimisations, suspects
from deploykit.compiler.pipeline import lower
from deploykit.compiler.program import Description, LoweredProgram
from deploykit.compiler.reproducer import write_reproducer
from deploykit.compiler.tuning.choices import Choices
from deploykit.data.params import write_params
from deploykit.data.tensors import Array
from deploykit.errors import InputError
from deploykit.frontend.preparation import Graph
from deploykit.frontend.state_pairs import states_of
from deploykit.frontend.transform import apply_transform
from deploykit.frontend.variables import public_outputs, variables_of
from deploykit.profile.lookup import load_profile
from deploykit.profile.schema import Profile
from deploykit.runtime.helpers import build_helpers
from deploykit.runtime.plan_entry import build_plan_entry
from deploykit.support import progress
from deploykit.support.bisection import culprits
from deploykit.support.packages import generator_versions, source_digest
from deploykit.toolchain.selection import select_toolchain

BISECTION_SECONDS = 60
IR = "scheduled-ir.txt"
GRAPHS = "graphs"
_IMPORTED_LATE = ("elftools.elf.elffile", "onnx.reference.ops", "tvm.contrib.tvmjs")


@dataclass(frozen=True)
class Job:
    graph: Graph
    profile: Profile
    disabled: frozenset[str]
    library: Path | None = None
    """For the VM."""
    plan: Path | None = None
    """For --aot: a pickled `CompiledPlan`."""
    twin: Path | None = None
    """The target's own scheduled IR, compiled for this machine's CPU."""
    dump: Path | None = None
    """A folder for the graph after each pass, and for the scheduled IR."""
    choices: Mapping[str, Choices] = field(default_factory=dict)
    params: Path | None = None
    """Where `weights` go, packed for this library."""
    weights: Mapping[str, Array] = field(default_factory=dict)
    state: Mapping[str, str] = field(default_factory=dict)
    """The output that feeds each input. Only a static plan needs it, or the bounds below."""
    max_shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    max_sizes: Mapping[str, int] = field(default_factory=dict)

    @property
    def optimisations(self) -> Optimisations:
        return Optimisations(self.disabled)


def compile_graph(job: Job) -> Description:
    """A fault of the compiler comes with a reproducer and, if one helps, a pass to leave out."""
    try:
        return attempt(job)
    except CompilerError as error:
        folder = write_reproducer(job.graph, job.profile, job.disabled, error.values)
        hints = [error.hint, f"A reproducer, which holds no weights, is in {folder}"]
        progress.announce(f"error: {error.message}")
        # No optional pass can be at fault in the conversion of one node.
        if not error.values and (passes := _failing_passes(job)):
            hints.append(f"It compiles with {' '.join(f'--disable-pass {n}' for n in passes)}.")
        raise CompilerError(error.message, "\n".join(filter(None, hints))) from error


def _failing_passes(job: Job) -> list[str]:
    """Those to leave out. When the time is up, more than are needed, or none."""
    deadline = time.monotonic() + BISECTION_SECONDS

    def compiles(disabled: frozenset[str]) -> bool:
        if (seconds := deadline - time.monotonic()) <= 0:
            return False
        try:
            attempt(replace(job, disabled=job.disabled | disabled), seconds)
        except (CompilerError, InputError):
            return False
        return True

    with progress.step(f"Looking for a pass to leave out, for at most {BISECTION_SECONDS} s"):
        return culprits(suspects(job.disabled), compiles)


def attempt(job: Job, seconds: float = 0) -> Description:
    prepare_tools(job)
    with tempfile.TemporaryDirectory(prefix="deploykit-") as scratch:
        return guarded(lambda: compile_here(job, Path(scratch)), seconds)


def prepare_tools(job: Job) -> None:
    """Before forking, so that the forked process has nothing long to build or to leave behind."""
    # What it imported or read itself would go with it, and be read again for each model.
    for module in _IMPORTED_LATE:
        importlib.import_module(module)
    source_digest()
    generator_versions()
    for wanted, profile in ((job.library, job.profile), (job.twin, load_profile("host"))):
        if wanted:
            select_toolchain(profile)
            build_helpers(profile)
    if job.library and not job.profile.gpu:
        build_plan_entry(job.profile)


def compile_here(job: Job, scratch: Path) -> Description:
    program = lower_job(job)
    if job.dump:
        (job.dump / IR).write_text(program.module.script(), encoding="utf-8")
    if job.plan:
        job.plan.write_bytes(pickle.dumps(_compiled_plan(program, job, scratch)))
    write_vm_libraries(
        program, job.profile, job.optimisations, scratch, library=job.library, twin=job.twin
    )
    if job.params:
        with compiler_step("packing the weights"):
            write_params(job.params, apply_transform(program.description.transform, job.weights))
    return program.description


def plan_only(job: Job) -> Plan:
    """The static plan with no code generated, which is quicker."""

    def plan() -> Plan:
        program = lower_job(job)
        with _naming_aot():
            return make_plan(program, _signature(program, job), job.profile)[0]

    return guarded(plan)


def _compiled_plan(program: LoweredProgram, job: Job, scratch: Path) -> CompiledPlan:
    with _naming_aot():
        plan, object_file = compile_plan(program, _signature(program, job), job.profile, scratch)
    return CompiledPlan(
        plan=plan,
        object_code=object_file.read_bytes(),
        kernels=tuple(program.description.kernels),
        transform=program.description.transform.SerializeToString(),
        output_names=tuple(public_outputs(job.graph)),
        variables=variables_of(job.graph),
    )


def _signature(program: LoweredProgram, job: Job) -> Signature:
    graph = job.graph
    states = states_of(graph, program.description.outputs, job.state)
    return Signature(graph.inputs, graph.output_names, states, job.max_shapes, job.max_sizes)


@contextmanager
def _naming_aot() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        message = f"it cannot be compiled with --aot: {error.message}"
        raise InputError(message, error.hint or "Leave out --aot.") from error


def lower_job(job: Job) -> LoweredProgram:
    graphs = job.dump / GRAPHS if job.dump else None
    return lower(job.graph, job.profile, job.optimisations, job.choices, graphs)
