"""Compiles a bundle's graph again, and finds weights that suit the new kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import onnx

from deploykit.compiler.compiled_plan import CompiledPlan
from deploykit.compiler.driver import Job, compile_graph
from deploykit.compiler.program import Description
from deploykit.data.params import read_params
from deploykit.data.tensors import Tensors
from deploykit.errors import InputError
from deploykit.frontend.preparation import Graph
from deploykit.frontend.transform import apply_transform, packs_equally
from deploykit.package.aot import read_plan
from deploykit.package.bundle import folder
from deploykit.package.bundle.folder import Bundle
from deploykit.package.bundle.manifest import BuildOptions
from deploykit.package.release import is_of_this_release
from deploykit.package.static_library import made_once
from deploykit.profile.schema import Profile
from deploykit.support import progress


def job_for(graph: Graph, profile: Profile, options: BuildOptions) -> Job:
    return Job(
        graph,
        profile,
        frozenset(options.disabled_passes),
        choices=options.choices,
        state=options.state,
        max_shapes=options.max_shapes,
    )


def job_of(bundle: Bundle) -> Job:
    """What compiles the bundle's graph again, with its own options. It needs the host part."""
    manifest, graph = bundle.manifest, Graph(bundle.read_onnx(folder.GRAPH))
    job = job_for(graph, manifest.profile, manifest.options)
    return replace(job, max_sizes=manifest.max_sizes)


@contextmanager
def naming(model: Path) -> Iterator[None]:
    """Starts the compiler's refusals with the model or the bundle that they are about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{model}: {error.message}", error.hint) from error


def compile_again(
    bundle: Bundle, plan: Path | None = None, twin: Path | None = None, dump: Path | None = None
) -> Description | None:
    """From one lowering, the host twin and, unless it is there, the plan. None if neither is."""
    found = None

    def compile_(new_plan: Path | None) -> None:
        nonlocal found
        what = "the model ahead of time" if new_plan else "the host twin"
        with progress.step(f"Compiling {what}"), naming(bundle.path):
            found = compile_graph(replace(job_of(bundle), plan=new_plan, twin=twin, dump=dump))

    def with_plan(scratch: Path) -> Path:
        compile_(scratch / "plan")
        return scratch / "plan"

    if plan:
        made_once(plan, with_plan)
    if twin and not found:
        compile_(None)
    return found


def plan_and_weights(bundle: Bundle, plan: Path) -> tuple[CompiledPlan, Tensors]:
    compile_again(bundle, plan)
    compiled = read_plan(plan)
    weights = weights_packed_by(onnx.load_model_from_string(compiled.transform), bundle)
    if weights is None:
        raise InputError(
            f"{bundle.path} cannot be compiled with --aot: another release built it, which "
            "packed weights otherwise and did not keep their source",
            bundle.upgrade_hint,
        )
    return compiled, weights


def weights_packed_by(transform: onnx.ModelProto, bundle: Bundle) -> Tensors | None:
    """The bundle's weights, for kernels that need that transform. None if it has no such."""
    can_pack = bundle.has_source_weights
    is_repacked = can_pack and not is_of_this_release(bundle.manifest)
    if not is_repacked and same_weight_layout(transform, bundle):
        return read_params(bundle.path / folder.PARAMS)
    return apply_transform(transform, bundle.source_weights()) if can_pack else None


def same_weight_layout(transform: onnx.ModelProto, bundle: Bundle) -> bool:
    return packs_equally(transform, bundle.read_onnx(folder.TRANSFORM))
