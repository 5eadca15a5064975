"""The bench verb."""

import itertools
import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack, overload

from deploykit.device.selection import reached, share_ssh_options
from deploykit.device.transports.table import transport_of
from deploykit.errors import InputError
from deploykit.package.bundle.folder import Bundle
from deploykit.profile.lookup import load_profile
from deploykit.profile.schema import Profile
from deploykit.support.durations import parse_milliseconds
from deploykit.support.files import PathLike
from deploykit.workflows.bundles.subjects import Subject, check_threads, resolve_subject
from deploykit.workflows.options import Options, named_devices
from deploykit.workflows.results.bench import BenchResult, BenchTable
from deploykit.workflows.shared.cases import Inputs, given_cases, recorded_case
from deploykit.workflows.shared.programs import program_of
from deploykit.workflows.suites.generated_work import dependence_of_recorded_case
from deploykit.workflows.timing import baselines, limits
from deploykit.workflows.timing.estimates import Simulator
from deploykit.workflows.timing.measuring import Workload, measure


@overload
def bench(
    source: PathLike,
    *,
    profile: PathLike | None = None,
    inputs: Inputs | None = None,
    threads: int | None = None,
    baseline: PathLike | None = None,
    threshold: float | None = None,
    max_latency: str | None = None,
    **options: Unpack[Options],
) -> BenchResult: ...


@overload
def bench(
    source: PathLike | Sequence[PathLike],
    *,
    profile: PathLike | Sequence[PathLike] | None = None,
    inputs: Inputs | None = None,
    threads: int | Sequence[int] | None = None,
    devices: Sequence[str] | None = None,
    baseline: PathLike | None = None,
    threshold: float | None = None,
    max_latency: str | None = None,
    **options: Unpack[Options],
) -> BenchResult | BenchTable: ...


def bench(
    source: PathLike | Sequence[PathLike],
    *,
    profile: PathLike | Sequence[PathLike] | None = None,
    inputs: Inputs | None = None,
    threads: int | Sequence[int] | None = None,
    devices: Sequence[str] | None = None,
    baseline: PathLike | None = None,
    threshold: float | None = None,
    max_latency: str | None = None,
    **options: Unpack[Options],
) -> BenchResult | BenchTable:
    """Measures a model or a bundle by the device's own clock, and estimates its time on a board.

    A list of sources, of profiles or of threads, or `devices`, gives a table of every combination.
    `baseline` is an earlier result as JSON, and `threshold` the slowdown in percent that fails.
    Above `max_latency`, such as '30ms', it fails too: by the estimate, if the device is emulated.
    """
    sources: Sequence[PathLike] = _as_list(source)
    profiles: Sequence[PathLike | None] = _as_list(profile)
    counts: Sequence[int | None] = _as_list(threads)
    for count in counts:
        check_threads(count)
    if not sources or not profiles or not counts:
        raise InputError("there is nothing to measure: a list is empty")
    if threshold is not None and not (baseline is not None and 0 <= threshold < math.inf):
        raise InputError("--threshold is a percentage, and needs --baseline")
    limit = None if max_latency is None else parse_milliseconds(max_latency, "--max-latency")
    _check_names_differ(profiles)
    places, earlier = named_devices(options.get("device"), devices), None
    if baseline is not None:
        recorded = baselines.read_baseline(Path(baseline))
        if threads is None:
            recorded = baselines.on_one_thread(recorded)
        earlier = baselines.Baseline(Path(baseline), recorded, len(sources), len(places))

    def judged(result: BenchResult) -> BenchResult:
        if earlier is None:
            return result
        check = baselines.compared(result, earlier.counterpart(result), threshold)
        return replace(result, baseline=check, passed=not check.slower)

    planned, logins = [], share_ssh_options(places, options.get("ssh"))
    for each_source, each_profile, place in itertools.product(sources, profiles, places):
        for_place: Options = {**options, "device": place, "ssh": logins[place]}
        subject = resolve_subject(each_source, each_profile, for_place)
        board = subject.board
        if len(profiles) > 1:
            board = board.model_copy(update={"name": load_profile(each_profile).name})
        if limit and transport_of(subject.request.destination_for(board)).TRAITS.is_emulator:
            limits.check_time_is_estimated(board)
        planned.append((subject, board))
    results = []
    for subject, board in planned:
        with ExitStack() as stack:
            device = stack.enter_context(reached(subject.profile, subject.request))
            bundle = stack.enter_context(subject.as_bundle(inputs))
            workload = _workload(subject, bundle, board, inputs)
            if limit:
                limits.check_work_is_real(workload.source, workload.data_dependence)
            for count in counts:
                result = _with_core_share(measure(device, workload, count, judged), bundle)
                if limit and result.emulated:
                    limits.check_time_is_estimated(board)
                if limit and inputs is None:
                    result = limits.with_sizes_said(result, bundle.manifest.inputs)
                results.append(limits.held_to(result, limit) if limit else result)
    if earlier:
        earlier.check_all_measured(results)
    if sources is not source and profiles is not profile and counts is not threads and not devices:
        return results[0]
    passed = all(result.passed for result in results)
    return BenchTable(tuple(results), passed, least_fast_enough=limits.least_fast_enough(results))


def _with_core_share(result: BenchResult, bundle: Bundle) -> BenchResult:
    """On a real device, every thread counts as busy for the whole run."""
    sounds, estimate = bundle.manifest.steps.sounds.values(), result.estimate
    if not sounds:
        return result
    step_ms, share = 1000 * min(sound.seconds for sound in sounds), None
    if not result.emulated:
        share = result.latency_ms.mean * result.threads / step_ms
    elif estimate and estimate.clock_mhz:
        share = estimate.cycles / (1000 * estimate.clock_mhz) / step_ms
    return replace(result, step_ms=step_ms, core_share=share)


def _as_list(given: object) -> Sequence[Any]:
    return given if isinstance(given, Sequence) and not isinstance(given, str) else [given]


def _check_names_differ(profiles: Sequence[PathLike | None]) -> None:
    """Rows and baselines know a profile by its name."""
    names = [load_profile(profile).name for profile in profiles] if profiles[1:] else []
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"--profile is given twice for '{name}'", "Give each its own name.")


def _workload(subject: Subject, bundle: Bundle, board: Profile, inputs: Inputs | None) -> Workload:
    case = recorded_case(bundle) if inputs is None else given_cases(inputs, bundle.manifest)[0]
    return Workload(
        source=str(subject.source.path if isinstance(subject.source, Bundle) else subject.source),
        bundle=bundle,
        inputs=case.inputs,
        data_dependence=dependence_of_recorded_case(bundle) if inputs is None else (),
        board=board,
        simulator=Simulator(program_of(bundle), case.inputs, subject.request),
    )
