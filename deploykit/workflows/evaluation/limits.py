"""Limits on the figures of a scorecard: that of `--min-metric`, and the defaults of `quantize`."""

import math
from dataclasses import dataclass

from deploykit.errors import InputError
from deploykit.workflows.results.measures import METRIC, figure_name, figure_text

# A model could keep every box by giving many others too.
_MOST_ADDED = 0.1
# Keeps the excess finite where no loss at all is allowed.
_GRAIN = 1e-3


@dataclass(frozen=True)
class Limit:
    key: str
    bound: float
    source: str = "the default goal"
    """What sets it, in words."""
    is_most: bool = False

    def is_kept(self, value: float | None) -> bool:
        if value is None:
            return False
        slack = 0 if self.key == METRIC else 1e-12
        return value <= self.bound + slack if self.is_most else value >= self.bound - slack

    def excess(self, value: float | None, before: float | None) -> float:
        """The power of a loss from the float model's figure, as a multiple of what is allowed."""
        if value is None:
            return 1e6
        if before is not None and math.isfinite(before) and self.is_kept(before):
            sign = -1 if self.is_most else 1
            loss, allowed = max(sign * (before - value), 0), sign * (before - self.bound)
            found = min((loss + _GRAIN) / (allowed + _GRAIN), 1e3) ** 2
        else:
            # A figure that is infinite for equal outputs is most likely in decibels.
            found = 10 ** (min(self.bound - value, 60) / 10)
        return min(found, 1) if self.is_kept(value) else max(found, 1 + _GRAIN)

    def shortfall(self, value: float | None, function: str | None = None) -> str:
        name = function if function and self.key == METRIC else figure_name(self.key)
        found = "no figure" if value is None else figure_text(self.key, value)
        return f"{found} for {name}, and {self.source} is {figure_text(self.key, self.bound)}"


def check_min_metric(min_metric: float | None, has_function: bool) -> None:
    if min_metric is None:
        return
    if not math.isfinite(min_metric):
        raise InputError(f"--min-metric must be a number, not {min_metric:g}")
    if not has_function and not 0 <= min_metric <= 1:
        raise InputError(
            f"without --metric, --min-metric must be from 0 to 1, not {min_metric:g}",
            "Write 97% as 0.97.",
        )


def limits_for(key: str, min_metric: float) -> list[Limit]:
    limits = [Limit(key, min_metric, "--min-metric")]
    if key == "boxes_kept":
        most = max(_MOST_ADDED, 1 - min_metric)
        limits.append(Limit("boxes_added", most, "the most", is_most=True))
    return limits
