"""What `verify` returns."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from deploykit.workflows.results.build import Kernel, Tensor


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
    cycles: int | None = None
    """Estimated for the run whose `instructions` were counted, if its core has a model."""
