"""A connection to an agent or a runner: its facts, its meter, and its libraries."""

import math
import re
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from deploykit.device.link import Link
from deploykit.device.memory import check_memory
from deploykit.device.rpc.client import RemoteError, RpcClient
from deploykit.device.rpc.values import RemoteObject
from deploykit.errors import DeviceError
from deploykit.profile.hardware import Facts
from deploykit.support import progress

_SHARE_BIG_CORES = 1
# The device gives up later than we do, so that the error names our deadline.
_DEVICE_GRACE_SECONDS = 10
LONG_TRANSFER_BYTES = 4 * 2**20


class Connection:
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
        self.counting = False
        """Whether the device's meter counts instructions, and not nanoseconds."""

    @property
    def unit(self) -> float:
        """What one tick of the meter stands for: an instruction, or so many seconds."""
        return 1 if self.counting else 1e-9

    def read_facts(self, *names: str) -> list[bytes]:
        """Asks the agent for each fact. One that it does not tell is empty."""
        if "fact" not in self.extensions:
            return [b""] * len(names)
        return self.client.call_each("deploykit.fact", [(name,) for name in names])

    def full_facts(self) -> Facts:
        """With the files that describe its cores, which are too many to read for every session."""
        (files,) = self.read_facts("cpu_files")
        return replace(self.facts, cpu_files=files.decode(errors="replace"))

    def check_memory(self, size: int, what: str) -> None:
        (meminfo,) = self.read_facts("meminfo")
        check_memory(meminfo.decode(errors="replace"), size, what, self.device)

    def use_threads(self, count: int | None) -> int:
        """Sets the number of threads, before the first run. Returns how many it will be."""
        if count is not None:
            if "set_threads" in self.extensions:
                self.client.call("deploykit.set_threads", count)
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
        returned = time.perf_counter()
        self.client.call("runtime.NumThreads")
        round_trip = time.perf_counter() - returned
        return result, max(0, returned - start - round_trip)

    @property
    def can_pause(self) -> bool:
        """Whether the models that it loads can stop after each kernel."""
        return self.client.has_function("deploykit.stepper")

    @property
    def can_count(self) -> bool:
        return "measure" in self.extensions and bool(self.client.call("deploykit.can_count"))

    def start_counting(self) -> None:
        """From now on, what is measured or traced is in instructions. It takes one thread."""
        self.use_threads(1)
        self.count_instructions()

    def count_instructions(self) -> None:
        self.client.call("deploykit.use_counter", True)
        self.counting = True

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

    @contextmanager
    def transfer(self, action: str, size: int) -> Iterator[progress.Advance]:
        """Shows progress for a copy of so many bytes, if it is a long one."""
        if size < LONG_TRANSFER_BYTES:
            yield lambda _: None
            return
        with progress.step(f"{action} {self.device}", size) as advance:
            yield advance
