"""Runs samples in order on a loaded model."""

from collections.abc import Iterator

from deploykit.data.tensors import Tensors
from deploykit.device.rpc.client import CrashError, RemoteError
from deploykit.device.session import LoadedModel
from deploykit.errors import InputError
from deploykit.frontend.formats import Source
from deploykit.frontend.runner import ReferenceFailure
from deploykit.reference.streams import Stream, reference_outputs


def take_step(model: LoadedModel, stream: Stream, number: int, sample: Tensors) -> Tensors:
    """The first step is given its state, whose batch may depend on the sample's."""
    try:
        return model.step(sample if number else stream.rules.afresh(sample))
    except RemoteError as error:
        kind = CrashError if isinstance(error, CrashError) else RemoteError
        raise kind(f"{stream.name_of(number)}: {error.message}", error.hint) from error


def answers_to(stream: Stream, source: Source, names: list[str]) -> Iterator[Tensors]:
    """The reference's outputs for a user's samples, who is told of one that it refuses."""
    number = 0
    try:
        for outputs in reference_outputs(source, names, stream):
            yield outputs
            number += 1
    except ReferenceFailure as failure:
        message = f"{stream.name_of(number)}: the model cannot take these inputs: {failure}"
        raise InputError(message) from failure
