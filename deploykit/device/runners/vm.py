"""TVM's Relax virtual machine as the runner, in the agent or in a stock server."""

import functools
import struct
import time
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from deploykit.compiler.calls import OBSERVED_MAIN, STREAMED_MAIN
from deploykit.data.params import read_params
from deploykit.data.tensors import Array, Tensors
from deploykit.device.call_order import is_kernel
from deploykit.device.connection import Connection
from deploykit.device.rpc.client import Request, RpcClient
from deploykit.device.rpc.values import CPU, DLDevice, RemoteObject, RemoteTensor, TensorView
from deploykit.device.rpc.weights import bind_weights
from deploykit.device.runners.base import LoadedModel, PausedCall, Program
from deploykit.device.runners.vm_errors import explaining
from deploykit.device.runners.vm_stream import Argument, VmCalls, VmStream

_ENTRY = "main"
_REPLAY = "replay_kernel"
"""Only in a library that runs a static plan, where a kernel has no function of its own."""
_NAIVE_ALLOCATOR, _POOLED_ALLOCATOR = 1, 2


class VmModel(LoadedModel):
    """Main's arguments are the inputs and then the weights, both in order."""

    def __init__(
        self,
        session: Connection,
        program: Program,
        library: RemoteObject,
        dl_device: DLDevice,
        linking_seconds: float,
    ) -> None:
        self.session = session
        self.library = library
        self.dl_device = dl_device
        self._client = client = session.client
        self._program = program
        self._inputs: Tensors = {}
        self._entry = _ENTRY
        self._observing: tuple[RemoteObject, int] | tuple[()] = ()
        """What that function takes before the inputs."""
        self._machine, seconds = session.measured(client.lookup(library, "vm_load_executable"))
        self.load_seconds = linking_seconds + seconds
        # The VM keeps shapes on the last, which must be the CPU.
        devices = [dl_device] if dl_device == CPU else [dl_device, CPU]
        # TVM's pool keeps every size that it has seen, and a growing state has a new one each step.
        grows = any(state.grows for state in program.states)
        allocator = _NAIVE_ALLOCATOR if grows and not session.extensions else _POOLED_ALLOCATOR
        settings = []
        for device in devices:
            settings += [device.device_type, device.device_id, allocator]
        client.method(self._machine, "vm_initialization")(*settings)
        self._set_arguments = client.lookup(self._machine, "set_input")
        self._invoke = client.lookup(self._machine, "invoke_stateful")
        self._get_output = client.lookup(self._machine, "get_output")
        self._held = [self._invoke, self._get_output, self._set_arguments, self._machine, library]
        self._weights: list[RemoteObject] = []
        """Those that go with each call of `_set_arguments`, because they are not bound to it."""
        weights = list(read_params(program.params).values())
        start = time.perf_counter()
        self._send_weights(weights)
        self.weight_seconds = time.perf_counter() - start
        self._stream = VmStream(session, program, dl_device, self._calls_of_stream())

    def _calls_of_stream(self) -> VmCalls:
        """A key-value cache that no step fetches grows in place, if the library can do that."""
        client, program = self._client, self._program
        # Each row is a Feed of native/plan/cache.h.
        feeds = np.full((len(program.input_names), 2), [-1, 0], np.int64)
        fetched = program.step_outputs
        for state in program.states:
            if state.output not in fetched:
                feeds[state.input_index, 0] = state.output_index
        entry, options = _ENTRY, []
        if any(state.grows for state in program.states) and self._has(self._machine, STREAMED_MAIN):
            entry, options = STREAMED_MAIN, [client.put(feeds)]
            self._held += options

        def set_arguments(tensors: Iterable[Argument]) -> Request:
            return client.calling(self._set_arguments, entry, *options, *tensors, *self._weights)

        return VmCalls(
            set_arguments,
            client.calling(self._invoke, entry),
            lambda index: client.calling(self._get_output, entry, index),
            options[0] if options else None,
        )

    def _send_weights(self, weights: Sequence[Array]) -> None:
        """As one block if the server can keep one, else as a tensor each."""
        session = self.session
        architecture = session.facts.architecture
        content_hash = self._program.params_hash
        if weights and content_hash and architecture and "weights" in session.extensions:
            self._set_arguments = bind_weights(
                self._client,
                self._set_arguments,
                weights,
                content_hash,
                architecture.byte_order,
                session.device,
                session.check_memory,
            )
            self._held.append(self._set_arguments)
            return
        size = sum(array.nbytes for array in weights)
        if self.dl_device == CPU:
            session.check_memory(size, "the weights")
        with session.transfer("Sending weights to", size) as advance:
            self._weights = [self._client.put(array, advance, self.dl_device) for array in weights]
        self._held += self._weights

    def release(self) -> None:
        self._stream.release()
        for remote in self._held:
            self._client.release(remote)

    def set_inputs(self, inputs: Tensors) -> None:
        self._inputs = inputs
        arrays = self._in_order(inputs)
        with self.session.transfer("Sending inputs to", sum(a.nbytes for a in arrays)) as advance:
            tensors = [self._client.put(array, advance, self.dl_device) for array in arrays]
        arguments = (*self._observing, *tensors, *self._weights)
        self._client.call(self._set_arguments, self._entry, *arguments)
        for tensor in tensors:
            self._client.release(tensor)

    def _in_order(self, inputs: Tensors) -> list[Array]:
        inputs = {**self._program.initial_state, **inputs}
        return [inputs[name] for name in self._program.input_names]

    def invoke(self) -> None:
        with explaining(self._inputs, self._program.kernel_nodes):
            self._client.call(self._invoke, self._entry)

    def measure_run(self) -> float:
        if not self.dl_device.is_asynchronous:
            with explaining(self._inputs, self._program.kernel_nodes):
                return self.session.measured(self._invoke, self._entry)[1]
        start = time.perf_counter()
        self.invoke()
        # Fetching a result waits for the work.
        tensor = self._output(0)
        self._client.get(tensor)
        self._client.release(tensor)
        return time.perf_counter() - start

    def run(self, inputs: Tensors) -> dict[str, Array]:
        self.set_inputs(inputs)
        self.invoke()
        outputs = {}
        for index, name in enumerate(self._program.output_names):
            tensor = self._output(index)
            with self.session.transfer(f"Fetching {name} from", tensor.view.nbytes) as advance:
                outputs[name] = self._client.get(tensor, advance)
            self._client.release(tensor)
        return outputs

    def step(self, inputs: Tensors) -> dict[str, Array]:
        with explaining(inputs, self._program.kernel_nodes):
            return self._stream.step(inputs)

    def reset(self) -> None:
        self._stream.reset()

    def _output(self, index: int) -> RemoteTensor:
        """A result of the last run. The caller releases it."""
        tensor: RemoteTensor = self._client.call(self._get_output, self._entry, index)
        return tensor

    def time(self, runs_per_sample: int, samples: int, flush_bytes: int = 0) -> list[float]:
        timer = self._client.call(
            "runtime.RPCTimeEvaluator",
            self._machine,
            "invoke_stateful",
            self.dl_device.device_type,
            self.dl_device.device_id,
            runs_per_sample,
            samples,
            0,  # min_repeat_ms
            0,  # limit_zero_time_iterations
            0,  # cooldown_interval_ms
            1,  # repeats_to_cooldown
            0 if self.dl_device.is_asynchronous else flush_bytes,
            "",  # f_preproc_name
        )
        seconds = struct.unpack(f"<{samples}d", self._client.call(timer, self._entry))
        self._client.release(timer)
        return list(seconds)

    def start_tracing(self) -> None:
        self._observe("deploykit.tracer", reads_inputs=False)
        if self._inputs or not self._program.input_names:
            self.set_inputs(self._inputs)

    def paused_calls(self, inputs: Tensors) -> Iterator[PausedCall]:
        self._observe("deploykit.stepper", reads_inputs=True)
        self.set_inputs(inputs)
        self._client.call("deploykit.steps.start", self._invoke, self._entry)
        while kernel := self._client.call("deploykit.steps.next"):
            if is_kernel(kernel):
                call = _PausedCall(self._client, kernel)
                yield call
                call.release()

    def call_kernel(
        self, name: str, arguments: Sequence[RemoteTensor | int], inputs: Tensors
    ) -> None:
        """On its own, with the sizes that it has in a run on `inputs`."""
        client = self._client
        function = client.lookup(self.library, _REPLAY if self._is_planned else name)
        if self._is_planned:
            dims = [size for array in self._in_order(inputs) for size in array.shape]
            # One more, so that it is never empty.
            vector = client.put(np.array([*dims, 0], np.int64))
            client.call(function, name, vector, *arguments)
            client.release(vector)
        else:
            client.call(function, *arguments)
        client.release(function)

    @functools.cached_property
    def _is_planned(self) -> bool:
        return self._has(self.library, _REPLAY)

    def _has(self, module: RemoteObject, function: str) -> bool:
        found = self._client.call("tvm.rpc.server.ModuleGetFunction", module, function, True)
        if found:
            self._client.release(found)
        return bool(found)

    def _observe(self, factory: str, reads_inputs: bool) -> None:
        """Has later runs show each kernel to the function that `factory` makes."""
        if not self._is_planned:
            self._client.method(self._machine, "set_instrument")(factory)
            return
        observer = self._client.call(factory)
        self._held.append(observer)
        self._entry, self._observing = OBSERVED_MAIN, (observer, int(reads_inputs))


class _PausedCall:
    def __init__(self, client: RpcClient, kernel: str) -> None:
        self.kernel = kernel
        self._client = client
        self._held: list[RemoteTensor] = []

    def read(self, position: int) -> Array:
        return self._client.read(self._view(position))

    def replace(self, position: int, array: Array) -> None:
        self._client.write(self._view(position), array)

    def release(self) -> None:
        for tensor in self._held:
            self._client.release(tensor)

    def read_all(self) -> list[Array | int]:
        return [
            self._client.read(argument) if isinstance(argument, TensorView) else argument
            for argument in self._arguments
        ]

    @functools.cached_property
    def _arguments(self) -> list[TensorView | int]:
        """The VM shows tensors, and a plan only views of its memory."""
        found: list[TensorView | int] = []
        while (argument := self._client.call("deploykit.steps.argument", len(found))) is not None:
            if isinstance(argument, RemoteTensor):
                self._held.append(argument)
                argument = argument.view
            found.append(argument)
        return found

    def _view(self, position: int) -> TensorView:
        view = self._arguments[position]
        assert isinstance(view, TensorView)
        return view
