"""What the verbs return. `--json` prints the same fields."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    shape: tuple[int | str, ...]


@dataclass(frozen=True)
class Kernel:
    name: str
    nodes: tuple[str, ...]
    """The ONNX nodes that it computes."""
    schedule: str
    """winograd, tiled, window, generic, plain (TVM's own loops), or view (no code at all)."""
    tuned: bool = False


@dataclass(frozen=True)
class BuildResult:
    profile: str
    toolchain: str
    agent: Path | None
    """None for a GPU profile, whose board runs TVM's own server."""
    bundle: Path | None = None
    inputs: tuple[Tensor, ...] = ()
    outputs: tuple[Tensor, ...] = ()
    kernels: tuple[Kernel, ...] = ()
    reference: str | None = None
    """What computed the bundle's recorded outputs."""
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Comparison:
    """One output as two sides computed it: 'device', 'host', 'reference' or 'published'.

    Where the reference differs and a float64 evaluation agrees, 'float64' takes its place.
    """

    actual: str
    expected: str
    passed: bool
    rtol: float
    atol: float
    compared: int = 0
    """Elements, leaving out those that are NaN on both sides."""
    mismatched: int = 0
    max_abs_error: float | None = None
    max_rel_error: float | None = None
    atol_needed: float | None = None
    """The least `atol` that passes with this `rtol`. None if no tolerance would."""
    problem: str | None = None
    """A fault that is not a matter of degree: a NaN, a shape, a dtype."""


@dataclass(frozen=True)
class OutputCheck:
    case: str
    output: Tensor
    comparisons: tuple[Comparison, ...]


Fault = Literal["target", "compiler", "mismatch", "published", "nothing compared"]


Cause = Literal[
    "swapped bytes",
    "float ABI",
    "NaN",
    "overflow",
    "denormals",
    "damaged data",
    "wrong kernel",
    "rounding",
    "unknown",
]


@dataclass(frozen=True)
class Layer:
    """One kernel call. Its errors are shares of its result's largest magnitude."""

    kernel: str
    nodes: tuple[str, ...]
    error: float
    """With all that came before."""
    own_error: float
    """Given the same inputs."""


@dataclass(frozen=True)
class Diagnosis:
    case: str
    side: Literal["device", "compiler", "model"]
    """The device differs from the host, TVM from the reference, or the model itself makes NaN."""
    cause: Cause
    explanation: str
    kernel: Kernel | None = None
    """The first that departs, or that makes the NaN."""
    workaround: str | None = None
    """Flags with which the case passes."""
    reproducer: Path | None = None
    command: str | None = None
    layers: tuple[Layer, ...] = ()


@dataclass(frozen=True)
class StreamCheck:
    """Many samples in one session. Errors are the device's, from the reference or else the host."""

    samples: int
    has_state: bool
    failed: int
    first_failure: str | None
    worst: str
    max_abs_error: float
    steps_per_point: int
    errors: dict[str, tuple[float, ...]]
    """By output, the largest error in each so many steps."""


@dataclass(frozen=True)
class VerifyResult:
    passed: bool
    fault: Fault | None
    summary: str
    profile: str
    device: str
    emulated: bool
    reference: str | None
    checks: tuple[OutputCheck, ...]
    instructions: int | None
    notes: tuple[str, ...]
    diagnosis: Diagnosis | None = None
    unexercised: tuple[str, ...] = ()
    """What the cases did not put to the test. Empty if every output and branch was compared."""
    inner_values: int = 0
    """How many values inside the model were compared too, over all cases."""
    stream: StreamCheck | None = None
    """Of the dataset or, without one, of a short stream that tests a model's state."""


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


@dataclass(frozen=True)
class BenchTable:
    """Several models, devices or numbers of threads."""

    results: tuple[BenchResult, ...]
    passed: bool
    format_version: int = 1


@dataclass(frozen=True)
class TunedLayer:
    site: str
    nodes: tuple[str, ...]
    share: float
    """Of the model's cost with the default schedules."""
    trials: int
    choices: dict[str, int]
    """Empty where the default stays."""
    ratio: float | None
    """Of its cost to the default's, measured alone."""


@dataclass(frozen=True)
class TuneResult:
    profile: str
    device: str
    emulated: bool
    records: Path
    threads: int
    unit: Literal["ms", "instructions"]
    default: float
    tuned: float
    """The whole model's cost with the records. It is `default` if nothing was kept."""
    trials: int
    failed_trials: int
    devices: int
    seconds: float
    layers: tuple[TunedLayer, ...]
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str
    hint: str | None = None


@dataclass(frozen=True)
class DoctorResult:
    passed: bool
    checks: tuple[Check, ...]


@dataclass(frozen=True)
class ProfileInfo:
    name: str
    description: str
    triple: str
    cpu: str
    features: tuple[str, ...]
    byte_order: str
    toolchain: str
    emulator: str | None
    emulator_cpu: str | None
    yaml: str
    """Itself a valid profile, to start one's own from."""


@dataclass(frozen=True)
class ProbeResult:
    device: str
    architecture: str
    bits: int
    byte_order: str
    float_abi: str
    cpu: str
    features: tuple[str, ...]
    """By the kernel's names."""
    cores: int
    memory_bytes: int | None
    libc: str
    kernel: str
    emulated: bool
    profile: str
    """As YAML."""
    saved_to: Path | None
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Service:
    address: str
    port: int
    device: str | None = None
    """What a client writes after --device."""


@dataclass(frozen=True)
class PoolEntry:
    key: str
    free: int
    busy: int
    queued: int


@dataclass(frozen=True)
class PoolStatus:
    tracker: str
    devices: tuple[PoolEntry, ...]


@dataclass(frozen=True)
class Cell:
    model: str
    profile: str
    status: Literal["passed", "failed", "slower", "error"]
    summary: str
    seconds: float
    emulated: bool | None = None
    max_abs_error: float | None = None
    instructions: int | None = None
    baseline_instructions: int | None = None
    notes: tuple[str, ...] = ()
    unexercised: tuple[str, ...] = ()
    accuracy: float | None = None
    flash_bytes: int | None = None
    ram_bytes: int | None = None
    device: str | None = None
    latency_ms: float | None = None
    bench: dict[str, Any] | None = None
    """What `bench --json` printed, which a later run takes as its baseline."""


@dataclass(frozen=True)
class CiResult:
    format_version: int
    passed: bool
    cells: tuple[Cell, ...]


@dataclass(frozen=True)
class ExportResult:
    profile: str
    folder: Path
    name: str
    """Of the library, the CMake package and the pkg-config file."""
    library: Path
    header: Path
    library_bytes: int
    workspace_bytes: int | None
    """With `aot`, as are the next two."""
    flash_bytes: int | None = None
    """What linking it adds to a stripped program."""
    ram_bytes: int | None = None
    """The workspace, inputs, outputs and one state."""


@dataclass(frozen=True)
class DeployResult:
    passed: bool
    summary: str
    device: str
    folder: str
    current: str | None
    before: str | None
    releases: tuple[str, ...]
    sent: tuple[str, ...]
    sent_bytes: int


@dataclass(frozen=True)
class WeightSummary:
    name: str
    dtype: str
    shape: tuple[int, ...]
    min: float | None
    max: float | None
    """Of the finite values."""
    nans: int
    infinities: int
    looks_swapped: bool


@dataclass(frozen=True)
class ParamsResult:
    path: Path
    bytes: int
    weights: tuple[WeightSummary, ...]
