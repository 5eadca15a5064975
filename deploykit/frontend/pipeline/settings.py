"""Reads a pipeline's settings and the files that they name, and writes them again."""

import base64
import binascii
import io
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import yaml

from deploykit.data.array_files import read_arrays
from deploykit.data.tensors import Array
from deploykit.errors import InputError, suggest
from deploykit.frontend.formats import Loaded, is_pipeline, load_bare
from deploykit.frontend.loading import load_model
from deploykit.frontend.overrides import Overrides
from deploykit.frontend.pipeline.decoders.table import DECODERS
from deploykit.frontend.pipeline.schema import FORMAT_VERSION, Link, Output, Settings
from deploykit.frontend.quantized_ends import find_ends, note_ends
from deploykit.frontend.translated import OwnRuntime, Translated
from deploykit.support.documents import Document, read_document
from deploykit.support.files import check_readable

_WHAT = "pipeline file"
_FILE_KEYS = ("through", "anchors")
_MOST_NAMES_BYTES = 4 * 2**20


@dataclass(frozen=True)
class PipelineFile:
    settings: Settings
    document: Document
    model_path: Path
    models: dict[str, onnx.ModelProto]
    """By output: the file of `through`."""
    anchors: dict[str, Array]
    links: dict[str, list[onnx.ModelProto]]
    """By input: the files of `through`, with their scales noted."""
    runtimes: dict[tuple[str, int], OwnRuntime] = field(default_factory=dict)
    """For those of the `links` that have their own, by input and position."""

    def where(self, *keys: str) -> str:
        return self.document.where(*keys)

    def values_of(self, key: str) -> list[str]:
        """Those of the model that an output reads. Empty if a decoder picks among its outputs."""
        output = self.settings.outputs[key]
        if output.values:
            return output.values
        if key in self.models:
            names = [value.name for value in real_inputs(self.models[key])]
            return names if len(names) > 1 else [key]
        return [] if output.decode and DECODERS[output.decode].pick else [key]

    @property
    def cut(self) -> list[str]:
        """The values at which the model is cut. Empty if its own outputs stay."""
        lists = [self.values_of(key) for key in self.settings.outputs]
        return list(dict.fromkeys(name for each in lists for name in each)) if all(lists) else []

    def embedded(self) -> str:
        """What `read_embedded` takes. It holds the files, and none of their paths."""
        files = {
            "through": {key: model.SerializeToString() for key, model in self.models.items()},
            "anchors": {key: _npy_bytes(array) for key, array in self.anchors.items()},
        }
        texts = {
            kind: {key: base64.b64encode(content).decode() for key, content in by_key.items()}
            for kind, by_key in files.items()
        }
        links = {
            name: [base64.b64encode(model.SerializeToString()).decode() for model in models]
            for name, models in self.links.items()
        }
        values = self._values(lambda path: Path(path).name)
        return json.dumps({"settings": values | {"model": "."}, "links": links, **texts})

    def text_for(self, model: Path, folder: Path) -> str:
        """Of a file in that folder, with the same steps around another model."""
        has_files = self.models or self.anchors or any(self.links.values())
        if has_files and self.document.path == self.model_path:
            message = f"{self.model_path}: the files of its pipeline are inside it"
            raise InputError(message, "Write an .onnx file, which holds them too.")
        values = self._values(lambda path: os.path.relpath(self.document.beside(path), folder))
        values["model"] = os.path.relpath(model, folder)
        return yaml.safe_dump(values, sort_keys=False, allow_unicode=True, default_flow_style=None)

    def _values(self, respelled: Any) -> dict[str, Any]:
        values = self.settings.model_dump(exclude_none=True)
        for output in values["outputs"].values():
            output |= {key: respelled(output[key]) for key in _FILE_KEYS if key in output}
        for each in values["inputs"].values():
            for link in each.get("through", ()):
                link["model"] = respelled(link["model"])
        return {key: value for key, value in values.items() if key != "slide" or value}


def read_pipeline(path: Path) -> PipelineFile:
    document = _read(path)
    settings = _validated(document)
    models, anchors = {}, {}
    for key, output in settings.outputs.items():
        if output.through:
            models[key] = load_model(Path(document.beside(output.through)))
        if output.anchors:
            anchors[key] = _read_anchors(Path(document.beside(output.anchors)))
        if isinstance(output.names, str):
            output.names = _read_names(Path(document.beside(output.names)))
    links, runtimes = {name: list[onnx.ModelProto]() for name in settings.sounds}, {}
    for name, each in settings.sounds.items():
        for position, link in enumerate(each.through):
            loaded = _read_link(Path(document.beside(link.model)), link)
            links[name].append(loaded.proto)
            if isinstance(loaded.source, Translated):
                runtimes[name, position] = loaded.source.runtime
    model_path = Path(document.beside(settings.model))
    return PipelineFile(settings, document, model_path, models, anchors, links, runtimes)


