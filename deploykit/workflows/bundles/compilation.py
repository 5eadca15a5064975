"""From an ONNX file to a bundle: the steps that build, verify and bench share."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from deploykit.compiler.driver import Job, compile_graph
from deploykit.compiler.optimisations import HIGHEST_LEVEL, disabled_passes
from deploykit.compiler.program import Description
from deploykit.compiler.sliding.models import slid, sliding_of
from deploykit.compiler.tuning.records import Records, current_versions, read_records
from deploykit.data.aliases import by_own_name
from deploykit.data.datasets import Dataset
from deploykit.data.params import read_params, write_params
from deploykit.data.slides import parse_slides
from deploykit.device.session import Program
from deploykit.frontend import graphs
from deploykit.frontend.analysis import coarsest_floats, index_limits
from deploykit.frontend.classifiers import classes_of
from deploykit.frontend.data_dependence import DataDependence
from deploykit.frontend.preparation import Model, prepare_model
from deploykit.frontend.state_pairs import states_of, with_state
from deploykit.frontend.variables import public_inputs, public_outputs, variables_of
from deploykit.frontend.windows import with_windows
from deploykit.package.aot import StaticModel, link_library, read_plan
from deploykit.package.bounds import by_own_names, with_bounds
from deploykit.package.bundle import folder
from deploykit.package.bundle.folder import Bundle
from deploykit.package.bundle.manifest import BuildOptions, Manifest
from deploykit.package.kept_libraries import PLAN, with_static_library
from deploykit.package.recompiling import job_for, naming
from deploykit.profile.schema import Profile
from deploykit.support import progress
from deploykit.support.files import sha256
from deploykit.support.packages import source_digest, version
from deploykit.workflows.bundles.self_tests import needs_twin, with_twins_choices
from deploykit.workflows.options import CompileOptions
from deploykit.workflows.shared.cases import Case, Inputs, given_cases
from deploykit.workflows.suites.planning import plan, single_case
from deploykit.workflows.suites.recording import MOST_RECORDED, record_all, record_first
from deploykit.workflows.suites.stream_recording import record_state
from deploykit.workflows.suites.suite import InnerValue, Suite

_PACKAGES = ("deploykit", "apache-tvm", "apache-tvm-ffi", "ziglang", "onnx", "onnxruntime")


Purpose = Literal["run", "verify", "keep"]
"""To run a bundle takes one case. One that is kept must hold all that `verify` will need."""


@dataclass(frozen=True)
class Compilation:
    bundle: Bundle
    model: Model
    description: Description
    suite: Suite
    notes: list[str]

    @property
    def cases(self) -> Sequence[Case]:
        return self.suite.cases


@dataclass(frozen=True)
class Extras:
    """What the same lowering is to give, besides the bundle."""

    twin: Path | None = None
    """The host twin's library."""
    dump: Path | None = None
    """A folder for the graphs and the IR."""
    static: Path | None = None
    """A folder for the library of --aot. The bundle then has none for the VM."""


def compile_model(
    path: Path,
    profile: Profile,
    options: CompileOptions,
    inputs: Inputs | Dataset | None,
    output: Path,
    extras: Extras | None = None,
    purpose: Purpose = "keep",
) -> Compilation:
    records_path = options.get("records")
    records = read_records(Path(records_path), profile) if records_path else None
    with progress.step(f"Reading {path.name}"):
        model, recorded = prepared(path, options)
    recorded = recorded.model_copy(update={"choices": records.chosen if records else {}})
    digest = "" if options.get("params") else sha256(path)
    made = compile_prepared(model, profile, recorded, inputs, output, extras, purpose, digest)
    if records:
        made.notes.extend(_coverage(records, made.description))
    return made


