"""The table of model formats. Each loader gives an ONNX graph, and what the reference is to run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import onnx

from deploykit.data.steps import EMBEDDED_PIPELINE
from deploykit.errors import InputError
from deploykit.frontend import graphs
from deploykit.frontend.classifiers import make_outputs_tensors
from deploykit.frontend.foreign_files import refuse_foreign_file
from deploykit.frontend.loading import load_model
from deploykit.frontend.old_opsets import OLDEST_OPSET
from deploykit.frontend.overrides import Overrides, cut_at, freeze_inputs, replace_weights
from deploykit.frontend.randomness import seed_random_nodes, write_out_random_numbers
from deploykit.frontend.translated import Translated, metadata_of
from deploykit.support.files import check_readable

if TYPE_CHECKING:
    from deploykit.frontend.pipeline.composition import Pipeline
    from deploykit.frontend.pipeline.settings import PipelineFile

Source = Path | onnx.ModelProto | Translated
"""For the reference: the user's own file, or an ONNX model if that had to be changed."""


@dataclass(frozen=True)
class Loaded:
    proto: onnx.ModelProto
    source: Source
    pipeline: "Pipeline | None" = None


@dataclass(frozen=True)
class _Format:
    load: Callable[[Path, Overrides], Loaded]
    suffixes: tuple[str, ...]
    identifier: bytes | None = None
    """Bytes 4 to 8 of a FlatBuffer."""


def _load_onnx(path: Path, overrides: Overrides) -> Loaded:
    if overrides.signature is not None:
        raise InputError(f"--signature: {path} is an ONNX model, which has no signatures")
    model = load_model(path)
    had_maps = make_outputs_tensors(model)
    if overrides.params is not None:
        replace_weights(model, overrides.params)
    if overrides.constants:
        freeze_inputs(model, overrides.constants)
    if overrides.outputs:
        cut_at(model, overrides.outputs)
    was_random = seed_random_nodes(model)
    if was_random and not overrides.keeps_random_nodes:
        write_out_random_numbers(model)
    # No reference runs the oldest operator sets as they are defined.
    is_old = graphs.opsets(model).get("", OLDEST_OPSET) < OLDEST_OPSET
    is_changed = overrides.params or overrides.constants or is_old or had_maps or was_random
    return Loaded(model, model if is_changed or overrides.outputs else path)


def _load_tflite(path: Path, overrides: Overrides) -> Loaded:
    from deploykit.frontend.tflite.loader import load_tflite

    translated = load_tflite(path, overrides)
    return Loaded(translated.model, translated)


def _load_pipeline(path: Path, overrides: Overrides) -> Loaded:
    from deploykit.frontend.pipeline.settings import read_pipeline

    return _with_steps(read_pipeline(path), overrides)


def _with_steps(settings: "PipelineFile", overrides: Overrides) -> Loaded:
    from deploykit.frontend.pipeline.loader import load_pipeline

    if is_pipeline(settings.model_path):
        raise InputError(f"{settings.where('model')}: the model must be an ONNX or TFLite file")
    network = load_bare(settings.model_path, replace(overrides, outputs=settings.cut))
    translated = network.source if isinstance(network.source, Translated) else None
    return Loaded(*load_pipeline(settings, translated or network.proto, overrides.shapes))


_FORMATS: Mapping[str, _Format] = {
    "onnx": _Format(_load_onnx, (".onnx",)),
    "tflite": _Format(_load_tflite, (".tflite", ".lite"), b"TFL3"),
    "pipeline": _Format(_load_pipeline, (".yaml", ".yml")),
}


def load_bare(path: Path, overrides: Overrides) -> Loaded:
    """Without any steps that the model carries in its metadata."""
    return _format_of(path).load(path, overrides)


def load_any(path: Path, overrides: Overrides) -> Loaded:
    loaded = load_bare(path, overrides)
    if text := metadata_of(loaded.proto).get(EMBEDDED_PIPELINE):
        from deploykit.frontend.pipeline.settings import read_embedded

        return _with_steps(read_embedded(path, text), overrides)
    return loaded


def is_pipeline(path: Path) -> bool:
    return _format_of(path) is _FORMATS["pipeline"]


def is_tflite(path: Path) -> bool:
    return _format_of(path) is _FORMATS["tflite"]


def _format_of(path: Path) -> _Format:
    """A file is known by its content, or else by its name. What is neither is taken for ONNX."""
    refuse_foreign_file(path)
    check_readable(path, "model")
    with path.open("rb") as file:
        identifier = file.read(8)[4:]
    matches = [each for each in _FORMATS.values() if each.identifier == identifier]
    matches += [each for each in _FORMATS.values() if path.suffix.lower() in each.suffixes]
    return matches[0] if matches else _FORMATS["onnx"]
