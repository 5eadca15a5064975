"""The bench verb."""

import functools
import math
import statistics
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Unpack, overload

from deploykit.device.counting import counting_session
from deploykit.device.runners.static import RunnerModel
from deploykit.device.selection import DeviceRequest, reached
from deploykit.device.tracing import Trace, can_trace, traced_runs
from deploykit.device.transports.base import Device
from deploykit.errors import InputError, ToolError
from deploykit.package.bundle import folder
from deploykit.package.bundle.folder import Bundle
from deploykit.support import progress
from deploykit.support.files import PathLike
from deploykit.workflows.bundles.subjects import check_threads, resolve_subject
from deploykit.workflows.options import Options, named_devices
from deploykit.workflows.results.bench import BenchResult, BenchTable
from deploykit.workflows.shared.cases import (
    Case,
    Inputs,
    describe_tensors,
    given_cases,
    recorded_case,
)
from deploykit.workflows.shared.programs import program_of
from deploykit.workflows.suites.generated_work import asking_for_inputs, dependence_of_recorded_case
from deploykit.workflows.timing import baselines, noise, sampling
from deploykit.workflows.timing.kernels import kernel_times

# More rounds of samples, while times are unsteady or slower than the baseline's.
_SECOND_LOOKS = 5
_STEADY = 0.03
_TRACING_SECONDS = 1.0
_MOST_TRACES = 100


@overload
def bench(
    source: PathLike,
    *,
    profile: PathLike | None = None,
    inputs: Inputs | None = None,
    threads: int | None = None,
    baseline: PathLike | None = None,
    threshold: float | None = None,
    **options: Unpack[Options],
) -> BenchResult: ...


@overload
def bench(
    source: PathLike | Sequence[PathLike],
    *,
    profile: PathLike | None = None,
    inputs: Inputs | None = None,
    threads: int | Sequence[int] | None = None,
    devices: Sequence[str] | None = None,
    baseline: PathLike | None = None,
    threshold: float | None = None,
    **options: Unpack[Options],
) -> BenchResult | BenchTable: ...


def bench(
    source: PathLike | Sequence[PathLike],
    *,
    profile: PathLike | None = None,
    inputs: Inputs | None = None,
    threads: int | Sequence[int] | None = None,
    devices: Sequence[str] | None = None,
    baseline: PathLike | None = None,
    threshold: float | None = None,
    **options: Unpack[Options],
) -> BenchResult | BenchTable:
    """Measures an ONNX model or a bundle, in all and by kernel, by the device's own clock.

    A list of sources or of threads, or `devices`, gives a table of every combination. `baseline`
    is an earlier result as JSON, and `threshold` the slowdown in percent that fails.
    """
    sources = [source] if isinstance(source, str) or not isinstance(source, Sequence) else source
    counts: Sequence[int | None] = threads if isinstance(threads, Sequence) else [threads]
    for count in counts:
        check_threads(count)
    if not sources or not counts:
        raise InputError("there is nothing to measure: a list is empty")
    if threshold is not None and not (baseline is not None and 0 <= threshold < math.inf):
        raise InputError("--threshold is a percentage, and needs --baseline")
    places, earlier = named_devices(options.get("device"), devices), None
    if baseline is not None:
        recorded = baselines.read_baseline(Path(baseline))
        earlier = baselines.Baseline(Path(baseline), recorded, len(sources), len(places))

    def judged(result: BenchResult) -> BenchResult:
        if earlier is None:
            return result
        check = baselines.compared(result, earlier.counterpart(result), threshold)
        return replace(result, baseline=check, passed=not check.slower)

    subjects = [
        resolve_subject(s, profile, {**options, "device": d}) for s in sources for d in places
    ]
    results = []
    for subject in subjects:
        with ExitStack() as stack:
            device = stack.enter_context(reached(subject.profile, subject.request))
            bundle = stack.enter_context(subject.as_bundle(inputs))
            case = (
                recorded_case(bundle) if inputs is None else given_cases(inputs, bundle.manifest)[0]
            )
            name = str(
                subject.source.path if isinstance(subject.source, Bundle) else subject.source
            )
            counter = functools.cache(functools.partial(_counts, bundle, case, subject.request))
            dependence = dependence_of_recorded_case(bundle) if inputs is None else ()
            for count in counts:
                result = _measure(device, bundle, case, count, name, counter, judged)
                warnings = (*asking_for_inputs(dependence), *result.warnings)
                results.append(replace(result, data_dependence=dependence, warnings=warnings))
    if earlier:
        earlier.check_all_measured(results)
    if sources is not source and counts is not threads and not devices:
        return results[0]
    return BenchTable(tuple(results), all(result.passed for result in results))


