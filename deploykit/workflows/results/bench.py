"""What `bench` returns."""

from dataclasses import dataclass
from typing import Literal

from deploykit.workflows.results.build import Tensor

Unit = Literal["ms", "cycles", "instructions"]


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
    cycles: int | None = None
    """Estimated, with the threads of the whole run's estimate, as are the next three."""
    waiting_cycles: int | None = None
    multiply_adds_per_cycle: float | None = None
    """None unless it is a convolution or a matmul."""
    peak_multiply_adds_per_cycle: float | None = None
    """What the cores can do with its type. None if that is not known."""


@dataclass(frozen=True)
class TimeEstimate:
    """One warm run on a board, by a model of its core."""

    core: str
    cycles: int
    """On one thread."""
    ms: float | None
    """With `threads`. None without a clock."""
    runs_per_second: float | None
    clock_mhz: float | None
    cores: int | None
    threads: int
    """Those that run at once, so no more than `cores`."""
    elapsed_cycles: int
    """With `threads`: each parallel step takes as long as its longest share."""
    waiting_cycles: int
    """Those of `elapsed_cycles` that are spent waiting for the outer caches and memory."""
    median_error: float
    ninth_decile_error: float
    """These two are fractions, over so many `published_times` of real boards, on one thread."""
    published_times: int
    published_times_of_core: int


@dataclass(frozen=True)
class Change:
    """In the unit of its check. None where a side lacks the kernel."""

    nodes: tuple[str, ...]
    before: float | None
    after: float | None


@dataclass(frozen=True)
class BaselineCheck:
    slower: bool
    unit: Unit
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
    estimate: TimeEstimate | None = None
    why_no_estimate: str | None = None
    max_latency_ms: float | None = None
    step_ms: float | None = None
    """The length of the sound that a run takes, if it listens."""
    core_share: float | None = None
    """Of one core, to keep up with that sound. Above 1, it takes more than one."""

    @property
    def board_ms(self) -> float | None:
        """The latency on a board: measured on a real one, and estimated under emulation."""
        if not self.emulated:
            return self.latency_ms.median
        return self.estimate.ms if self.estimate else None

    @property
    def is_fast_enough(self) -> bool:
        """False without a limit."""
        if self.board_ms is None or self.max_latency_ms is None:
            return False
        return self.board_ms <= self.max_latency_ms


@dataclass(frozen=True)
class FastEnough:
    source: str
    profile: str
    device: str
    threads: int


@dataclass(frozen=True)
class BenchTable:
    """Several models, profiles, devices or numbers of threads."""

    results: tuple[BenchResult, ...]
    passed: bool
    format_version: int = 1
    least_fast_enough: tuple[FastEnough, ...] = ()
    """For each source, the slowest board that is within the limit on latency, if any is."""
