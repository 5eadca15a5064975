"""Measures builds against each other on one device, in turns, so that noise hits all alike."""

import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from deploykit.data.tensors import Tensors
from deploykit.device.rpc import RemoteError
from deploykit.device.session import LoadedModel, Session
from deploykit.device.tracing import Trace, can_trace, traced_runs
from deploykit.errors import DeviceError
from deploykit.workflows.judging.comparison import ROUNDING_ROOM, severity
from deploykit.workflows.timing.kernels import lengths_by_kernel
from deploykit.workflows.tuning.builds import Build
from deploykit.workflows.tuning.farm import Lease

_FEWEST_TURNS, _MOST_TURNS = 3, 60
_SAMPLES_A_TURN = 3
# A candidate this much slower after two turns is given up.
_GIVE_UP_RATIO = 1.15


class WrongValues(RemoteError):
    """A candidate's results are not the default's."""


@dataclass(frozen=True)
class MeasureOptions:
    precision: str
    is_quantized: bool
    flush_bytes: int
    """A layer that runs alone would otherwise find its weights in cache, as it never does."""


@dataclass(frozen=True)
class Measurement:
    """Of one build of a whole model, beside the first of those that were measured with it."""

    cost: float
    ratio: float
    """Its cost over the first build's."""
    win_rate: float
    """The share of turns in which it beat the first."""
    by_kernel: list[float]
    is_traced: bool
    """If not, `by_kernel` holds counts of operations, and not measured costs."""
    outputs: Tensors


def layer_ratio(
    lease: Lease,
    default: Build,
    candidate: Build,
    inputs: Tensors,
    options: MeasureOptions,
    seconds: float,
) -> float:
    """A candidate's cost over the default's. Raises WrongValues if their results differ."""
    with _loaded(lease, [default, candidate], inputs) as (models, outputs):
        default_model, candidate_model = models
        expected, actual = outputs
        if worst_severity(actual, expected, options) > 1:
            raise WrongValues("it computed other values than the default schedule")
        if estimator := lease.estimator:
            before, after = (estimator.estimate(build, inputs) for build in (default, candidate))
            return after.cycles / before.cycles
        if lease.meter.counting:
            return candidate_model.measure_run() / default_model.measure_run()

        def fastest(model: LoadedModel) -> float:
            return max(min(model.time(1, _SAMPLES_A_TURN, options.flush_bytes)), 1e-9)

        turn_seconds = 2 * (_SAMPLES_A_TURN + 1) * default_model.measure_run()
        ratios = list[float]()
        for _ in range(_turns(seconds, turn_seconds)):
            default_seconds = fastest(default_model)
            ratios.append(fastest(candidate_model) / default_seconds)
            if len(ratios) > 1 and min(ratios) > _GIVE_UP_RATIO:
                break
        return statistics.median(ratios)


def measure_models(
    lease: Lease, builds: Sequence[Build], inputs: Tensors, seconds: float
) -> list[Measurement]:
    """Measures whole models, in all and by kernel, for about so many seconds."""
    with _loaded(lease, builds, inputs) as (models, outputs):
        if estimator := lease.estimator:
            found = [estimator.estimate(build, inputs, per_kernel=True) for build in builds]
            costs = [[float(estimate.cycles)] for estimate in found]
            traces = [[estimate.kernels] if estimate.kernels else [] for estimate in found]
        else:
            costs, traces = _in_turns(models, lease.meter.counting, seconds)
    measurements = []
    for index, build in enumerate(builds):
        pairs = zip(costs[index], costs[0], strict=True)
        ratios = [cost / max(first, 1e-9) for cost, first in pairs]
        measurements.append(
            Measurement(
                cost=statistics.median(costs[index]),
                ratio=statistics.median(ratios),
                win_rate=statistics.fmean(ratio < 1 for ratio in ratios),
                by_kernel=_cost_by_kernel(build, traces[index]),
                is_traced=bool(traces[index]),
                outputs=outputs[index],
            )
        )
    return measurements


def _in_turns(
    models: Sequence[LoadedModel], is_counted: bool, seconds: float
) -> tuple[list[list[float]], list[list[Trace]]]:
    """Each model's cost and trace in each turn."""
    costs = [[model.measure_run()] for model in models]
    turn_cost = sum(history[0] for history in costs)
    turns = 1 if is_counted else _turns(seconds / 2, turn_cost)
    for _ in range(turns - 1):
        for model, history in zip(models, costs, strict=True):
            history.append(model.measure_run())
    traces: list[list[Trace]] = [[] for _ in models]
    if can_trace(models[0]):
        for _ in range(turns):
            for model, own_traces in zip(models, traces, strict=True):
                own_traces += traced_runs(model, 1)
    return costs, traces


def worst_severity(actual: Tensors, expected: Tensors, options: MeasureOptions) -> float:
    """The largest difference, as a multiple of what rounding explains in sums that cancel."""
    worst = max(
        severity(actual[name], array, options.precision, options.is_quantized)
        for name, array in expected.items()
    )
    return worst / ROUNDING_ROOM


def _cost_by_kernel(build: Build, traces: Sequence[Trace]) -> list[float]:
    kernels = [kernel for kernel, _ in build.description.running]
    if traces:
        names = [kernel.name for kernel in kernels]
        return [statistics.median(lengths) for lengths in lengths_by_kernel(traces, names)]
    # A stock server cannot trace, so each kernel gets its share of the work.
    return [float(sum(term.factor for term in kernel.work)) for kernel in kernels]


def _turns(seconds: float, each: float) -> int:
    return min(max(_FEWEST_TURNS, int(seconds / max(each, 1e-6))), _MOST_TURNS)


@contextmanager
def _loaded(
    lease: Lease, builds: Sequence[Build], inputs: Tensors
) -> Iterator[tuple[list[LoadedModel], list[Tensors]]]:
    """Yields the builds, ready to be measured on the meter, and what they compute on the device."""
    to_release = list[LoadedModel]()

    def load_and_run(session: Session) -> tuple[list[LoadedModel], list[Tensors]]:
        models = []
        outputs = list[Tensors]()
        for build in builds:
            model = session.load(build.program)
            to_release.append(model)
            models.append(model)
            outputs.append(model.run(inputs))
        return models, outputs

    try:
        models, outputs = load_and_run(lease.session)
        if lease.meter is not lease.session:
            models, _ = load_and_run(lease.meter)
        yield models, outputs
    finally:
        with suppress(DeviceError):
            for model in to_release:
                model.release()
