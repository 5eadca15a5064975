"""What `ci` returns."""

from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Cell:
    model: str
    profile: str
    status: Literal["passed", "failed", "slower", "error", "missing"]
    """`missing` is a cell that only the baseline has."""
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
    baseline_accuracy: float | None = None
    cycles: int | None = None
    """Estimated, beside `instructions`. Where the baseline has them too, they are what counts."""
    baseline_cycles: int | None = None
    estimated_ms: float | None = None
    metric: float | None = None
    """What sums up `evaluate`, unless that is the accuracy."""
    metric_key: str | None = None
    baseline_metric: float | None = None


@dataclass(frozen=True)
class CiResult:
    format_version: int
    passed: bool
    cells: tuple[Cell, ...]
