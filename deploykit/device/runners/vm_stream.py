"""Runs the VM step after step: state stays on the device, and a step takes two round trips."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from deploykit.data.tensors import Array, Tensors, little_endian
from deploykit.device.connection import Connection
from deploykit.device.rpc.client import CHUNK_BYTES, Request
from deploykit.device.rpc.values import DLDevice, RemoteTensor
from deploykit.device.runners.base import Program


@dataclass(frozen=True)
class VmCalls:
    set_arguments: Callable[[Iterable[RemoteTensor]], Request]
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
        indices = sorted({*self._fetched.values(), *(s.output_index for s in program.states)})
        self._get_outputs = {index: calls.get_output(index) for index in indices}
        self._inputs: dict[str, RemoteTensor] = {}
        """Those last sent, whose memory the next of the same shape reuses."""
        self._state: dict[str, RemoteTensor] = {}
        """Results of the last step, by the input that each feeds."""
        self._in_place: set[int] = set()
        """The outputs that the last step appended to where they lay."""

    def step(self, inputs: Tensors) -> dict[str, Array]:
        """If it fails, the state stays as it was."""
        client = self._client
        if not self._state:
            inputs = {**self._program.initial_state, **inputs}
        requests = [
            request for name, array in inputs.items() if (request := self._put(name, array))
        ]
        arguments = (
            self._inputs[name] if name in inputs else self._state[name]
            for name in self._program.input_names
        )
        requests += [self._calls.set_arguments(arguments), self._calls.invoke]
        results = self._results_after(requests)

        spent = [*self._state.values(), *results.values()]
        self._state = {state.input: results[state.output_index] for state in self._program.states}
        # A result may be an input itself, as in a delay line. Then that must not be written again.
        for name, tensor in list(self._inputs.items()):
            if name in self._state or any(_overlap(tensor, kept) for kept in self._state.values()):
                spent.append(self._inputs.pop(name))
        kept = {id(tensor) for tensor in self._state.values()}
        releases = {id(t): client.releasing(t) for t in spent if id(t) not in kept}
        wanted = {name: results[index] for name, index in self._fetched.items()}
        return self._fetch(wanted, list(releases.values()))

    def _results_after(self, requests: list[Request]) -> dict[int, RemoteTensor]:
        """A decoder has dozens of caches, so one that stays in place keeps its handle."""
        client, feeds, states = self._client, self._calls.feeds, self._program.states
        wanted = {i: get for i, get in self._get_outputs.items() if i not in self._in_place}
        reading = [client.reading(feeds)] if feeds else []
        replies = client.exchange([*requests, *wanted.values(), *reading])
        results = dict(zip(wanted, replies[len(requests) :], strict=False))
        if not feeds:
            return results
        flags = replies[-1][:, 1].tolist()
        stayed = {s.output_index: self._state[s.input] for s in states if flags[s.input_index]}
        if moved := sorted(self._in_place - stayed.keys()):
            results |= zip(
                moved, client.exchange([self._get_outputs[i] for i in moved]), strict=True
            )
        self._in_place = set(stayed)
        return stayed | results

    def reset(self) -> None:
        kept = {id(tensor): tensor for tensor in self._state.values()}
        self._state, self._in_place = {}, set()
        self._client.exchange([self._client.releasing(tensor) for tensor in kept.values()])

    def release(self) -> None:
        self.reset()
        self._client.exchange([self._client.releasing(t) for t in self._inputs.values()])

    def _put(self, name: str, array: Array) -> Request | None:
        """Sends an input now, or gives the request that will."""
        array, old = little_endian(array), self._inputs.get(name)
        fits = old and (old.view.shape, old.view.dtype) == (array.shape, array.dtype)
        if old and fits and _is_small(old):
            return self._client.writing(old, array)
        with self._session.transfer("Sending inputs to", array.nbytes) as advance:
            self._inputs[name] = self._client.put(array, advance, self._dl_device)
        return self._client.releasing(old) if old else None

    def _fetch(self, tensors: dict[str, RemoteTensor], then: list[Request]) -> dict[str, Array]:
        small = [name for name, tensor in tensors.items() if _is_small(tensor)]
        arrays = {}
        for name, tensor in tensors.items():
            if name not in small:
                with self._session.transfer(f"Fetching {name} from", _size(tensor)) as advance:
                    arrays[name] = self._client.get(tensor, advance)
        replies = self._client.exchange([*(self._client.reading(tensors[n]) for n in small), *then])
        arrays.update(zip(small, replies, strict=False))
        return {name: arrays[name] for name in tensors}


def _size(tensor: RemoteTensor) -> int:
    return math.prod(tensor.view.shape) * tensor.view.dtype.itemsize


def _is_small(tensor: RemoteTensor) -> bool:
    """Whether one request copies it."""
    return 0 < _size(tensor) <= CHUNK_BYTES


def _overlap(whole: RemoteTensor, part: RemoteTensor) -> bool:
    return whole.view.data <= part.view.data <= whole.view.data + _size(whole)
