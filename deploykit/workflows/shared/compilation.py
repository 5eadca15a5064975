"""From an ONNX file to a bundle: the steps that build, verify and bench share."""

import functools
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Literal

import onnx

from deploykit.compiler.driver import Job, attempt, compile_graph
from deploykit.compiler.failures import CompilerError
from deploykit.compiler.optimisations import HIGHEST_LEVEL, disabled_passes
from deploykit.compiler.program import Description
from deploykit.compiler.tuning.records import Records, current_versions, read_records
from deploykit.data.datasets import Dataset
from deploykit.device.session import Program
from deploykit.errors import InputError
from deploykit.frontend import graphs
from deploykit.frontend.analysis import coarsest_floats, index_limits
from deploykit.frontend.classifiers import classes_of
from deploykit.frontend.preparation import Model, prepare_model
from deploykit.frontend.state_pairs import check_names, states_of
from deploykit.frontend.transform import packs_equally
from deploykit.frontend.variables import variables_of, with_variables
from deploykit.package.bounds import by_own_names, with_bounds
from deploykit.package.bundle import folder
from deploykit.package.bundle.folder import Bundle
from deploykit.package.bundle.manifest import BuildOptions, Manifest
from deploykit.package.jobs import job_for, job_of
from deploykit.package.runners import runner_of_job
from deploykit.profile.schema import Profile
from deploykit.support import progress
from deploykit.workflows.options import CompileOptions
from deploykit.workflows.shared.cases import Case, Inputs, given_cases
from deploykit.workflows.verification.planning import plan, single_case
from deploykit.workflows.verification.recording import MOST_RECORDED, record_all, record_first
from deploykit.workflows.verification.stream_recording import record_state
from deploykit.workflows.verification.suite import InnerValue, Suite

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


