"""Steps the device and the host twin together, and has each kernel judged on equal inputs."""

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from deploykit.compiler.calls import KernelCall
from deploykit.compiler.lowering.provenance import Origin
from deploykit.data.params import read_params
from deploykit.data.tensors import Array, Tensors, raw_bytes
from deploykit.device.call_order import CallOrder
from deploykit.device.session import LoadedModel
from deploykit.device.stepping import Call, replayed, stepped
from deploykit.device.watching import can_pause
from deploykit.workflows.diagnosis.setup import Setup
from deploykit.workflows.shared.programs import program_of


@dataclass(frozen=True)
class Operand:
    """An input of a kernel, as each side saw it."""

    on_device: Array
    on_host: Array
    source: str | None
    """Such as "weight 'w'". None if an earlier kernel made it."""
    intact: bool
    """Whether the device holds what it was sent, or what it computed."""


@dataclass(frozen=True)
class Step:
    position: int
    """Among the running kernels."""
    kernel: KernelCall
    origin: Origin
    operands: list[Operand]
    on_device: list[Array]
    on_host: list[Array]
    on_host_given: Callable[[Sequence[Array]], list[Array]] = field(repr=False)
    """The twin's results for other operands."""


def fingerprint(array: Array) -> bytes:
    return hashlib.sha1(raw_bytes(array), usedforsecurity=False).digest()


def steps(setup: Setup, inputs: Tensors) -> Iterator[Step]:
    """A stock server cannot pause, so there each kernel is called with the host's operands."""
    device, host = setup.device.load(program_of(setup.bundle)), setup.host.load(setup.twin)
    sources = {
        fingerprint(array): f"weight '{name.partition('#')[0]}'"
        for name, array in read_params(setup.twin.params).items()
    }
    sources |= {fingerprint(array): f"input '{name}'" for name, array in inputs.items()}
    made: dict[bytes, set[bytes]] = defaultdict(set)
    live = stepped(device, inputs) if can_pause(setup.device) else None
    running = setup.description.running
    order = CallOrder([kernel.name for kernel, _ in running])
    on_host = stepped(host, inputs)
    for call in on_host:
        position = order.next(call.kernel)
        assert position is not None
        kernel, origin = running[position]
        count = len(origin.results)
        there = next(live, None) if live else replayed(device, call, count)
        if there is None or there.kernel != call.kernel:
            # The two have taken different branches, because of what an earlier step shows.
            break
        operands = []
        for theirs, ours in zip(_tensors(there)[:-count], _tensors(call)[:-count], strict=True):
            key, found = fingerprint(ours), fingerprint(theirs)
            source = sources.get(key, None if key in made else "a constant")
            operands.append(
                Operand(theirs, ours, source, found == key or found in made.get(key, ()))
            )
        results = _tensors(there)[-count:], _tensors(call)[-count:]
        for theirs, ours in zip(*results, strict=True):
            made[fingerprint(ours)].add(fingerprint(theirs))
        yield Step(position, kernel, origin, operands, *results, _replayer(host, there, count))
    # A paused run holds its model.
    for _ in itertools.chain(on_host, live or ()):
        pass
    for model in (device, host):
        model.release()


def _tensors(call: Call) -> list[Array]:
    return [value for value in call.arguments if isinstance(value, np.ndarray)]


def _replayer(
    host: LoadedModel, call: Call, count: int
) -> Callable[[Sequence[Array]], list[Array]]:
    def results_for(operands: Sequence[Array]) -> list[Array]:
        changed = replace(call, arguments=[*operands, *call.arguments[len(operands) :]])
        return _tensors(replayed(host, changed, count))[-count:]

    return results_for
