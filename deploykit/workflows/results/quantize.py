"""What `quantize` returns."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from deploykit.workflows.results.measures import Difference

Widening = Literal["int8", "int16", "int16 with its weights", "float"]


@dataclass(frozen=True)
class Figures:
    """Of one form of the model. A cost is None if it was not measured, and a note says why."""

    accuracy: float | None
    """Top-1 on the judged samples, from 0 to 1. None without labels."""
    file_bytes: int
    ram_bytes: int | None
    """The workspace of `export --aot`, for the profile or else for this machine."""
    instructions: int | None
    """Of one run under QEMU, for a profile of another machine."""
    latency_ms: float | None
    """Of one run on one thread of this machine, where no other is meant."""
    measures: dict[str, float]
    """Of boxes, masks and `--metric` on the judged samples, by their keys."""


@dataclass(frozen=True)
class WidenedLayer:
    name: str
    operator: str
    precision: Widening


@dataclass(frozen=True)
class QuantizeResult:
    passed: bool
    output: Path | None
    """None if the goal was missed, and nothing was written."""
    shortfall: str | None
    """How the nearest model missed the goal."""
    profile: str | None
    calibration_samples: int
    judged_samples: int
    stray_samples: tuple[str, ...]
    before: Figures
    unwidened: Figures | None
    """Of the narrowest type throughout, if any layer was widened."""
    after: Figures
    drop: float | None
    """In points of accuracy."""
    max_drop: float | None
    snr_db: dict[str, float]
    """Of the worst part of each output, beside the float model's. Not of one that is decoded."""
    worst_parts: dict[str, str]
    """Their names, where a part is worse than the whole."""
    score_errors: dict[str, float]
    """For each output that holds probabilities, the largest error of any."""
    min_snr: float | None
    min_metric: float | None
    metric_function: str | None
    differences: tuple[Difference, ...]
    """The judged samples whose boxes differ most from the float model's."""
    narrowest: str
    """The type of the layers that were not widened, which one of the next three counts."""
    int4_layers: int
    int8_layers: int
    float16_layers: int
    widened: tuple[WidenedLayer, ...]
    left_in_float: dict[str, int]
    """By operator, the nodes that have no integer form, feed one, or hold unlike values."""
    notes: tuple[str, ...]

    @property
    def narrowest_layers(self) -> int:
        return self.int4_layers + self.int8_layers + self.float16_layers
