"""Holds results to a longest latency. One that cannot be held to it is an error, never a pass."""

from collections.abc import Sequence
from dataclasses import replace

from deploykit.data.tensors import TensorSpec
from deploykit.errors import InputError, ToolError
from deploykit.estimate.cores import find_core, why_no_core
from deploykit.profile.schema import Profile
from deploykit.workflows.results.bench import BenchResult, FastEnough
from deploykit.workflows.suites.generated_work import asking_for_inputs

_REFUSAL = "the latency cannot be held to a limit"
_ON_A_BOARD = "measure it on a board with --device"


def check_time_is_estimated(profile: Profile) -> None:
    """For a profile that is to be emulated."""
    if not find_core(profile):
        raise InputError(
            f"{_REFUSAL} on {profile.name}. {why_no_core(profile)}", f"Instead, {_ON_A_BOARD}."
        )
    if not profile.clock_mhz:
        raise InputError(
            f"{_REFUSAL} on {profile.name}, which has no 'clock_mhz'",
            f"Use a board's profile, add that key to one of your own, or {_ON_A_BOARD}.",
        )


def check_work_is_real(source: str, data_dependence: Sequence[str]) -> None:
    for doubt in asking_for_inputs(data_dependence, "--inputs, or a CI file's 'inputs'"):
        raise InputError(f"{source}: {_REFUSAL}", doubt)


def held_to(result: BenchResult, limit_ms: float) -> BenchResult:
    if result.board_ms is None:
        raise ToolError(f"{_REFUSAL} on {result.profile}", result.why_no_estimate)
    limited = replace(result, max_latency_ms=limit_ms)
    return replace(limited, passed=result.passed and limited.is_fast_enough)


def with_sizes_said(result: BenchResult, specs: Sequence[TensorSpec]) -> BenchResult:
    """For inputs that the user did not give: a limit holds only for the sizes that were run."""
    free = {spec.name for spec in specs if not all(isinstance(size, int) for size in spec.shape)}
    shapes = ", ".join(f"{t.name} {list(t.shape)}" for t in result.inputs if t.name in free)
    if not shapes:
        return result
    warning = (
        f"The model has free sizes, and the limit was judged only for {shapes}. For others, give "
        "a shape or inputs."
    )
    return replace(result, warnings=(*result.warnings, warning))


def least_fast_enough(results: Sequence[BenchResult]) -> tuple[FastEnough, ...]:
    """For each source, the slowest board that is within the limit, with the fewest threads."""
    least: dict[str, BenchResult] = {}
    within = [result for result in results if result.is_fast_enough]
    for result in sorted(
        within, key=lambda result: (-_fastest_ms(result, results), result.threads)
    ):
        least.setdefault(result.source, result)
    return tuple(FastEnough(r.source, r.profile, r.device, r.threads) for r in least.values())


def _fastest_ms(result: BenchResult, results: Sequence[BenchResult]) -> float:
    """The best that its board does for its source, with any of the numbers of threads."""
    board = result.source, result.profile, result.device
    return min(r.board_ms or 0 for r in results if (r.source, r.profile, r.device) == board)
