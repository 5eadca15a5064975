"""What `tune` returns."""

from dataclasses import dataclass
from pathlib import Path

from deploykit.workflows.results.bench import Unit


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
    unit: Unit
    default: float
    tuned: float
    """The whole model's cost with the records. It is `default` if nothing was kept."""
    trials: int
    failed_trials: int
    devices: int
    seconds: float
    layers: tuple[TunedLayer, ...]
    notes: tuple[str, ...]
