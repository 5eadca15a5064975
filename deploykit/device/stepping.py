"""Runs a model one kernel at a time, and a kernel on its own."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from deploykit.device.rpc_values import RemoteTensor
from deploykit.device.session import ENTRY, LoadedModel
from deploykit.model.tensors import Array, Tensors

Argument = Array | int


@dataclass(frozen=True)
class Call:
    kernel: str
    arguments: Sequence[Argument]
    """Its inputs, then any sizes, then its results."""


def can_step(model: LoadedModel) -> bool:
    return model.session.client.has_function("deploykit.stepper")


def stepped(model: LoadedModel, inputs: Tensors) -> Iterator[Call]:
    """Each kernel of a real run, with its arguments as they are once it has returned."""
    client = model.session.client
    model.set_instrument("deploykit.stepper")
    model.set_inputs(inputs)
    client.call("deploykit.steps.start", model.entry, ENTRY)
    while kernel := client.call("deploykit.steps.next"):
        if kernel.startswith("shape_func"):
            continue
        arguments: list[Argument] = []
        for index in itertools.count():
            if (value := client.call("deploykit.steps.argument", index)) is None:
                break
            arguments.append(client.get(value) if isinstance(value, RemoteTensor) else value)
            if isinstance(value, RemoteTensor):
                client.release(value)
        yield Call(kernel, arguments)


def replayed(model: LoadedModel, call: Call, results: int) -> Call:
    """The same call in another library. Results start as junk, so that an unwritten one shows."""
    client = model.session.client
    given, made = call.arguments[:-results], call.arguments[-results:]
    remote = [client.put(a, device=model.device) if isinstance(a, np.ndarray) else a for a in given]
    blanks = [client.put(np.full_like(array, 85), device=model.device) for array in made]
    client.call(function := client.lookup(model.library, call.kernel), *remote, *blanks)
    fresh = [client.get(tensor) for tensor in blanks]
    for value in (function, *remote, *blanks):
        if not isinstance(value, int):
            client.release(value)
    return Call(call.kernel, [*given, *fresh])