def compile_model(
    path: Path,
    profile: Profile,
    options: CompileOptions,
    inputs: Inputs | Dataset | None,
    output: Path,
    twin: Path | None = None,
    dump: Path | None = None,
    purpose: Purpose = "keep",
) -> Compilation:
    """The host twin's library goes to `twin`, and the graphs and the IR into `dump`."""
    with (
        progress.step(f"Compiling {path.name} for {profile.name}"),
        folder.drafting(output) as draft,
    ):
        records_path = options.get("records")
        records = read_records(Path(records_path), profile) if records_path else None
        model, recorded = prepared(path, options)
        recorded = recorded.model_copy(update={"choices": records.chosen if records else {}})
        job = replace(
            job_for(model.graph, profile, recorded),
            library=draft / folder.LIBRARY,
            params=draft / folder.PARAMS,
            weights=model.weights,
            twin=twin,
            dump=dump,
        )
        with _naming(path):
            found = compile_graph(job)
        keys = {site.key for site in found.sites.values()}
        used = {key: choices for key, choices in recorded.choices.items() if key in keys}
        manifest = describe(model, found, profile, recorded.model_copy(update={"choices": used}))
        given = None if inputs is None else given_cases(inputs, manifest)
        if purpose == "run":
            suite = single_case(model.source, manifest, given)
        else:
            given = given[:MOST_RECORDED] if given and purpose == "keep" else given
            suite = plan(model.source, model.graph, manifest, given, inner_values(found))
        notes = [suite.failure] if suite.failure else []
        notes += _coverage(records, found) if records else []
        notes += found.notes
        (draft / folder.GRAPH).write_bytes(model.graph.proto.SerializeToString())
        (draft / folder.TRANSFORM).write_bytes(found.transform.SerializeToString())
        record = record_all if purpose == "keep" else record_first
        manifest = record(draft, manifest, suite)
        source = model.source if purpose == "keep" else None
        manifest = folder.seal(draft, record_state(draft, manifest, model.graph, suite, source))
    if purpose == "keep":
        notes += [f"The recorded cases leave this unexercised: {gap}." for gap in suite.unexercised]
    return Compilation(Bundle(output, manifest), model, found, suite, notes)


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
    model = prepare_model(path, shapes, *changes)
    aliases, given = model.graph.input_aliases, options.get("state") or {}
    state = {aliases.get(name, name): output for name, output in given.items()}
    check_names(state, [spec.name for spec in model.graph.inputs], model.graph.output_names)
    model = with_variables(model)
    graph = model.graph
    values = {spec.name for spec in graph.inputs}
    values |= {name for node in graphs.all_nodes(graph.proto) for name in node.output}
    return model, BuildOptions(
        shapes=shapes,
        max_shapes=by_own_names(options.get("max_shapes") or {}, graph.input_aliases, values),
        state=state,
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
def compiled_for_now(
    path: Path,
    profile: Profile,
    options: CompileOptions,
    inputs: Inputs | Dataset | None,
    twin: Path | None = None,
    dump: Path | None = None,
    purpose: Purpose = "run",
) -> Iterator[Compilation]:
    with tempfile.TemporaryDirectory(prefix="deploykit-") as scratch:
        output = Path(scratch) / "bundle"
        yield compile_model(path, profile, options, inputs, output, twin, dump, purpose)


def scratch_program(job: Job) -> Program:
    """What a job wrote, to be loaded without a bundle: its library or, with none, its twin."""
    library = job.library or job.twin
    assert library and job.params
    inputs = [spec.name for spec in job.graph.inputs]
    profile = job.profile if job.library else None
    static = functools.partial(runner_of_job, replace(job, weights={}))
    initial = variables_of(job.graph)
    outputs = job.graph.output_names[: -len(initial) or None]
    return Program(library, job.params, None, inputs, outputs, profile, static, (), initial)


def packs_alike(bundle: Bundle, found: Description) -> bool:
    return packs_equally(found.transform, bundle.read_onnx(folder.TRANSFORM))


def compile_twin(bundle: Bundle, twin: Path, dump: Path | None) -> Description | None:
    """None without the bundle's host part, or if this release packs weights otherwise."""
    if not bundle.has_host_part:
        return None
    with progress.step("Compiling the host twin"):
        found = compile_graph(replace(job_of(bundle), twin=twin, dump=dump))
    return found if packs_alike(bundle, found) else None


def compile_exposed_twin(bundle: Bundle, names: Sequence[str], twin: Path) -> bool:
    """A twin with those values as further outputs. False if it cannot use the bundle's weights."""
    job = job_of(bundle)
    for position, name in enumerate(names, len(bundle.manifest.outputs)):
        job.graph.proto.graph.output.insert(position, onnx.ValueInfoProto(name=name))
    try:
        return packs_alike(bundle, attempt(replace(job, twin=twin)))
    except (InputError, CompilerError):
        return False


def describe(model: Model, found: Description, profile: Profile, options: BuildOptions) -> Manifest:
    packages = (*_PACKAGES, "ai-edge-litert") if model.graph.translated_from else _PACKAGES
    # Variables come last, and are no inputs or outputs of the user's.
    variables = variables_of(model.graph)
    end = -len(variables) or None
    manifest = Manifest(
        model=model.path.name.encode(errors="replace").decode(),
        profile=profile,
        versions={package: version(package) for package in packages},
        options=options,
        inputs=tuple(model.graph.inputs[:end]),
        outputs=tuple(found.outputs[:end]),
        state=states_of(model.graph, found.outputs, options.state),
        index_limits={
            n: limit for n, limit in index_limits(model.graph).items() if n not in variables
        },
        max_sizes=found.max_sizes,
        likely_sizes=found.likely_sizes,
        frozen_inputs=model.graph.frozen_inputs,
        input_aliases=model.graph.input_aliases,
        precisions=coarsest_floats(model.graph),
        classes=classes_of(model.graph.proto),
        kernels=tuple(found.kernels),
        is_integer_only=found.is_integer_only,
        reference=None,
    )
    return with_bounds(manifest)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error.message}", error.hint) from error
