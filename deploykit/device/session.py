"""A session: what every workflow does with a device, whatever kind it is."""

import itertools
import math
import re
import struct
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from deploykit.device.cuda import check_gpu_fits, find_gpu
from deploykit.device.link import Link
from deploykit.device.rpc import RemoteError, RpcClient
from deploykit.device.rpc_values import CPU, CUDA, Device, RemoteObject
from deploykit.device.weights import bind_weights
from deploykit.errors import DeviceError
from deploykit.model.params import read_params
from deploykit.model.tensors import Array, Tensors
from deploykit.profile.hardware import Facts
from deploykit.profile.schema import GpuSection
from deploykit.support import progress

ENTRY = "main"
_POOLED_ALLOCATOR = 2
_SHARE_BIG_CORES = 1
# The device gives up later than we do, so that the error names our deadline.
_DEVICE_GRACE_SECONDS = 10
_LONG_TRANSFER_BYTES = 4 * 2**20


@dataclass(frozen=True)
class Program:
    """Its entry takes the inputs and then the weights, both in order, and returns a tuple."""

    library: Path
    params: Path
    params_hash: str | None
    """None for weights that a device is not to keep."""
    input_names: Sequence[str]
    output_names: Sequence[str]
    gpu: GpuSection | None = None

    @property
    def device(self) -> Device:
        return CUDA if self.gpu else CPU


class Session:
    def __init__(self, link: Link, device: str) -> None:
        self.link = link
        self.client = client = RpcClient(link)
        self.device = device
        ours = client.has_function("deploykit.extensions")
        self.extensions = frozenset(client.call("deploykit.extensions").split() if ours else ())
        if "set_timeout" in self.extensions:
            client.call("deploykit.set_timeout", math.ceil(link.timeout) + _DEVICE_GRACE_SECONDS)
        names = ("machine", "kernel", "cpuinfo", "meminfo", "elf_header", "auxv", "emulator")
        self.facts = Facts.from_raw(dict(zip(names, self.read_facts(*names), strict=True)))
        """As the agent sees them. A stock server tells none."""
        self.emulated = self.facts.emulated
        self.counting, self.unit = False, 1e-9
        """Whether the device's meter counts instructions, and what one of its ticks stands for."""

    def read_facts(self, *names: str) -> list[bytes]:
        """Each is empty if the device does not say."""
        if "fact" not in self.extensions:
            return [b""] * len(names)
        return self.client.call_each("deploykit.fact", [(name,) for name in names])

    def use_threads(self, count: int | None) -> int:
        """Call before the first run. Returns how many threads the device will use."""
        if count is not None and "set_threads" in self.extensions:
            self.client.call("deploykit.set_threads", count)
        if count is not None:
            self.client.call("runtime.config_threadpool", _SHARE_BIG_CORES, count)
        return int(self.client.call("runtime.NumThreads"))

    def measured(self, function: RemoteObject, *arguments: object) -> tuple[Any, float]:
        """The result of a call, and its seconds on the device, or instructions while `counting`.

        A stock server cannot say, so there the link's delay is measured and taken off.
        """
        if "measure" in self.extensions:
            result = self.client.call("deploykit.measure", function, *arguments)
            return result, self.client.call("deploykit.take_measured") * self.unit
        start = time.perf_counter()
        result = self.client.call(function, *arguments)
        middle = time.perf_counter()
        self.client.call("runtime.NumThreads")
        return result, max(0, 2 * middle - start - time.perf_counter())

    @property
    def can_count(self) -> bool:
        return "measure" in self.extensions and bool(self.client.call("deploykit.can_count"))

    def start_counting(self) -> None:
        """From now on, what is measured or traced is in instructions. It takes one thread."""
        self.use_threads(1)
        self.client.call("deploykit.use_counter", True)
        self.counting, self.unit = True, 1

    def load_library(self, library: Path) -> RemoteObject:
        return self._load_library(library)[0]

    def _load_library(self, library: Path) -> tuple[RemoteObject, float]:
        # A stock server's dlopen would answer a repeated name with the earlier library.
        content = library.read_bytes()
        name = f"model-{zlib.crc32(content):08x}.so"
        self.client.call("tvm.rpc.server.upload", name, content)
        try:
            loaded = self.measured(self.client.function("tvm.rpc.server.load_module"), name)
        except RemoteError as error:
            # That is how dlopen reports a file for another machine.
            if self.extensions or not re.search("No such file|ELF", error.message):
                raise
            hint = "Use a profile for the CPU that the server runs on."
            raise DeviceError(
                f"the model is built for another architecture than {self.device}: {error.message}",
                hint,
            ) from error
        self.client.call("tvm.rpc.server.remove", name)
        return loaded

    def load(self, program: Program) -> "LoadedModel":
        client, place = self.client, program.device
        if program.gpu:
            check_gpu_fits(program.gpu, find_gpu(client), self.device)
        library, linking = self._load_library(program.library)
        machine, reading = self.measured(client.lookup(library, "vm_load_executable"))
        # The last is where the VM keeps shapes.
        devices = [(d.kind, d.index, _POOLED_ALLOCATOR) for d in dict.fromkeys((place, CPU))]
        client.method(machine, "vm_initialization")(*itertools.chain(*devices))
        set_input, extra = client.lookup(machine, "set_input"), []
        weights, start = list(read_params(program.params).values()), time.perf_counter()
        held = [library, machine, set_input]
        arch = self.facts.architecture
        if weights and program.params_hash and "weights" in self.extensions and arch:
            content = weights, program.params_hash, arch.byte_order
            held.append(set_input := bind_weights(client, set_input, *content, self.device))
        else:
            with self.transfer("Sending weights to", sum(w.nbytes for w in weights)) as advance:
                extra = [client.put(array, advance, place) for array in weights]
        model = LoadedModel(
            self, program, library, machine, lambda *x: client.call(set_input, *x, *extra)
        )
        model.held += [*held, *extra]
        model.load_seconds, model.weight_seconds = linking + reading, time.perf_counter() - start
        return model

    @contextmanager
    def transfer(self, action: str, size: int) -> Iterator[progress.Advance]:
        is_long = size >= _LONG_TRANSFER_BYTES
        step = progress.step(f"{action} {self.device}", size) if is_long else nullcontext(None)
        with step as advance:
            yield advance or (lambda _: None)


