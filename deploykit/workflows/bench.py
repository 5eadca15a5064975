"""The bench verb."""

import statistics
from contextlib import ExitStack
from typing import Unpack

from deploykit.device.selection import reached
from deploykit.device.session import LoadedModel
from deploykit.support import progress
from deploykit.support.files import PathLike
from deploykit.workflows.cases import Inputs, given_cases, recorded_case
from deploykit.workflows.options import Options
from deploykit.workflows.results import BenchResult, Latency
from deploykit.workflows.subjects import (
    check_threads,
    describe_tensors,
    program_of,
    resolve_subject,
)

_SECONDS_TO_SPEND = 2.0
# Long enough that the clock's resolution does not matter.
_LEAST_SAMPLE_SECONDS = 0.005
_FEWEST_SAMPLES, _MOST_SAMPLES = 3, 200


def bench(
    source: PathLike,
    *,
    profile: PathLike | None = None,
    inputs: Inputs | None = None,
    threads: int | None = None,
    **options: Unpack[Options],
) -> BenchResult:
    """Measures the latency of an ONNX model or a bundle, by the device's own clock."""
    check_threads(threads)
    subject = resolve_subject(source, profile, options)
    with ExitStack() as stack:
        device = stack.enter_context(reached(subject.profile, subject.request))
        bundle = stack.enter_context(subject.as_bundle(inputs))
        case = recorded_case(bundle) if inputs is None else given_cases(inputs, bundle.manifest)[0]
        session = stack.enter_context(device.open())
        thread_count = session.use_threads(threads)
        model = session.load(program_of(bundle))
        model.set_inputs(case.inputs)
        with progress.step(f"Timing on {session.device}"):
            runs_per_sample, times = _measure(model)
    return BenchResult(
        profile=subject.profile.name,
        device=session.device,
        emulated=session.emulated,
        threads=thread_count,
        inputs=describe_tensors(case.inputs),
        latency_ms=Latency(
            statistics.median(times), statistics.fmean(times), min(times), max(times)
        ),
        samples=len(times),
        runs_per_sample=runs_per_sample,
    )


def _measure(model: LoadedModel) -> tuple[int, list[float]]:
    """How many runs each sample averages, and the samples in milliseconds."""
    estimate = max(model.time(1, 1)[0], 1e-6)
    runs = max(1, round(_LEAST_SAMPLE_SECONDS / estimate))
    samples = min(max(round(_SECONDS_TO_SPEND / (runs * estimate)), _FEWEST_SAMPLES), _MOST_SAMPLES)
    return runs, [1000 * seconds for seconds in model.time(runs, samples)]
