"""One result of `bench`: a model's times on a device, and what QEMU makes of the same run."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace

from deploykit.data.tensors import Tensors
from deploykit.device.runners.static import RunnerModel
from deploykit.device.session import LoadedModel
from deploykit.device.tracing import Trace, can_trace, traced_runs
from deploykit.device.transports.base import Device
from deploykit.package.bundle import folder
from deploykit.package.bundle.folder import Bundle
from deploykit.profile.schema import Profile
from deploykit.support import progress
from deploykit.workflows.results.bench import BenchResult
from deploykit.workflows.shared.cases import describe_tensors
from deploykit.workflows.shared.programs import program_of
from deploykit.workflows.suites.generated_work import asking_for_inputs
from deploykit.workflows.timing import noise, sampling
from deploykit.workflows.timing.estimates import Simulator
from deploykit.workflows.timing.kernels import kernel_times

# More rounds of samples, while times are unsteady or slower than the baseline's.
_SECOND_LOOKS = 5
_STEADY = 0.03
_TRACING_SECONDS = 1.0
_MOST_TRACES = 100

Judge = Callable[[BenchResult], BenchResult]


@dataclass(frozen=True)
class Workload:
    source: str
    bundle: Bundle
    inputs: Tensors
    data_dependence: tuple[str, ...]
    board: Profile
    """The bundle's profile, with the name and the figures of the board to estimate for."""
    simulator: Simulator


def measure(device: Device, workload: Workload, threads: int | None, judged: Judge) -> BenchResult:
    with device.open() as session:
        # An emulator's cores are this machine's, and no result should depend on those.
        count = session.use_threads(threads or (1 if session.emulated else None))
        model = session.load(program_of(workload.bundle))
        model.set_inputs(workload.inputs)
        result, traces = _timed(model, session.device, workload, count, judged)
        facts = None if session.emulated else session.full_facts()
    # After the session, so that a pool has its device back meanwhile.
    if facts is None:
        simulation = workload.simulator.in_place_of(workload.board, count)
    else:
        simulation = workload.simulator.beside(workload.board, count, facts)
    if traces:
        kernels = kernel_times(
            traces,
            workload.bundle.manifest.kernels,
            simulation.kernel_instructions,
            simulation.by_kernel,
            simulation.estimate.threads if simulation.estimate else 1,
        )
        traced_ms = 1000 * statistics.median(trace.total for trace in traces)
        result = replace(result, kernels=kernels, traced_ms=traced_ms)
    doubts = asking_for_inputs(workload.data_dependence)
    return judged(
        replace(
            result,
            instructions=simulation.instructions,
            estimate=simulation.estimate,
            why_no_estimate=simulation.why_no_estimate,
            warnings=(*doubts, *device.notes, *simulation.warnings, *result.warnings),
        )
    )


def _timed(
    model: LoadedModel, device: str, workload: Workload, threads: int, judged: Judge
) -> tuple[BenchResult, list[Trace]]:
    """By the device's own clock."""
    emulated = model.session.emulated
    with progress.step(f"Timing on {device}"):
        first = model.measure_run()
        seconds = sampling.warmed_up(model, first)
        before = noise.read_state(model.session)
        runs, times = sampling.sampled(model, seconds)
        after = noise.read_state(model.session)
    library_bytes, weight_bytes = _sizes(model, workload.bundle)
    result = BenchResult(
        profile=workload.board.name,
        device=device,
        emulated=emulated,
        threads=threads,
        inputs=describe_tensors(workload.inputs),
        latency_ms=sampling.summary(times),
        samples=len(times),
        runs_per_sample=runs,
        source=workload.source,
        load_ms=1000 * model.load_seconds,
        send_weights_ms=1000 * model.weight_seconds,
        first_run_ms=1000 * first,
        peak_memory_bytes=noise.peak_memory(after, emulated),
        library_bytes=library_bytes,
        weight_bytes=weight_bytes,
        aot=isinstance(model, RunnerModel),
        data_dependence=workload.data_dependence,
    )
    may_look_again = not emulated and seconds <= sampling.SECONDS_TO_SPEND
    for _ in range(_SECOND_LOOKS if may_look_again else 0):
        if judged(result).passed and result.latency_ms.quiet_noise < _STEADY:
            break
        with progress.step("Timing again, to tell the model's time from noise"):
            times += sampling.sampled(model, seconds)[1]
        result = replace(result, latency_ms=sampling.summary(times), samples=len(times))
    result = replace(result, runs_per_second=1000 / result.latency_ms.mean)
    if not emulated:
        warnings = noise.disturbances(before, after) + noise.spread_warning(result.latency_ms)
        result = replace(result, warnings=tuple(warnings))
    traced = 1 if emulated else min(max(1, int(_TRACING_SECONDS / seconds)), _MOST_TRACES)
    return result, traced_runs(model, traced) if can_trace(model) else []


def _sizes(model: LoadedModel, bundle: Bundle) -> tuple[int, int]:
    """Of the code and of the weights."""
    if isinstance(model, RunnerModel):
        weight_bytes = model.runner.weight_bytes
        return model.runner.path.stat().st_size - weight_bytes, weight_bytes
    library, params = bundle.path / folder.LIBRARY, bundle.path / folder.PARAMS
    return library.stat().st_size, params.stat().st_size