class LoadedModel:
    def __init__(
        self,
        session: Session,
        program: Program,
        library: RemoteObject,
        machine: RemoteObject,
        set_input: Callable[..., object],
    ) -> None:
        self.session, self.library, self.machine = session, library, machine
        self._client = session.client
        self._program, self.device = program, program.device
        self._set_input = set_input
        self.entry = self._client.lookup(machine, "invoke_stateful")
        self._get_output = self._client.lookup(machine, "get_output")
        self.held = [self.entry, self._get_output]
        self.load_seconds = self.weight_seconds = 0.0

    def release(self) -> None:
        """Frees the model on the device, for a session that loads many."""
        for remote in self.held:
            self._client.release(remote)

    def set_inputs(self, inputs: Tensors) -> None:
        arrays = [inputs[name] for name in self._program.input_names]
        with self.session.transfer("Sending inputs to", sum(a.nbytes for a in arrays)) as advance:
            tensors = [self._client.put(array, advance, self.device) for array in arrays]
        self._set_input(ENTRY, *tensors)
        for tensor in tensors:
            self._client.release(tensor)

    def invoke(self) -> None:
        self._client.call(self.entry, ENTRY)

    def measure_run(self) -> float:
        if self.device == CPU:
            return self.session.measured(self.entry, ENTRY)[1]
        # A GPU's work is only queued when the call returns.
        start = time.perf_counter()
        self.invoke()
        self._client.get(tensor := self._client.call(self._get_output, ENTRY, 0))
        self._client.release(tensor)
        return time.perf_counter() - start

    def set_instrument(self, name: str) -> None:
        """It stays for the life of the model, and slows every run."""
        self._client.method(self.machine, "set_instrument")(name)

    def run(self, inputs: Tensors) -> dict[str, Array]:
        self.set_inputs(inputs)
        self.invoke()
        outputs = {}
        for index, name in enumerate(self._program.output_names):
            tensor = self._client.call(self._get_output, ENTRY, index)
            size = math.prod(tensor.view.shape) * tensor.view.dtype.itemsize
            with self.session.transfer(f"Fetching {name} from", size) as advance:
                outputs[name] = self._client.get(tensor, advance)
            self._client.release(tensor)
        return outputs

    def time(self, runs_per_sample: int, samples: int, flush_bytes: int = 0) -> list[float]:
        """Seconds per run on the inputs last set, by the device's clock, after one untimed run.

        Before each sample, so many bytes are copied to push the model out of the nearer caches.
        """
        # No least duration, no retry of zero times, no cooling down, and no set-up.
        plain, place = (0, 0, 0, 1, flush_bytes * (self.device == CPU), ""), self.device
        timer = self._client.call(
            "runtime.RPCTimeEvaluator",
            *(self.machine, "invoke_stateful", place.kind, place.index, runs_per_sample, samples),
            *plain,
        )
        seconds = struct.unpack(f"<{samples}d", self._client.call(timer, ENTRY))
        self._client.release(timer)
        return list(seconds)