def _measure(
    device: Device,
    bundle: Bundle,
    case: Case,
    threads: int | None,
    source: str,
    counter: Callable[[], tuple[int, Trace] | str],
    judged: Callable[[BenchResult], BenchResult],
) -> BenchResult:
    with device.open() as session:
        thread_count = session.use_threads(threads)
        model = session.load(program_of(bundle))
        model.set_inputs(case.inputs)
        with progress.step(f"Timing on {session.device}"):
            first = model.measure_run()
            estimate = sampling.warmed_up(model, first)
            before = noise.read_state(model.session)
            runs, times = sampling.sampled(model, estimate)
            after = noise.read_state(model.session)
        counted = counter() if session.emulated else None
        warnings = list(device.notes)
        if isinstance(counted, str):
            warnings.append(counted)
        instructions, counts = counted if isinstance(counted, tuple) else (None, None)
        if isinstance(model, RunnerModel):
            weight_bytes = model.runner.weight_bytes
            library_bytes = model.runner.path.stat().st_size - weight_bytes
        else:
            weight_bytes = (bundle.path / folder.PARAMS).stat().st_size
            library_bytes = (bundle.path / folder.LIBRARY).stat().st_size
        result = BenchResult(
            profile=bundle.manifest.profile.name,
            device=session.device,
            emulated=session.emulated,
            threads=thread_count,
            inputs=describe_tensors(case.inputs),
            latency_ms=sampling.summary(times),
            samples=len(times),
            runs_per_sample=runs,
            source=source,
            load_ms=1000 * model.load_seconds,
            send_weights_ms=1000 * model.weight_seconds,
            first_run_ms=1000 * first,
            peak_memory_bytes=noise.peak_memory(after, session.emulated),
            library_bytes=library_bytes,
            weight_bytes=weight_bytes,
            aot=isinstance(model, RunnerModel),
            instructions=instructions,
            warnings=tuple(warnings),
        )
        may_look_again = not session.emulated and estimate <= sampling.SECONDS_TO_SPEND
        for _ in range(_SECOND_LOOKS if may_look_again else 0):
            if judged(result).passed and result.latency_ms.quiet_noise < _STEADY:
                break
            with progress.step("Timing again, to tell the model's time from noise"):
                times += sampling.sampled(model, estimate)[1]
            result = replace(result, latency_ms=sampling.summary(times), samples=len(times))
        if can_trace(model):
            traces = traced_runs(model, min(max(1, int(_TRACING_SECONDS / estimate)), _MOST_TRACES))
            kernels = kernel_times(traces, bundle.manifest.kernels, counts)
            result = replace(
                result, kernels=kernels, traced_ms=1000 * statistics.median(t.total for t in traces)
            )
    if not session.emulated:
        warnings += noise.disturbances(before, after)
        warnings += noise.spread_warning(result.latency_ms)
    return judged(
        replace(result, runs_per_second=1000 / result.latency_ms.mean, warnings=tuple(warnings))
    )


def _counts(bundle: Bundle, case: Case, request: DeviceRequest) -> tuple[int, Trace] | str:
    """The instructions of a run and its kernels, by this machine's QEMU, or why there are none."""
    try:
        with (
            counting_session(bundle.manifest.profile, request.timeout, request.aot) as session,
            progress.step("Counting instructions"),
        ):
            model = session.load(program_of(bundle))
            model.set_inputs(case.inputs)
            model.invoke()
            return int(model.measure_run()), traced_runs(model, 1)[0]
    except ToolError as error:
        return f"Instructions were not counted: {error.message}."
