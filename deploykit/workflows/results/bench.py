"""What `bench` returns."""

from dataclasses import dataclass
from typing import Literal

from deploykit.workflows.results.build import Tensor


@dataclass(frozen=True)
class Latency:
    median: float
    mean: float
    min: float
    max: float
    p90: float = 0
    p99: float = 0
    spread: float = 0
    """From the 10th to the 90th percentile, as a share of the median."""
    quiet: float = 0
    """The time when nothing interferes: the mean of the fastest 2% of samples."""
    quiet_noise: float = 0
    """By what share that differs between alternate stretches of the run."""


@dataclass(frozen=True)
class KernelTime:
    name: str
    nodes: tuple[str, ...]
    schedule: str
    origin: Literal["tuned", "default", "generic"]
    ms: float
    share: float
    gflops: float | None
    instructions: int | None
    span_ms: tuple[float, float]
    """Its start and its length in one typical run."""


@dataclass(frozen=True)
class Change:
    """In milliseconds or, under emulation, instructions. None where a side lacks the kernel."""

    nodes: tuple[str, ...]
    before: float | None
    after: float | None


@dataclass(frozen=True)
class BaselineCheck:
    slower: bool
    unit: Literal["ms", "instructions"]
    before: float
    after: float
    allowed_percent: float
    """The threshold or the noise, whichever is larger."""
    kernels: tuple[Change, ...]
    """The largest changes first."""


@dataclass(frozen=True)
class BenchResult:
    profile: str
    device: str
    emulated: bool
    """If so, the times are QEMU's on this machine, and say little about real hardware."""
    threads: int
    inputs: tuple[Tensor, ...]
    latency_ms: Latency
    samples: int
    runs_per_sample: int
    format_version: int = 1
    source: str = ""
    load_ms: float = 0
    """Linking the library and reading the VM's code."""
    send_weights_ms: float = 0
    """The one figure that includes the link."""
    first_run_ms: float = 0
    runs_per_second: float = 0
    peak_memory_bytes: int | None = None
    library_bytes: int = 0
    weight_bytes: int = 0
    instructions: int | None = None
    kernels: tuple[KernelTime, ...] = ()
    traced_ms: float | None = None
    """The whole of the runs in which the kernels were timed."""
    baseline: BaselineCheck | None = None
    passed: bool = True
    warnings: tuple[str, ...] = ()
    aot: bool = False
    """If so, `library_bytes` is the whole runner but its weights."""
    data_dependence: tuple[str, ...] = ()
    """What generated inputs decided of the work. If anything, the figures may be far too low."""


@dataclass(frozen=True)
class BenchTable:
    """Several models, devices or numbers of threads."""

    results: tuple[BenchResult, ...]
    passed: bool
    format_version: int = 1
