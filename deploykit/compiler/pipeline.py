"""From a prepared graph to a lowered program: graph passes, conversion, fusion and scheduling."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import tvm
import tvm_ffi
from tvm import tirx

from deploykit.compiler.backends.selection import backend_for
from deploykit.compiler.building.backend import Backend, Scheduled
from deploykit.compiler.calls import KernelCall
from deploykit.compiler.failures import compiler_step
from deploykit.compiler.graph.passes import run_passes
from deploykit.compiler.lowering import provenance
from deploykit.compiler.lowering.floats import use_of_floats
from deploykit.compiler.lowering.importer import import_graph
from deploykit.compiler.optimisations import Optimisations
from deploykit.compiler.program import Description, LoweredProgram
from deploykit.compiler.relax_passes import (
    kernels_of,
    reshapes_as_views,
    run_relax_passes,
    sizes_before_uses,
    straight_functions,
    with_kernels_apart,
    with_ordered_sizes,
    with_public_bodies,
)
from deploykit.compiler.target import llvm_target
from deploykit.compiler.tuning.choices import Choices
from deploykit.frontend import half_sums
from deploykit.frontend.preparation import Graph
from deploykit.profile.schema import Profile

_GROUP = ("CanonicalizeBindings", "DeadCodeElimination", "AnnotateTIROpPattern", "FuseOps")
# Bounds the size of one kernel's expression, and with it the time to compile a long chain.
_FUSION = {"relax.FuseOps.max_depth": 48}

# TVM's classes are abstract ones, though none has a virtual subclass. Each isinstance would run
# through Python, and in every new process search all the subclasses.
type(tvm_ffi.Object).__instancecheck__ = type.__instancecheck__  # type: ignore[assignment]


def lower(
    graph: Graph,
    profile: Profile,
    optimisations: Optimisations | None = None,
    choices: Mapping[str, Choices] | None = None,
    graph_dumps: Path | None = None,
) -> LoweredProgram:
    """`choices` are by site. The graph after each of its passes goes to `graph_dumps`."""
    optimisations = optimisations or Optimisations()
    if not half_sums.sums_in_float16(profile, graph, optimisations.disabled):
        optimisations = Optimisations(optimisations.disabled | {half_sums.PASS})
    backend = backend_for(profile, optimisations)
    rewritten = run_passes(graph.proto, graph_dumps, backend.is_integer_only, profile)
    with llvm_target(profile), tvm.transform.PassContext(opt_level=3, config=_FUSION):
        with compiler_step("importing the graph"):
            imported = import_graph(graph, rewritten, backend, choices or {})
        marked = run_relax_passes(
            with_public_bodies(imported.module), ["LegalizeOps"], optimisations
        )
        grouped = run_relax_passes(marked, _GROUP, optimisations)
        with compiler_step("the pass FuseOps"):
            grouped = sizes_before_uses(grouped)
        module = with_ordered_sizes(run_relax_passes(grouped, ["FuseTIR"], optimisations))
        module = reshapes_as_views(module, optimisations)
        merged, renamed = with_kernels_apart(module)
        module = run_relax_passes(merged, ["DeadCodeElimination"], optimisations)
        origins, views = [], []
        for function in straight_functions(module):
            calls = [
                replace(call, kernel=renamed.get((function, call.kernel), call.kernel))
                for call in provenance.kernel_calls(marked, grouped, function, imported.marks)
            ]
            origins += calls
            views += provenance.views(merged[function], module[function])
        unscheduled = kernels_of(module)
        scheduled = {name: _scheduled(name, f, backend) for name, f in unscheduled.items()}
    for name, kernel in scheduled.items():
        module[name] = kernel.function
    kernel_calls = [
        _call(origin, None if is_view else scheduled[origin.kernel])
        for origin, is_view in zip(origins, views, strict=True)
    ]
    floats = use_of_floats(marked, imported.marks, kernel_calls, graph.proto, profile)
    description = Description(
        transform=imported.transform,
        outputs=imported.outputs,
        max_sizes=imported.max_sizes,
        likely_sizes=imported.likely_sizes,
        kernels=kernel_calls,
        origins=origins,
        sites=imported.sites,
        tunable=backend.tunable,
        notes=(*imported.notes, *floats.notes),
        is_integer_only=floats.are_only_converted,
    )
    unportable = {name: f for name, f in unscheduled.items() if scheduled[name].needs_target}
    return LoweredProgram(module, description, backend, unportable, imported.size_limits)


def _scheduled(name: str, function: tirx.PrimFunc, backend: Backend) -> Scheduled:
    with compiler_step(f"the pass Schedule, on {name},"):
        return backend.schedule(function)


def _call(origin: provenance.Origin, kernel: Scheduled | None) -> KernelCall:
    if kernel is None:
        return KernelCall(name=origin.kernel, nodes=origin.nodes, schedule="view")
    return KernelCall(
        name=origin.kernel,
        nodes=origin.nodes,
        schedule=kernel.kind,
        tuned=kernel.tuned,
        work=kernel.work,
        multiplies=kernel.multiplies,
    )
