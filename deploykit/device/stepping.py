"""Runs a model one kernel at a time, and a kernel on its own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from deploykit.data.tensors import Array, Tensors
from deploykit.device.runners.vm import VmModel
from deploykit.device.session import LoadedModel
from deploykit.device.watching import paused_calls

Argument = Array | int
_JUNK = 85


@dataclass(frozen=True)
class Call:
    kernel: str
    arguments: Sequence[Argument]
    """Its inputs, then any sizes, then its results."""
    inputs: Tensors
    """The model's, in the run that made the call."""


def stepped(model: LoadedModel, inputs: Tensors) -> Iterator[Call]:
    """Each kernel of a real run, with its arguments as they are once it has returned."""
    for paused in paused_calls(model, inputs):
        yield Call(paused.kernel, paused.read_all(), inputs)


def replayed(model: LoadedModel, call: Call, results: int) -> Call:
    """The same call in another library. Results start as junk, so that an unwritten one shows."""
    assert isinstance(model, VmModel), "a static runner can pause, and is never replayed"
    client = model.session.client
    given = call.arguments[:-results]
    made = call.arguments[-results:]
    remote = [
        client.put(a, device=model.dl_device) if isinstance(a, np.ndarray) else a for a in given
    ]
    blanks = [client.put(np.full_like(array, _JUNK), device=model.dl_device) for array in made]
    model.call_kernel(call.kernel, [*remote, *blanks], call.inputs)
    fresh = [client.get(tensor) for tensor in blanks]
    for value in (*remote, *blanks):
        if not isinstance(value, int):
            client.release(value)
    return replace(call, arguments=[*given, *fresh])
