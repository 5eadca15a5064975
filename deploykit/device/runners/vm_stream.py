"""Runs the VM step after step: state stays on the device, and a step takes two round trips."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from deploykit.data.state import State
from deploykit.data.tensors import Array, Tensors, little_endian
from deploykit.device.connection import LONG_TRANSFER_BYTES, Connection
from deploykit.device.rpc.client import CHUNK_BYTES, Request
from deploykit.device.rpc.values import CPU, DLDevice, RemoteTensor, TensorView
from deploykit.device.runners.base import Program

Argument = RemoteTensor | TensorView

_ALIGNMENT = 8
# A decoder's mask grows with every token.
_SPARE_BYTES = 4096


@dataclass(frozen=True)
class VmCalls:
    set_arguments: Callable[[Iterable[Argument]], Request]
    invoke: Request
    get_output: Callable[[int], Request]
    feeds: RemoteTensor | None
    """After a run, its second column tells which inputs are caches that grew in place."""


class VmStream:
    def __init__(
        self, session: Connection, program: Program, dl_device: DLDevice, calls: VmCalls
    ) -> None:
        self._session = session
        self._client = session.client
        self._program = program
        self._dl_device = dl_device
        self._calls = calls
        self._fetched = {name: program.output_names.index(name) for name in program.step_outputs}
        self._fed_by: dict[int, list[State]] = {}
        for state in program.states:
            self._fed_by.setdefault(state.output_index, []).append(state)
        indices = {*self._fetched.values(), *self._fed_by}
        self._get_outputs = {index: calls.get_output(index) for index in indices}
        self._staging: RemoteTensor | None = None
        """Small inputs are written here, and the VM copies them. So a new shape costs no trip."""
        self._state: dict[str, RemoteTensor] = {}
        """Results of the last step, by the input that each feeds."""
        self._in_place: dict[int, int] = {}
        """The outputs that the next step should append to where they lie, and their inputs."""
        self._spent: list[RemoteTensor] = []
        """Handles to release with the next requests."""

    def step(self, inputs: Tensors) -> dict[str, Array]:
        """If it fails, the state stays as it was."""
        if not self._state:
            inputs = {**self._program.initial_state, **inputs}
        arguments, requests = self._sending({n: little_endian(a) for n, a in inputs.items()})
        arguments = self._state | arguments
        in_order = [arguments[name] for name in self._program.input_names]
        requests += [self._calls.set_arguments(in_order), self._calls.invoke]
        results = self._results_after(requests)
        self._keep_state(results)
        return self._fetch({name: results[index] for name, index in self._fetched.items()})

    def reset(self) -> None:
        self._spend(self._state.values())
        self._state, self._in_place = {}, {}
        self._client.exchange(self._releases())

    def release(self) -> None:
        self._spent += [self._staging] if self._staging else []
        self.reset()

    def _releases(self) -> list[Request]:
        spent, self._spent = self._spent, []
        return [self._client.releasing(tensor) for tensor in spent]

    def _sending(self, inputs: Tensors) -> tuple[dict[str, Argument], list[Request]]:
        """Sends the large inputs now, and gives the requests that will send the others."""
        arguments: dict[str, Argument] = {}
        offsets, size = {}, 0
        for name, array in inputs.items():
            if array.nbytes <= CHUNK_BYTES:
                offsets[name] = size
                size += array.nbytes + -array.nbytes % _ALIGNMENT
                continue
            with self._session.transfer("Sending inputs to", array.nbytes) as advance:
                arguments[name] = tensor = self._client.put(array, advance, self._dl_device)
            self._spent.append(tensor)
        address, requests = self._staging_for(size).view.data, []
        for name, offset in offsets.items():
            array = inputs[name]
            arguments[name] = view = TensorView(address, CPU, array.dtype, array.shape, offset)
            requests += self._client.writing(view, array)
        return arguments, requests

    def _staging_for(self, size: int) -> RemoteTensor:
        if not self._staging or self._staging.view.nbytes < size:
            larger = self._client.allocate([size + _SPARE_BYTES], np.dtype(np.uint8))
            self._spent += [self._staging] if self._staging else []
            self._staging = larger
        return self._staging

    def _results_after(self, requests: list[Request]) -> dict[int, RemoteTensor]:
        """A decoder has dozens of caches, so one that stays in place is not asked for."""
        client, feeds = self._client, self._calls.feeds
        wanted = sorted(self._get_outputs.keys() - self._in_place.keys())
        rows = np.zeros((len(self._program.input_names), 2), np.int64)
        reading = client.reading(feeds.view, rows) if feeds else []
        replies = client.exchange([*requests, *(self._get_outputs[i] for i in wanted), *reading])
        results = dict(zip(wanted, replies[len(requests) :], strict=False))
        stayed = rows[:, 1].tolist()
        moved = [output for output, fed in self._in_place.items() if not stayed[fed]]
        replies = client.exchange([self._get_outputs[i] for i in moved])
        return results | dict(zip(moved, replies, strict=True))

    def _keep_state(self, results: dict[int, RemoteTensor]) -> None:
        replaced = []
        for index, tensor in results.items():
            self._in_place.pop(index, None)
            if index not in self._fed_by:
                self._spent.append(tensor)
            for state in self._fed_by.get(index, ()):
                replaced += [self._state[state.input]] if state.input in self._state else []
                self._state[state.input] = tensor
                # A cache that can grow in place comes as a vector, whatever its rank.
                if self._calls.feeds and len(tensor.view.shape) != len(state.initial_shape):
                    self._in_place[index] = state.input_index
        self._spend(replaced)

    def _spend(self, tensors: Iterable[RemoteTensor]) -> None:
        """By identity, since equal handles that came in two replies are two references."""
        self._spent += {id(tensor): tensor for tensor in tensors}.values()

    def _fetch(self, tensors: dict[str, RemoteTensor]) -> dict[str, Array]:
        arrays, requests = {}, []
        for name, tensor in tensors.items():
            view = tensor.view
            if view.nbytes < LONG_TRANSFER_BYTES:
                arrays[name] = np.empty(view.shape, view.dtype)
                requests += self._client.reading(view, arrays[name])
            else:
                with self._session.transfer(f"Fetching {name} from", view.nbytes) as advance:
                    arrays[name] = self._client.get(tensor, advance)
        self._client.exchange([*requests, *self._releases()])
        return arrays
