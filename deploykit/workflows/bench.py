"""The bench verb."""

import statistics
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from deploykit.bundle.folder import Bundle
from deploykit.device.selection import select_device
from deploykit.device.session import LoadedModel
from deploykit.support import progress
from deploykit.support.defaults import DEFAULT_TIMEOUT
from deploykit.support.files import PathLike
from deploykit.workflows.cases import Inputs, given_cases, recorded_case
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
    shapes: Mapping[str, Sequence[int]] | None = None,
    device: str | None = None,
    tracker: str | None = None,
    threads: int | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> BenchResult:
    """Measures the latency of an ONNX model or a bundle, by the device's own clock."""
    check_threads(threads)
    subject, target = resolve_subject(source, profile, shapes)
    place = select_device(target, device, tracker, timeout)
    with ExitStack() as stack:
        if not isinstance(subject, Bundle):
            # Imported here, so that a bundle does not wait for TVM.
            from deploykit.workflows.compilation import compiled_for_now

            subject = stack.enter_context(
                compiled_for_now(subject, target, shapes or {}, inputs)
            ).bundle
        case = (
            recorded_case(subject) if inputs is None else given_cases(inputs, subject.manifest)[0]
        )
        session = stack.enter_context(place.open())
        thread_count = session.use_threads(threads)
        model = session.load(program_of(subject))
        model.set_inputs(case.inputs)
        with progress.step(f"Timing on {session.device}"):
            runs_per_sample, times = _measure(model)
    return BenchResult(
        profile=target.name,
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
