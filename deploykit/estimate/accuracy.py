"""How far estimates were from times that others measured on real boards."""

import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from deploykit.estimate.cores import Core

ERRORS = Path(__file__).with_name("errors.json")
"""By core, each set-aside figure's relative error. scripts/benchmarks/published.py writes it."""


@dataclass(frozen=True)
class MeasuredError:
    """As fractions of the real time, over the figures of all cores."""

    median: float
    ninth_decile: float
    figures: int
    core_figures: int
    """How many of those are of this core. With none, no real time is behind its estimates."""
    core_median: float | None


def measured_error(core: Core) -> MeasuredError:
    by_core = json.loads(ERRORS.read_text())
    every = [abs(error) for errors in by_core.values() for error in errors]
    own = [abs(error) for error in by_core.get(core.name, ())]
    own_median = statistics.median(own) if own else None
    return MeasuredError(
        statistics.median(every), ninth_decile(every), len(every), len(own), own_median
    )


def ninth_decile(values: Sequence[float]) -> float:
    """The least value that nine in ten do not exceed."""
    return sorted(values)[math.ceil(0.9 * len(values)) - 1]
