"""A session: what every workflow does with a device, whatever kind it is."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from deploykit.device.rpc import RpcClient
from deploykit.device.rpc_values import CPU, RemoteObject, RemoteTensor
from deploykit.model.params import read_params
from deploykit.model.tensors import Array, Tensors
from deploykit.support import progress

_ENTRY = "main"
_POOLED_ALLOCATOR = 2
_SHARE_BIG_CORES = 1


@dataclass(frozen=True)
class Program:
    """Its entry takes the inputs and then the weights, both in order, and returns a tuple."""

    library: Path
    params: Path
    input_names: Sequence[str]
    output_names: Sequence[str]


class Session:
    def __init__(self, client: RpcClient, device: str, emulated: bool) -> None:
        self.client = client
        self.device = device
        self.emulated = emulated
        ours = client.has_function("deploykit.extensions")
        self.extensions = frozenset(client.call("deploykit.extensions").split() if ours else ())

    def use_threads(self, count: int | None) -> int:
        """Call before the first run. Returns how many threads the device will use."""
        if count is not None and "set_threads" in self.extensions:
            self.client.call("deploykit.set_threads", count)
        if count is not None:
            self.client.call("runtime.config_threadpool", _SHARE_BIG_CORES, count)
        return int(self.client.call("runtime.NumThreads"))

    def load(self, program: Program) -> "LoadedModel":
        client, name = self.client, program.library.name
        client.call("tvm.rpc.server.upload", name, program.library.read_bytes())
        library = client.call("tvm.rpc.server.load_module", name)
        client.call("tvm.rpc.server.remove", name)
        machine = client.method(library, "vm_load_executable")()
        client.method(machine, "vm_initialization")(CPU.kind, CPU.index, _POOLED_ALLOCATOR)
        params = read_params(program.params).values()
        total = sum(array.nbytes for array in params)
        with progress.step(f"Sending weights to {self.device}", total) as advance:
            weights = [client.put(array, advance) for array in params]
        return LoadedModel(client, program, machine, weights)


class LoadedModel:
    def __init__(
        self,
        client: RpcClient,
        program: Program,
        machine: RemoteObject,
        weights: Sequence[RemoteTensor],
    ) -> None:
        self._client = client
        self._program = program
        self._machine = machine
        self._weights = weights
        self._set_input = client.method(machine, "set_input")
        self._invoke = client.method(machine, "invoke_stateful")
        self._get_output = client.method(machine, "get_output")

    def set_inputs(self, inputs: Tensors) -> None:
        tensors = [self._client.put(inputs[name]) for name in self._program.input_names]
        self._set_input(_ENTRY, *tensors, *self._weights)
        for tensor in tensors:
            self._client.release(tensor)

    def run(self, inputs: Tensors) -> dict[str, Array]:
        self.set_inputs(inputs)
        self._invoke(_ENTRY)
        outputs = {}
        for index, name in enumerate(self._program.output_names):
            tensor = self._get_output(_ENTRY, index)
            outputs[name] = self._client.get(tensor)
            self._client.release(tensor)
        return outputs

    def time(self, runs_per_sample: int, samples: int) -> list[float]:
        """Seconds per run on the inputs last set, by the device's clock, after one untimed run."""
        # No least duration, no retry of zero times, no cooling down, no cache flush, no set-up.
        plain = (0, 0, 0, 1, 0, "")
        timer = self._client.call(
            "runtime.RPCTimeEvaluator",
            *(self._machine, "invoke_stateful", CPU.kind, CPU.index, runs_per_sample, samples),
            *plain,
        )
        seconds = struct.unpack(f"<{samples}d", self._client.call(timer, _ENTRY))
        self._client.release(timer)
        return list(seconds)