def compile_prepared(
    model: Model,
    profile: Profile,
    recorded: BuildOptions,
    inputs: Inputs | Dataset | list[Case] | None,
    output: Path,
    extras: Extras | None = None,
    purpose: Purpose = "keep",
    model_sha256: str = "",
) -> Compilation:
    extras = extras or Extras()
    with (
        progress.step(f"Compiling {model.path.name} for {profile.name}"),
        folder.drafting(output) as draft,
        tempfile.TemporaryDirectory(prefix="deploykit-") as scratch,
    ):
        own_twin = Path(scratch, "twin.so") if purpose == "keep" and needs_twin(model) else None
        job = replace(
            job_for(model.graph, profile, recorded),
            library=None if extras.static else draft / folder.LIBRARY,
            plan=extras.static / PLAN if extras.static else None,
            params=draft / folder.PARAMS,
            weights=model.weights,
            twin=extras.twin or own_twin,
            dump=extras.dump,
        )
        with naming(model.path):
            found = compile_graph(job)
        keys = {site.key for site in found.sites.values()}
        used = {key: choices for key, choices in recorded.choices.items() if key in keys}
        manifest = describe(model, found, profile, recorded.model_copy(update={"choices": used}))
        manifest = manifest.model_copy(update={"model_sha256": model_sha256})
        if inputs is None or isinstance(inputs, list):
            given = inputs
        else:
            given = given_cases(inputs, manifest)
        causes = () if given else tuple(DataDependence(model.graph).causes)
        manifest = manifest.model_copy(update={"data_dependence": causes})
        if purpose == "run":
            suite = single_case(model.source, manifest, given)
        else:
            given = given[:MOST_RECORDED] if given and purpose == "keep" else given
            suite = plan(model.source, model.graph, manifest, given, inner_values(found))
        if own_twin:
            twin = scratch_program(replace(job, library=None, plan=None))
            suite = with_twins_choices(suite, model, twin)
        notes = [suite.failure] if suite.failure else []
        notes += [*sliding_of(model.graph).notes, *found.notes]
        (draft / folder.GRAPH).write_bytes(model.graph.proto.SerializeToString())
        (draft / folder.TRANSFORM).write_bytes(found.transform.SerializeToString())
        if purpose == "keep":
            write_params(draft / folder.SOURCE_WEIGHTS, model.weights)
        record = record_all if purpose == "keep" else record_first
        manifest = record(draft, manifest, suite)
        source = model.stream_source if purpose == "keep" else None
        manifest = folder.seal(draft, record_state(draft, manifest, model.graph, suite, source))
    if purpose == "keep":
        notes += [f"The recorded cases leave this unexercised: {gap}." for gap in suite.unexercised]
    bundle = Bundle(output, manifest)
    if job.plan:
        bundle = with_static_library(bundle, job.plan.parent)
    return Compilation(bundle, model, found, suite, notes)


def inner_values(found: Description) -> list[InnerValue]:
    """The ONNX values that can be read between one kernel and the next."""
    values: dict[str, InnerValue] = {}
    for call, (_, origin) in enumerate(found.running):
        for position, held in enumerate(origin.results, -len(origin.results)):
            if held and held.spec.name not in values:
                values[held.spec.name] = InnerValue(held.spec.name, call, position, held.order)
    return list(values.values())


def prepared(path: Path, options: CompileOptions) -> tuple[Model, BuildOptions]:
    shapes = {name: tuple(shape) for name, shape in (options.get("shapes") or {}).items()}
    level = options.get("opt_level")
    names = options.get("disabled_passes") or ()
    disabled = disabled_passes(
        HIGHEST_LEVEL if level is None else level, [names] if isinstance(names, str) else names
    )
    changes = options.get("params"), options.get("constants"), options.get("signature")
    slides = parse_slides(options.get("slide") or {})
    model = slid(with_windows(prepare_model(path, shapes, *changes), slides))
    model, state = with_state(model, options.get("state") or {})
    graph = model.graph
    values = {spec.name for spec in graph.inputs}
    values |= {name for node in graphs.all_nodes(graph.proto) for name in node.output}
    inputs, bounds = [spec.name for spec in public_inputs(graph)], options.get("max_shapes") or {}
    return model, BuildOptions(
        shapes=shapes,
        max_shapes=by_own_names(bounds, inputs, graph.input_aliases, values),
        state=state,
        slide=by_own_name(slides, graph.input_aliases, "--slide"),
        disabled_passes=tuple(sorted(disabled)),
    )


