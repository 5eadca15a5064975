"""Builds a bundle of another release again, from its model, with the same profile and options."""

import tempfile
from pathlib import Path

import numpy as np

from deploykit.compiler.driver import attempt
from deploykit.device.selection import DeviceRequest
from deploykit.errors import DeploykitError, InputError
from deploykit.frontend.formats import is_pipeline
from deploykit.frontend.loading import load_model, to_array
from deploykit.frontend.preparation import Graph
from deploykit.frontend.tflite.file import read_file
from deploykit.package.bundle import folder
from deploykit.package.bundle.folder import Bundle
from deploykit.package.bundle.manifest import Manifest
from deploykit.package.recompiling import job_of, same_weight_layout
from deploykit.package.release import is_of_this_release
from deploykit.support.files import check_readable
from deploykit.workflows.bundles.compilation import Compilation, compile_prepared, prepared
from deploykit.workflows.bundles.other_releases import check_if_of_another_release
from deploykit.workflows.options import CompileOptions
from deploykit.workflows.shared.cases import Case, Inputs
from deploykit.workflows.suites.recording import recorded_suite

_TFLITE_SUFFIXES = (".tflite", ".lite")


def should_upgrade(bundle: Bundle, params: Path) -> bool:
    """Whether `params` is a whole model, and the bundle's own code cannot be kept."""
    if params.is_file() and is_pipeline(params):
        return True
    if is_of_this_release(bundle.manifest) or not _is_model(params):
        return False
    if not bundle.has_host_part or Graph(bundle.read_onnx(folder.GRAPH)).translated_from:
        return True
    try:
        if not same_weight_layout(attempt(job_of(bundle)).transform, bundle):
            return True
        check_if_of_another_release(bundle, DeviceRequest())
    except DeploykitError:
        return True
    return False


def upgrade(bundle: Bundle, path: Path, inputs: Inputs | None, output: Path) -> Compilation:
    manifest = bundle.manifest
    with tempfile.TemporaryDirectory(prefix="deploykit-") as scratch:
        options: CompileOptions = {
            "shapes": manifest.options.shapes,
            "max_shapes": manifest.options.max_shapes,
            "state": manifest.options.state,
            "slide": manifest.options.slide,
            "disabled_passes": manifest.options.disabled_passes,
            "constants": _constant_files(bundle, Path(scratch)),
            "signature": _signature(path, manifest),
        }
        model, recorded = prepared(path, options)
    names = {spec.name for spec in model.graph.inputs}, set(model.graph.output_names)
    if not (set(manifest.input_names) <= names[0] and set(manifest.output_names) <= names[1]):
        raise InputError(
            f"{path}: its inputs or outputs are not those of {bundle.path}",
            f"Give the model that the bundle was built from, {manifest.model}.",
        )
    recorded = recorded.model_copy(update={"choices": manifest.options.choices})
    given = _users_cases(bundle) if inputs is None else inputs
    return compile_prepared(model, manifest.profile, recorded, given, output)


def _users_cases(bundle: Bundle) -> list[Case] | None:
    """The recorded inputs, if they came from --inputs. Generated ones are searched for again."""
    suite = recorded_suite(bundle)
    if folder.CASES not in bundle.manifest.files or suite.generated:
        return None
    return [Case(case.name.removeprefix("recorded "), case.inputs) for case in suite.cases]


def _is_model(path: Path) -> bool:
    """An ONNX file may hold weights alone."""
    check_readable(path, "file of --params")
    if path.suffix.lower() == ".onnx":
        return bool(load_model(path).graph.node)
    return path.suffix.lower() in _TFLITE_SUFFIXES


def _constant_files(bundle: Bundle, scratch: Path) -> dict[str, Path]:
    """The values that --const gave, which the bundle's graph or its source weights hold."""
    stored = {}
    if bundle.has_host_part:
        tensors = bundle.read_onnx(folder.GRAPH).graph.initializer
        stored = {tensor.name: to_array(tensor) for tensor in tensors}
    if bundle.has_source_weights:
        stored |= bundle.source_weights()
    files = {}
    for number, name in enumerate(bundle.manifest.frozen_inputs):
        if name not in stored:
            raise InputError(
                f"{bundle.path}: it does not keep the value that --const gave '{name}'",
                "Build the model itself, with the options that the bundle's manifest lists.",
            )
        files[name] = scratch / f"{number}.npy"
        np.save(files[name], stored[name])
    return files


def _signature(path: Path, manifest: Manifest) -> str | None:
    """A manifest does not name its TFLite signature, so that is told by its inputs and outputs."""
    if path.suffix.lower() not in _TFLITE_SUFFIXES:
        return None
    inputs, outputs = {*manifest.input_names, *manifest.frozen_inputs}, set(manifest.output_names)
    keys = [
        each.key
        for each in read_file(path.read_bytes()).signatures
        if set(each.inputs) == inputs and outputs <= set(each.outputs)
    ]
    if len(keys) > 1:
        raise InputError(
            f"{path}: the bundle may be of any of its signatures {', '.join(map(str, keys))}",
            "Build the model itself, with --signature.",
        )
    return keys[0] if keys else None