def _read_link(path: Path, link: Link) -> Loaded:
    if is_pipeline(path):
        raise InputError(f"{path}: a model in a chain must be an ONNX or TFLite file")
    loaded = load_bare(path, Overrides(outputs=[link.output] if link.output else []))
    model, source = loaded.proto, loaded.source
    if len(inputs := real_inputs(model)) != 1:
        raise InputError(f"{path}: a model in a chain has one input, and this has {len(inputs)}")
    if len(names := [value.name for value in model.graph.output]) != 1:
        hint = f"Choose one with 'output': {', '.join(names)}."
        raise InputError(f"{path}: it has {len(names)} outputs, and the next model takes one", hint)
    ends = source.runtime.quantized_ends if isinstance(source, Translated) else find_ends(model, {})
    note_ends(model, ends)
    return loaded


def read_embedded(path: Path, text: str) -> PipelineFile:
    """The settings that a model carries."""
    try:
        stored = json.loads(text)
        document = Document(path, dict(stored["settings"]), {}, ())
        models = {
            key: onnx.load_model_from_string(base64.b64decode(content))
            for key, content in stored["through"].items()
        }
        anchors = {
            key: np.load(io.BytesIO(base64.b64decode(content)))
            for key, content in stored["anchors"].items()
        }
        links = {
            name: [onnx.load_model_from_string(base64.b64decode(content)) for content in listed]
            for name, listed in stored.get("links", {}).items()
        }
    except (ValueError, LookupError, TypeError, AttributeError, binascii.Error) as error:
        raise InputError(f"{path}: the pipeline in its metadata is damaged: {error}") from error
    return PipelineFile(_validated(document), document, path, models, anchors, links)


def files_named_by(path: Path) -> list[Path]:
    """They are found even in a file that has some other fault."""
    document = _read(path)
    return [Path(document.beside(text)) for text in _paths_in(document.values)]


def real_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """Old files list their initializers among the inputs too."""
    stored = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in stored]


def _paths_in(values: dict[str, Any]) -> Iterator[str]:
    found = [values.get("model")]
    inputs, outputs = values.get("inputs"), values.get("outputs")
    for each in inputs.values() if isinstance(inputs, dict) else ():
        through = each.get("through") if isinstance(each, dict) else None
        for link in through if isinstance(through, list) else [through]:
            found.append(link.get("model") if isinstance(link, dict) else link)
    for output in outputs.values() if isinstance(outputs, dict) else ():
        if isinstance(output, dict):
            found += [output.get(key) for key in (*_FILE_KEYS, "names")]
            found += [text] if (text := str(output.get("decode"))).lower().endswith(".onnx") else []
    return (text for text in found if isinstance(text, str))


def _read(path: Path) -> Document:
    """Names are taken as they are spelled, where YAML would make numbers of some."""
    document = read_document(path, _WHAT)
    values = dict(document.values)
    if isinstance(listed := values.get("outputs"), list):
        values["outputs"] = {str(name): {} for name in listed}
    for section in ("inputs", "outputs"):
        entries = document.values.get(section)
        names = [keys[1] for keys in document.lines if len(keys) == 2 and keys[0] == section]
        if isinstance(entries, dict) and len(names) == len(entries):
            values[section] = dict(zip(names, entries.values(), strict=True))
    return replace(document, values=values)


def _validated(document: Document) -> Settings:
    document.check_version(FORMAT_VERSION)
    document.refuse_nulls()
    settings = document.validate(Settings)
    for key, output in settings.outputs.items():
        _check_keys(output, document, key)
    return settings


def _check_keys(output: Output, document: Document, key: str) -> None:
    """A key that its decoder would pass over is a mistake."""
    if output.decode and output.decode not in DECODERS:
        where = document.where("outputs", key, "decode")
        hint = f"{suggest(output.decode, DECODERS)} Or name an .onnx file of your own."
        raise InputError(f"{where}: there is no decoder '{output.decode}'", hint)
    known = {"decode", "through"}
    if output.decode:
        known |= {"values", "names", *DECODERS[output.decode].defaults}
    elif output.through:
        known.add("values")
    if others := sorted(output.model_fields_set - known):
        what = f"'decode: {output.decode}'" if output.decode else "an output that is not decoded"
        raise InputError(
            f"{document.where('outputs', key, others[0])}: {what} takes no '{others[0]}'",
            f"It takes {', '.join(sorted(known))}.",
        )


def _read_anchors(path: Path) -> Array:
    arrays = list(read_arrays(path, ["anchors"]).values())
    is_table = len(arrays) == 1 and arrays[0].ndim >= 2 and arrays[0].shape[-1] == 4
    if not is_table or arrays[0].dtype.kind not in "fiu" or not np.isfinite(arrays[0]).all():
        raise InputError(f"{path}: the anchors must be one array, with four numbers in each row")
    return arrays[0].reshape(-1, 4).astype(np.float32)


def _read_names(path: Path) -> list[str]:
    check_readable(path, "file of class names", _MOST_NAMES_BYTES)
    try:
        return [line.strip() for line in path.read_text("utf-8-sig").rstrip().splitlines()]
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text", "Save it as UTF-8.") from error


def _npy_bytes(array: Array) -> bytes:
    content = io.BytesIO()
    np.save(content, array)
    return content.getvalue()
