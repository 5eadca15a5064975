"""The library of `export --aot` as the runner, inside a small program of its own."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from deploykit.compiler.backends.aot.plan import Operand, Port, Status
from deploykit.data.tensors import Array, Tensors, format_shape
from deploykit.device.connection import Connection
from deploykit.device.rpc.client import RemoteError, Request
from deploykit.device.runners.base import LoadedModel, PausedCall, Program
from deploykit.device.runners.static_memory import RunnerMemory
from deploykit.device.runners.static_pausing import PausedKernel
from deploykit.errors import DeviceError, InputError
from deploykit.package.static_library import StaticRunner

_DATA, _SHAPE = False, True
_BOUND_HINT = "Raise its bound with --max-shape."


class RunnerModel(LoadedModel):
    def __init__(
        self,
        session: Connection,
        program: Program,
        runner: StaticRunner,
        threads: int,
        sending_seconds: float,
        stop: Callable[[], None],
    ) -> None:
        self.session = session
        self.weight_seconds = sending_seconds
        self.load_seconds = 0
        self.runner = runner
        self._program, self._stop = program, stop
        self._plan, self._calls = runner.frame.plan, runner.frame.plan.calls
        self._memory = RunnerMemory(session)
        ports = list(enumerate(self._plan.ports))
        self._inputs = {port.name: (i, port) for i, port in ports if port.role != "output"}
        self._outputs = {
            port.output_name or port.name: (i, port) for i, port in ports if port.role != "input"
        }
        self._restarting: list[Request] = []
        """Puts back the state that `set_inputs` gave, which every run replaces."""
        self._is_streaming = False
        self._run_function = "run"
        if (started := self._memory.call("prepare", threads)) < threads:
            raise DeviceError(f"{session.device} could start only {started} of {threads} threads")

    def release(self) -> None:
        self._stop()

    def set_inputs(self, inputs: Tensors) -> None:
        self._is_streaming = False
        states = {port.name for port in self._plan.states}
        given = {name: array for name, array in inputs.items() if name in states}
        self._restarting = [self._memory.request("reset"), *self._writing(given)] if states else []
        self._exchange(self._writing({n: a for n, a in inputs.items() if n not in states}))

    def invoke(self) -> None:
        self._run(self._restarting, [])

    def measure_run(self) -> float:
        return self._measured(1)

    def run(self, inputs: Tensors) -> dict[str, Array]:
        self.set_inputs(inputs)
        return self._outputs_after(self._restarting, self._program.output_names)

    def step(self, inputs: Tensors) -> dict[str, Array]:
        start = [] if self._is_streaming else [self._memory.request("reset")]
        outputs = self._outputs_after([*start, *self._writing(inputs)], self._program.step_outputs)
        self._is_streaming = True
        return outputs

    def reset(self) -> None:
        self._is_streaming = False

    def time(self, runs_per_sample: int, samples: int, flush_bytes: int = 0) -> list[float]:
        self.invoke()
        # A state that grows would make each run of a sample longer than the last.
        grows = any(state.grows for state in self._program.states)
        rounds, runs = (runs_per_sample, 1) if grows else (1, runs_per_sample)
        seconds = []
        for _ in range(samples):
            if flush_bytes:
                self._memory.call("flush_caches", flush_bytes)
            seconds.append(sum(self._measured(runs) for _ in range(rounds)) / runs_per_sample)
        return seconds

    def start_tracing(self) -> None:
        self._run_function = "run_traced"

    def take_trace(self) -> str:
        records = self._memory.array([self._memory.call("take_trace")], np.int64, (-1, 3)).tolist()
        words, frame = self._memory.frame(), self.runner.frame
        lines, start, spent = [], 0, 0
        for (event, _, began), (_, ended, _) in zip(records[::2], records[1::2], strict=False):
            call = self._calls[event // 2]
            start, spent = (began, 0) if call.stage == 0 else (start, spent)
            spent += ended - began
            if call.is_last:
                operands = (each for each in call.kernel.arguments if isinstance(each, Operand))
                shapes = ("".join(f"{frame.size_in(words, s)}x" for s in o.shape) for o in operands)
                lines.append(f"{call.kernel.name} {start} {start + spent} x{' x'.join(shapes)}\n")
        return "".join(lines)

    def paused_calls(self, inputs: Tensors) -> Iterator[PausedCall]:
        self.set_inputs(inputs)
        self._exchange(self._restarting)
        paused = None
        while (event := self._memory.call("step")) >= 0:
            call, has_finished = self._calls[event // 2], bool(event % 2)
            if call.stage == 0 and not has_finished:
                stages = itertools.takewhile(
                    lambda each, use=call.kernel: each.kernel is use,  # type: ignore[misc]
                    self._calls[event // 2 :],
                )
                paused = PausedKernel(self.session, self.runner.frame, list(stages))
            elif call.is_last and has_finished and paused:
                yield paused
        self._check(-1 - event)

    def _measured(self, runs: int) -> float:
        (ticks,) = self._run(self._restarting, [self._memory.request("take_measured")], runs)
        return float(ticks * self.session.unit)

    def _run(self, before: Sequence[Request], after: Sequence[Request], runs: int = 1) -> list[Any]:
        """In one round trip. Gives the replies to `after`."""
        replies = self._exchange([*before, self._memory.request(self._run_function, runs), *after])
        self._check(replies[len(before)])
        return replies[len(before) + 1 :]

    def _exchange(self, requests: Sequence[Request]) -> list[Any]:
        return self.session.client.exchange(requests)

    def _writing(self, inputs: Tensors) -> list[Request]:
        requests: list[Request] = []
        for name, array in inputs.items():
            index, port = self._inputs[name]
            _check_fits(port, array)
            # First, since the shape of a key-value cache says where its elements go.
            if port.varies:
                shape = np.array(array.shape, np.int64)
                requests += self._memory.writing(("write", index, _SHAPE), shape)
            requests += self._memory.writing(("write", index, _DATA), array)
        return requests

    def _outputs_after(self, before: Sequence[Request], names: Sequence[str]) -> dict[str, Array]:
        """Runs, and fetches those. Only those whose sizes vary take a second round trip."""
        memory, wanted = self._memory, {name: self._outputs[name] for name in names}
        shapes = {name: port.max_shape for name, (_, port) in wanted.items()}

        def reading(name: str) -> list[Request]:
            index, port = wanted[name]
            size = math.prod(shapes[name]) * np.dtype(port.dtype).itemsize
            return memory.reading(("read", index, _DATA), size)

        first = {
            name: memory.reading(("read", index, _SHAPE), 8 * len(port.max_shape))
            if port.varies
            else reading(name)
            for name, (index, port) in wanted.items()
        }
        pieces = _by_name(first, self._run(before, _joined(first)))
        varying = [name for name, (_, port) in wanted.items() if port.varies]
        shapes |= {name: tuple(memory.array(pieces[name], np.int64).tolist()) for name in varying}
        second = {name: reading(name) for name in varying}
        pieces |= _by_name(second, self._exchange(_joined(second)))
        return {
            n: memory.array(pieces[n], port.dtype, shapes[n]) for n, (_, port) in wanted.items()
        }

    def _check(self, status: int) -> None:
        """The library gives only a status, so the run is repeated to see where it ends."""
        if status == Status.OK:
            return
        event = self._memory.call("locate_failure")
        kernel = self._calls[event // 2].kernel if event >= 0 else None
        nodes = ", ".join(kernel.nodes) if kernel and kernel.nodes else "the inputs"
        failed = f"{self.session.link.peer} failed"
        if status == Status.TOO_LARGE:
            message = f"{failed}: a size after {nodes} is larger than the plan allows"
            raise RemoteError(message, _BOUND_HINT)
        if kernel and event % 2 == 0:
            raise RemoteError(f"{failed} in {nodes}: {', or '.join(kernel.checks)}")
        raise RemoteError(f"{failed}: the sizes after {nodes} do not fit the model")


def _joined(requests: dict[str, list[Request]]) -> list[Request]:
    return [request for each in requests.values() for request in each]


def _by_name(requests: dict[str, list[Request]], replies: Sequence[Any]) -> dict[str, list[Any]]:
    rest = iter(replies)
    return {name: list(itertools.islice(rest, len(each))) for name, each in requests.items()}


def _check_fits(port: Port, array: Array) -> None:
    given, most = format_shape(array.shape), format_shape(port.max_shape)
    has_rank = array.ndim == len(port.max_shape)
    if array.dtype.name != port.dtype or not has_rank or not (port.varies or given == most):
        raise InputError(
            f"input '{port.name}' is {array.dtype.name} {given}, not {port.dtype} {most}"
        )
    if any(size > bound for size, bound in zip(array.shape, port.max_shape, strict=True)):
        raise InputError(f"input '{port.name}' is {given}, and can be at most {most}", _BOUND_HINT)
