"""What every runner is given, and what it offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from deploykit.data.state import State
from deploykit.data.tensors import Array, Tensors
from deploykit.device.connection import Connection
from deploykit.errors import DeviceError
from deploykit.package.static_library import StaticLibrary
from deploykit.profile.schema import Profile


@dataclass(frozen=True)
class Program:
    """A compiled model, as a session loads it."""

    library: Path
    params: Path
    params_hash: str | None
    """None for weights that a device is not to keep."""
    input_names: Sequence[str]
    output_names: Sequence[str]
    profile: Profile | None = None
    """What it was compiled for. None for a host twin."""
    static_library: StaticLibrary | None = None
    """What a static session runs. `library` may then be missing."""
    states: Sequence[State] = ()
    initial_state: Tensors = field(default_factory=dict)
    kernel_nodes: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The nodes that each kernel computes, for error messages."""

    @property
    def step_outputs(self) -> list[str]:
        """Those that each step of a stream fetches. A state that grows stays on the device."""
        growing = {state.output for state in self.states if state.grows}
        return [name for name in self.output_names if name not in growing] or [*self.output_names]


class PausedCall(Protocol):
    """The kernel that has just returned. Its results are its last arguments: -1, -2 and so on."""

    kernel: str

    def read(self, position: int) -> Array: ...

    def replace(self, position: int, array: Array) -> None: ...

    def read_all(self) -> list[Array | int]:
        """Its inputs, then any sizes, then its results."""


class LoadedModel(ABC):
    """A program on a device, with its weights."""

    session: Connection
    """That of the process in which it runs."""
    load_seconds: float
    """What getting ready took on the device."""
    weight_seconds: float
    """What sending the weights took."""

    @abstractmethod
    def set_inputs(self, inputs: Tensors) -> None:
        """Sets the inputs of later runs."""

    @abstractmethod
    def invoke(self) -> None:
        """Runs once on the inputs last set."""

    @abstractmethod
    def measure_run(self) -> float:
        """Runs once on the inputs last set, and returns the cost in the session's unit."""

    @abstractmethod
    def run(self, inputs: Tensors) -> dict[str, Array]:
        """Runs once, and fetches the outputs. A state that is not given has its initial value."""

    def step(self, inputs: Tensors) -> dict[str, Array]:
        """Runs once, and keeps the state for the next step. One that is given replaces the kept."""
        raise DeviceError("this runner cannot run a stream")

    def reset(self) -> None:
        """Has the next step start from the initial state."""
        raise DeviceError("this runner cannot run a stream")

    @abstractmethod
    def time(self, runs_per_sample: int, samples: int, flush_bytes: int = 0) -> list[float]:
        """Seconds per run on the inputs last set, by the device's clock, after one untimed run.

        Before each sample, so many bytes are copied to push the model out of the CPU's caches.
        """

    @abstractmethod
    def start_tracing(self) -> None:
        """Has the device measure each kernel of every later run."""

    def take_trace(self) -> str:
        """A line for each kernel since the last call: its name, start, end, and shapes as x1x3x."""
        text: bytes = self.session.client.call("deploykit.take_trace")
        return text.decode()

    @abstractmethod
    def paused_calls(self, inputs: Tensors) -> Iterator[PausedCall]:
        """Runs once, and pauses after each kernel. The model can only be run so afterwards."""

    @abstractmethod
    def release(self) -> None:
        """Frees the model on the device, for a session that loads many."""
