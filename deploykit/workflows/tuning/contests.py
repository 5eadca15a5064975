"""Measures builds against each other on one device, in turns, so that noise hits all alike."""

import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from deploykit.device.rpc import RemoteError
from deploykit.device.session import LoadedModel
from deploykit.device.tracing import can_trace, traced_runs
from deploykit.errors import DeviceError
from deploykit.model.tensors import Tensors
from deploykit.workflows.comparison import ROUNDING_ROOM, severity
from deploykit.workflows.timing.kernels import lengths_by_kernel
from deploykit.workflows.tuning.builds import Build
from deploykit.workflows.tuning.farm import Station

_FEWEST_TURNS, _MOST_TURNS = 3, 60
_SAMPLES_A_TURN = 3
# A candidate this much slower after two turns is given up.
_HOPELESS = 1.15


class WrongValues(RemoteError):
    """A candidate's results are not the default's."""


@dataclass(frozen=True)
class Rules:
    precision: str
    may_flip: bool
    flush_bytes: int
    """A layer that runs alone would otherwise find its weights in cache, as it never does."""


@dataclass(frozen=True)
class Standing:
    cost: float
    ratio: float
    """To the first build's."""
    wins: float
    """The share of turns in which it beat the first."""
    by_kernel: list[float]
    is_traced: bool
    outputs: Tensors


def layer_ratio(
    station: Station,
    default: Build,
    candidate: Build,
    inputs: Tensors,
    rules: Rules,
    seconds: float,
) -> float:
    with _tried(station, [default, candidate], inputs) as (models, (expected, actual)):
        if worst_severity(actual, expected, rules) > 1:
            raise WrongValues("it computed other values than the default schedule")
        if station.meter.counting:
            return models[1].measure_run() / models[0].measure_run()
        ratios = list[float]()
        for _ in range(_turns(seconds, 2 * (_SAMPLES_A_TURN + 1) * models[0].measure_run())):
            first, second = (
                min(model.time(1, _SAMPLES_A_TURN, rules.flush_bytes)) for model in models
            )
            ratios.append(max(second, 1e-9) / max(first, 1e-9))
            if len(ratios) > 1 and min(ratios) > _HOPELESS:
                break
        return statistics.median(ratios)


def standings(
    station: Station, builds: Sequence[Build], inputs: Tensors, seconds: float
) -> list[Standing]:
    """For whole models. A stock server, which cannot trace, gives each kernel its share of work."""
    with _tried(station, builds, inputs) as (models, outputs):
        costs = [[model.measure_run()] for model in models]
        turns = 1 if station.meter.counting else _turns(seconds / 2, sum(cost[0] for cost in costs))
        for _ in range(turns - 1):
            for model, history in zip(models, costs, strict=True):
                history.append(model.measure_run())
        traces = [
            [traced_runs(m, 1)[0] for m in models]
            for _ in range(turns if can_trace(models[0]) else 0)
        ]
    results = []
    for index, (build, history) in enumerate(zip(builds, costs, strict=True)):
        ratios = [cost / max(first, 1e-9) for cost, first in zip(history, costs[0], strict=True)]
        work = [float(sum(term.factor for term in k.work)) for k, _ in build.description.running]
        lengths = lengths_by_kernel([turn[index] for turn in traces])
        by_kernel = list(map(statistics.median, lengths)) if traces else work
        wins = statistics.fmean(ratio < 1 for ratio in ratios)
        results.append(
            Standing(
                statistics.median(history),
                statistics.median(ratios),
                wins,
                by_kernel,
                bool(traces),
                outputs[index],
            )
        )
    return results


def worst_severity(actual: Tensors, expected: Tensors, rules: Rules) -> float:
    """As a multiple of what rounding explains, with room for sums that cancel."""
    return (
        max(
            severity(actual[name], array, rules.precision, rules.may_flip)
            for name, array in expected.items()
        )
        / ROUNDING_ROOM
    )


def _turns(seconds: float, each: float) -> int:
    return min(max(_FEWEST_TURNS, int(seconds / max(each, 1e-6))), _MOST_TURNS)


@contextmanager
def _tried(
    station: Station, builds: Sequence[Build], inputs: Tensors
) -> Iterator[tuple[list[LoadedModel], list[Tensors]]]:
    """The builds, ready to be measured, and what they compute on the device."""
    models, outputs = list[LoadedModel](), list[Tensors]()
    try:
        for session in dict.fromkeys((station.session, station.meter)):
            for build in builds:
                models.append(session.load(build.program))
                outputs.append(models[-1].run(inputs))
        yield models[-len(builds) :], outputs[: len(builds)]
    finally:
        with suppress(DeviceError):
            for model in models:
                model.release()
