"""Takes as many samples as suit a model, and sums them up."""

from collections.abc import Sequence

import numpy as np

from deploykit.device.session import LoadedModel
from deploykit.errors import DeviceError
from deploykit.workflows.results.bench import Latency

SECONDS_TO_SPEND = 3.0
# Long enough that an old kernel's clock, and the call itself, do not matter.
_LEAST_SAMPLE_SECONDS = 0.001
_ROUND_SECONDS = 0.3
_FEWEST_SAMPLES = 3
# An emulator's times are not worth the wait.
_EMULATED_SHARE = 0.1
_QUIET_SHARE = 0.02
_STRETCHES = 6


def warmed_up(model: LoadedModel, first_run: float) -> float:
    """Runs until caches and clocks have settled, and returns the seconds that a run then takes."""
    if first_run > SECONDS_TO_SPEND:
        return first_run
    estimate = max(model.time(1, 1)[0], 1e-6)
    runs = int(_ROUND_SECONDS / estimate)
    return max(model.time(runs, 1)[0], 1e-7) if runs else estimate


def sampled(model: LoadedModel, estimate: float) -> tuple[int, list[float]]:
    """The runs to a sample, and samples in milliseconds. No request nears the link's deadline."""
    runs = max(1, round(_LEAST_SAMPLE_SECONDS / estimate))
    times = list[float]()
    has_meter = "measure" in model.session.extensions
    seconds = SECONDS_TO_SPEND * (_EMULATED_SHARE if model.session.emulated else 1)
    while sum(times) * runs < seconds or len(times) < _FEWEST_SAMPLES:
        samples = int(_ROUND_SECONDS / (runs * estimate))
        if runs > 1:
            samples = max(samples, 2)
        # The meter spares a slow model the untimed run that each call of `time` starts with.
        use_meter = has_meter and samples <= 1
        fresh = [model.measure_run()] if use_meter else model.time(runs, max(1, samples))
        if min(fresh) > 0:
            times += fresh
            continue
        runs *= 2
        if runs * estimate > SECONDS_TO_SPEND:
            raise DeviceError(f"the clock of {model.session.device} does not advance")
    return runs, [1000 * seconds for seconds in times]


def summary(times: Sequence[float]) -> Latency:
    low, median, p90, p99 = map(float, np.percentile(times, [10, 50, 90, 99]))
    stretches = np.array_split(np.array(times), min(_STRETCHES, len(times)))
    halves = [_quiet(np.concatenate(stretches[start::2]).tolist()) for start in (0, 1)]
    return Latency(
        median,
        float(np.mean(times)),
        min(times),
        max(times),
        p90,
        p99,
        spread=(p90 - low) / median,
        quiet=_quiet(times),
        quiet_noise=max(halves) / min(halves) - 1,
    )


def _quiet(times: Sequence[float]) -> float:
    return float(np.mean(sorted(times)[: max(1, int(_QUIET_SHARE * len(times)))]))
