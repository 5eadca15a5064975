"""Loads a TFLite file, with the user's changes to it."""

from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

import numpy as np

from deploykit.data.aliases import by_own_name
from deploykit.data.tensors import DLPACK_CODES, Array, TensorSpec
from deploykit.errors import InputError, suggest
from deploykit.frontend import graphs
from deploykit.frontend.overrides import Overrides, note_frozen, read_constant
from deploykit.frontend.signature import input_specs
from deploykit.frontend.tflite.cutting import cut_at
from deploykit.frontend.tflite.file import (
    DAMAGED_HINT,
    MAX_FILE_BYTES,
    File,
    Signature,
    Tensor,
    read_file,
    unpacked,
)
from deploykit.frontend.tflite.litert import LiteRt, why_refused
from deploykit.frontend.tflite.micro import TfliteMicro, needs_micro
from deploykit.frontend.tflite.schema import packed, schema
from deploykit.frontend.tflite.stand_ins import with_stand_ins
from deploykit.frontend.tflite.translation import translate
from deploykit.frontend.translated import Translated
from deploykit.frontend.weight_files import check_weights, read_weights
from deploykit.support.files import check_readable

_DEFAULT_SIGNATURE = "serving_default"

_Item = TypeVar("_Item")


def load_tflite(path: Path, overrides: Overrides) -> Translated:
    check_readable(path, "model", MAX_FILE_BYTES)
    try:
        file = read_file(path.read_bytes())
        if overrides.params is not None:
            file = _with_weights(file, overrides.params)
        if overrides.outputs:
            file = cut_at(file, chosen_signature(file, overrides.signature), overrides.outputs)
        return _translated(file, overrides)
    except InputError as error:
        raise InputError(f"{path}: {error.message}", error.hint) from error


def _translated(file: File, overrides: Overrides) -> Translated:
    signature = chosen_signature(file, overrides.signature)
    declared = {name: graphs.value_info(_spec(name, t)) for name, t in signature.inputs.items()}
    frozen: dict[str, Array] = {}
    for name, source in _by_input(overrides.constants, signature, "--const").items():
        if name not in declared:
            raise InputError(f"--const: the model has no input '{name}'", suggest(name, declared))
        frozen[name] = read_constant(Path(source), declared.pop(name))
    inputs = input_specs(list(declared.values()), _by_input(overrides.shapes, signature, "--shape"))
    try:
        found = translate(file, signature, inputs, frozen)
    except InputError:
        raise
    except Exception as error:
        # Translators take a valid operator for granted, so they may stumble over one that is not.
        if refusal := why_refused(with_stand_ins(file)[0]):
            raise InputError(f"it is not a valid model. {refusal}", DAMAGED_HINT) from error
        raise
    note_frozen(found.model, frozen)
    content, notes = with_stand_ins(file)
    reference = TfliteMicro if needs_micro(file) else LiteRt
    runtime = reference(content, signature, frozen, found.outputs, found.results)
    runtime.notes += notes
    if others := [f"'{each.key}'" for each in file.signatures if each is not signature]:
        runtime.notes.append(
            f"The signature is '{signature.key}'. --signature also takes {', '.join(others)}."
        )
    return Translated(found.model, runtime)


def chosen_signature(file: File, key: str | None) -> Signature:
    by_key = {each.key: each for each in file.signatures if each.key is not None}
    if key is None:
        return by_key.get(_DEFAULT_SIGNATURE, file.signatures[0])
    if key not in by_key:
        hint = suggest(key, by_key) if by_key else "It has none, so leave the option out."
        raise InputError(f"--signature: the model has no signature '{key}'", hint)
    return by_key[key]


def _spec(name: str, tensor: Tensor) -> TensorSpec:
    if tensor.dtype not in DLPACK_CODES or tensor.is_packed:
        raise InputError(
            f"input '{name}' has the unsupported dtype {tensor.stored_type}",
            "Convert the model with an input of numbers, and make those in your program.",
        )
    sizes = tensor.signature or tensor.shape
    return TensorSpec(name, tensor.dtype, tuple("" if size is None else size for size in sizes))


def _by_input(given: Mapping[str, _Item], signature: Signature, option: str) -> dict[str, _Item]:
    """An input may be called by its tensor's name, too."""
    names = {tensor.name: name for name, tensor in signature.inputs.items()}
    names |= {name: name for name in signature.inputs}
    return by_own_name(given, names, option)


def _with_weights(file: File, path: Path) -> File:
    """The file with other values in its stored tensors, so that LiteRT runs those too."""
    stored = [
        (number, tensor)
        for number, subgraph in enumerate(file.subgraphs)
        for tensor in subgraph.tensors
        if tensor.data is not None
    ]
    given = read_weights(path)
    check_weights(given, {t.name: TensorSpec(t.name, t.dtype, t.shape) for _, t in stored}, path)
    model = unpacked(file.content)
    for number, tensor in stored:
        if tensor.name in given:
            record = model.subgraphs[number].tensors[tensor.index]
            if tensor.is_sparse or tensor.is_packed:
                raise InputError(f"--params: '{tensor.name}' is sparse or packed in the file")
            # Equal tensors share a buffer.
            record.buffer = len(model.buffers)
            model.buffers.append(schema().BufferT())
            model.buffers[-1].data = np.frombuffer(given[tensor.name].tobytes(), np.uint8)
    return read_file(packed(model))
