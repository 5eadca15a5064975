"""From an ONNX file to a bundle: the steps that build, verify and bench share."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import onnx

from deploykit.bundle import folder
from deploykit.bundle.folder import Bundle
from deploykit.bundle.manifest import BuildOptions, Manifest
from deploykit.compiler.codegen import write_library
from deploykit.compiler.failures import compiler_step
from deploykit.compiler.pipeline import Lowered, lower
from deploykit.errors import InputError
from deploykit.model.analysis import coarsest_floats, index_limits
from deploykit.model.params import write_params
from deploykit.model.preparation import Graph, Model, prepare_model
from deploykit.model.reference import Reference, ReferenceFailure
from deploykit.model.signature import Shapes
from deploykit.model.transform import apply_transform
from deploykit.profile.schema import Profile
from deploykit.support import progress
from deploykit.workflows.cases import Case, Inputs, answered, generated_cases, given_cases

_PACKAGES = ("deploykit", "apache-tvm", "apache-tvm-ffi", "ziglang", "onnx", "onnxruntime")


@dataclass(frozen=True)
class Compilation:
    bundle: Bundle
    lowered: Lowered
    cases: list[Case]
    """The first is the one that the bundle records."""
    notes: list[str]


def compile_model(
    path: Path, profile: Profile, options: Mapping[str, Any], inputs: Inputs | None, output: Path
) -> Compilation:
    shapes = options.get("shapes", {})
    with progress.step(f"Compiling {path.name} for {profile.name}"):
        model = prepare_model(path, shapes)
        with _naming(path):
            lowered = lower(model.graph, profile)
        manifest = _describe(model, lowered, profile, shapes)
        cases, reference, notes = _make_cases(path, manifest, inputs)
        with folder.drafting(output) as draft, _naming(path):
            write_library(lowered.module, profile, draft / folder.LIBRARY)
            with compiler_step("packing the weights"):
                write_params(
                    draft / folder.PARAMS, apply_transform(lowered.transform, model.weights)
                )
            write_params(draft / folder.TEST_INPUTS, cases[0].inputs)
            if reference:
                write_params(draft / folder.TEST_OUTPUTS, cases[0].reference)
            (draft / folder.GRAPH).write_bytes(model.graph.proto.SerializeToString())
            (draft / folder.TRANSFORM).write_bytes(lowered.transform.SerializeToString())
            manifest = folder.seal(draft, manifest.model_copy(update={"reference": reference}))
    return Compilation(Bundle(output, manifest), lowered, cases, notes)


@contextmanager
def compiled_for_now(
    path: Path, profile: Profile, options: Mapping[str, Any], inputs: Inputs | None
) -> Iterator[Compilation]:
    with tempfile.TemporaryDirectory(prefix="deploykit-") as scratch:
        yield compile_model(path, profile, options, inputs, Path(scratch) / "bundle")


def lower_again(bundle: Bundle) -> Lowered | None:
    """The bundle's scheduled IR. None without its host part, or if this release packs otherwise."""
    if not bundle.has_host_part:
        return None
    graph = Graph(onnx.load_model_from_string((bundle.path / folder.GRAPH).read_bytes()))
    lowered = lower(graph, bundle.manifest.profile)
    stored = onnx.load_model_from_string((bundle.path / folder.TRANSFORM).read_bytes())
    return lowered if lowered.transform.graph == stored.graph else None


def _describe(model: Model, lowered: Lowered, profile: Profile, shapes: Shapes) -> Manifest:
    return Manifest(
        model=model.path.name.encode(errors="replace").decode(),
        profile=profile,
        versions={package: version(package) for package in _PACKAGES},
        options=BuildOptions(shapes={name: tuple(shape) for name, shape in shapes.items()}),
        inputs=tuple(model.graph.inputs),
        outputs=tuple(lowered.outputs),
        index_limits=index_limits(model.graph),
        max_sizes=lowered.max_sizes,
        precisions=coarsest_floats(model.graph),
        kernels=tuple(lowered.kernels),
        reference=None,
    )


def _make_cases(
    path: Path, manifest: Manifest, inputs: Inputs | None
) -> tuple[list[Case], str | None, list[str]]:
    given = None if inputs is None else given_cases(inputs, manifest)
    try:
        reference = Reference(path, manifest.output_names)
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