def _coverage(records: Records, found: Description) -> list[str]:
    entries = [records.sites.get(site.key) for site in found.sites.values()]
    tuned = sum(bool(entry and entry.choices) for entry in entries)
    tried = sum(bool(entry and entry.trials and not entry.choices) for entry in entries)
    notes = [
        f"Of {len(entries)} layers that can be tuned, the records improve {tuned}, keep the "
        "default "
        f"for {tried}, and do not cover {len(entries) - tuned - tried}."
    ]
    if records.unfinished:
        notes.append(
            "The last 'tune' was cut short, so its trials are not in use. Run it again, however "
            "briefly."
        )
    if records.versions != current_versions():
        made_by = ", ".join(f"{name} {number}" for name, number in records.versions.items())
        notes.append(
            f"The records are from {made_by}. They still apply, but may no longer be best."
        )
    return notes


@contextmanager
def temporary_bundle(
    path: Path,
    profile: Profile,
    options: CompileOptions,
    inputs: Inputs | Dataset | None,
    twin: Path | None = None,
    dump: Path | None = None,
    purpose: Purpose = "run",
    aot: bool = False,
) -> Iterator[Compilation]:
    if aot:
        profile.require_own_runtime("--aot")
    with tempfile.TemporaryDirectory(prefix="deploykit-") as name:
        scratch = Path(name)
        extras = Extras(twin, dump, static=scratch if aot else None)
        yield compile_model(path, profile, options, inputs, scratch / "bundle", extras, purpose)


def scratch_program(job: Job) -> Program:
    """What a job wrote, to be loaded without a bundle: its plan, its library or else its twin."""
    assert job.params
    static = None
    if job.plan:
        model = StaticModel("model", job.profile, read_plan(job.plan), read_params(job.params))
        with tempfile.TemporaryDirectory(dir=job.plan.parent) as scratch:
            static = link_library(model, "model", job.plan.parent, Path(scratch))
    library = static.archive if static else job.library or job.twin
    assert library
    inputs, initial = [spec.name for spec in job.graph.inputs], variables_of(job.graph)
    outputs = public_outputs(job.graph)
    profile = None if library == job.twin else job.profile
    return Program(library, job.params, None, inputs, outputs, profile, static, (), initial)


def describe(model: Model, found: Description, profile: Profile, options: BuildOptions) -> Manifest:
    packages = (*_PACKAGES, "ai-edge-litert") if model.graph.translated_from else _PACKAGES
    variables = variables_of(model.graph)
    manifest = Manifest(
        model=model.path.name.encode(errors="replace").decode(),
        profile=profile,
        versions={package: version(package) for package in packages},
        source_digest=source_digest(),
        options=options,
        inputs=tuple(public_inputs(model.graph)),
        outputs=tuple(found.outputs[: len(public_outputs(model.graph))]),
        state=states_of(model.graph, found.outputs, options.state),
        fill_steps=sliding_of(model.graph).fill_steps,
        index_limits={
            n: limit for n, limit in index_limits(model.graph).items() if n not in variables
        },
        max_sizes=found.max_sizes,
        likely_sizes=found.likely_sizes,
        frozen_inputs=model.graph.frozen_inputs,
        input_aliases=model.graph.input_aliases,
        precisions=coarsest_floats(model.graph),
        classes=classes_of(model.graph.proto),
        steps=model.graph.steps,
        kernels=tuple(found.kernels),
        is_integer_only=found.is_integer_only,
        reference=None,
    )
    return with_bounds(manifest)
