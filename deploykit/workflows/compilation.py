"""From an ONNX file to a bundle: the steps that build, verify and bench share."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import onnx

from deploykit.bundle import folder
from deploykit.bundle.folder import Bundle
from deploykit.bundle.manifest import BuildOptions, Manifest
from deploykit.compiler.choices import Choices
from deploykit.compiler.cuda import nvrtc_folders
from deploykit.compiler.driver import Job, compile_graph
from deploykit.compiler.failures import compiler_step
from deploykit.compiler.optimisations import HIGHEST_LEVEL, disabled_passes
from deploykit.compiler.pipeline import Description
from deploykit.compiler.records import Records, current_versions, read_records
from deploykit.errors import InputError
from deploykit.model.analysis import coarsest_floats, index_limits, is_quantized
from deploykit.model.loading import load_model
from deploykit.model.params import write_params
from deploykit.model.preparation import Graph, Model, prepare_model
from deploykit.model.reference import Reference, ReferenceFailure
from deploykit.model.rounding import rounding_noise
from deploykit.model.transform import apply_transform
from deploykit.profile.schema import Profile
from deploykit.support import progress
from deploykit.workflows.cases import Case, Inputs, answered, generated_cases, given_cases

_PACKAGES = ("deploykit", "apache-tvm", "apache-tvm-ffi", "ziglang", "onnx", "onnxruntime")


@dataclass(frozen=True)
class Compilation:
    bundle: Bundle
    model: Model
    description: Description
    cases: list[Case]
    """The first is the one that the bundle records."""
    notes: list[str]


def compile_model(
    path: Path,
    profile: Profile,
    options: Mapping[str, Any],
    inputs: Inputs | None,
    output: Path,
    twin: Path | None = None,
    ir: Path | None = None,
) -> Compilation:
    """`options` are CompileOptions. The host twin's library goes to `twin`, and the IR to `ir`."""
    with (
        progress.step(f"Compiling {path.name} for {profile.name}"),
        folder.drafting(output) as draft,
    ):
        records = (
            read_records(Path(options["records"]), profile) if options.get("records") else None
        )
        model, recorded = prepared(path, options)
        recorded = recorded.model_copy(update={"choices": records.chosen if records else {}})
        job = Job(
            model.graph,
            profile,
            frozenset(recorded.disabled_passes),
            draft / folder.LIBRARY,
            twin,
            ir,
            choices_of(recorded),
        )
        with _naming(path):
            found = compile_graph(job)
            with compiler_step("packing the weights"):
                write_params(draft / folder.PARAMS, apply_transform(found.transform, model.weights))
        keys = {site.key for site in found.sites.values()}
        used = {key: choices for key, choices in recorded.choices.items() if key in keys}
        manifest = describe(model, found, profile, recorded.model_copy(update={"choices": used}))
        cases, reference, notes = _make_cases(model.source, manifest, inputs)
        notes += _coverage(records, found) if records else []
        if profile.gpu and not nvrtc_folders():
            notes.append(
                "The kernels are CUDA source, which the board compiles as it loads them. With "
                "deploykit's 'cuda' extra they are compiled here."
            )
        if reference and is_quantized(model.graph):
            source = load_model(model.source) if isinstance(model.source, Path) else model.source
            noises = rounding_noise(source, [(case.inputs, case.reference) for case in cases])
            cases = [replace(case, noise=n) for case, n in zip(cases, noises, strict=True)]
        write_params(draft / folder.TEST_INPUTS, cases[0].inputs)
        if reference:
            write_params(draft / folder.TEST_OUTPUTS, cases[0].reference)
        (draft / folder.GRAPH).write_bytes(model.graph.proto.SerializeToString())
        (draft / folder.TRANSFORM).write_bytes(found.transform.SerializeToString())
        answers = {"reference": reference, "rounding_noise": cases[0].noise}
        manifest = folder.seal(draft, manifest.model_copy(update=answers))
    return Compilation(Bundle(output, manifest), model, found, cases, notes)


def prepared(path: Path, options: Mapping[str, Any]) -> tuple[Model, BuildOptions]:
    shapes = {name: tuple(shape) for name, shape in options.get("shapes", {}).items()}
    level, names = options.get("opt_level", HIGHEST_LEVEL), options.get("disabled_passes", ())
    disabled = disabled_passes(level, [names] if isinstance(names, str) else names)
    model = prepare_model(path, shapes, options.get("params"), options.get("constants"))
    return model, BuildOptions(shapes=shapes, disabled_passes=tuple(sorted(disabled)))


def choices_of(options: BuildOptions) -> dict[str, Choices]:
    return {key: Choices(**choices) for key, choices in options.choices.items()}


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
    options: Mapping[str, Any],
    inputs: Inputs | None,
    twin: Path | None = None,
    ir: Path | None = None,
) -> Iterator[Compilation]:
    with tempfile.TemporaryDirectory(prefix="deploykit-") as scratch:
        yield compile_model(path, profile, options, inputs, Path(scratch) / "bundle", twin, ir)


def job_of(bundle: Bundle) -> Job:
    """What compiles the bundle's graph again, as it was. It needs the host part."""
    graph, manifest = Graph(bundle.read_onnx(folder.GRAPH)), bundle.manifest
    return Job(
        graph,
        manifest.profile,
        frozenset(manifest.options.disabled_passes),
        choices=choices_of(manifest.options),
    )


def packs_alike(bundle: Bundle, found: Description) -> bool:
    return found.transform.graph == bundle.read_onnx(folder.TRANSFORM).graph


def compile_twin(bundle: Bundle, twin: Path, ir: Path | None) -> Description | None:
    """None without the bundle's host part, or if this release packs weights otherwise."""
    if not bundle.has_host_part:
        return None
    with progress.step("Compiling the host twin"):
        found = compile_graph(replace(job_of(bundle), twin=twin, ir=ir))
    return found if packs_alike(bundle, found) else None


def describe(model: Model, found: Description, profile: Profile, options: BuildOptions) -> Manifest:
    return Manifest(
        model=model.path.name.encode(errors="replace").decode(),
        profile=profile,
        versions={package: version(package) for package in _PACKAGES},
        options=options,
        inputs=tuple(model.graph.inputs),
        outputs=tuple(found.outputs),
        index_limits=index_limits(model.graph),
        max_sizes=found.max_sizes,
        precisions=coarsest_floats(model.graph),
        kernels=tuple(found.kernels),
        reference=None,
    )


def _make_cases(
    source: Path | onnx.ModelProto, manifest: Manifest, inputs: Inputs | None
) -> tuple[list[Case], str | None, list[str]]:
    given = None if inputs is None else given_cases(inputs, manifest)
    try:
        reference = Reference(source, manifest.output_names)
        cases = (
            [answered(c, reference) for c in given]
            if given
            else generated_cases(manifest, reference)
        )
    except ReferenceFailure as failure:
        note = f"No reference could run the model ({failure}). Real inputs may help: use --inputs."
        return given or generated_cases(manifest, None), None, [note]
    return cases, reference.name, []


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error.message}", error.hint) from error
