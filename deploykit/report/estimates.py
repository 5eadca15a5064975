"""The words for an estimate, which the text and the HTML of `bench` share."""

from collections.abc import Sequence

from deploykit.report import layout
from deploykit.workflows.results.bench import (
    BenchResult,
    BenchTable,
    FastEnough,
    KernelTime,
    TimeEstimate,
)

# A kernel is said to wait for memory if that takes this share of its cycles.
_MEMORY_BOUND = 0.25
_WIDEST_ERROR = 0.9


def core(estimate: TimeEstimate) -> str:
    clock = f" at {estimate.clock_mhz:,g} MHz" if estimate.clock_mhz else ""
    return _title(estimate) + clock


def time(estimate: TimeEstimate) -> str:
    if estimate.ms is None:
        return f"{estimate.elapsed_cycles:,} cycles"
    return f"{layout.rough(estimate.ms)} ms ± {estimate.median_error:.0%}"


def beside_measured(estimate: TimeEstimate, measured_ms: float) -> str:
    text = f"{time(estimate)} for the {core(estimate)}"
    if estimate.ms:
        text += f", which is {estimate.ms / measured_ms - 1:+.0%} from the measured time"
    return text


def error(found: Sequence[TimeEstimate]) -> str:
    """It is one for all cores, so this says which of these it was not measured on."""
    first = found[0]
    text = (
        f"{first.median_error:.0%} in the median and at most {first.ninth_decile_error:.0%} for "
        f"nine in ten, over {first.published_times} published times of real boards on one thread"
    )
    unchecked = dict.fromkeys(_title(e) for e in found if not e.published_times_of_core)
    if unchecked:
        text += f"; it may be larger on the {', '.join(unchecked)}, for which there are none"
    return text


def _title(estimate: TimeEstimate) -> str:
    # It brings pydantic, which would double the time that --help takes.
    from deploykit.estimate.cores import all_cores

    return all_cores()[estimate.core].title


def span_ms(result: BenchResult) -> tuple[float, float]:
    """Where its latency on a board most likely lies."""
    estimate = result.estimate
    if result.emulated and estimate and estimate.ms:
        # An error is a share of the real time, and not of the estimate.
        share = min(estimate.ninth_decile_error, _WIDEST_ERROR)
        return estimate.ms / (1 + share), estimate.ms / (1 - share)
    return result.latency_ms.min, result.latency_ms.p99


def latest_ms(results: Sequence[BenchResult]) -> float:
    return max(span_ms(result)[1] for result in results)


def rate(kernel: KernelTime) -> str:
    """Its multiply-adds a cycle, beside the peak."""
    reached, peak = kernel.multiply_adds_per_cycle, kernel.peak_multiply_adds_per_cycle
    if reached is None:
        return "-"
    return f"{reached:.2f} of {peak:.3g}" if peak else f"{reached:.2f}"


def waiting(kernel: KernelTime) -> str:
    if not kernel.cycles or kernel.waiting_cycles is None:
        return "-"
    share = kernel.waiting_cycles / kernel.cycles
    return f"{'yes' if share >= _MEMORY_BOUND else 'no'} ({share:.0%})"


def against_limit(result: BenchResult) -> str | None:
    if result.max_latency_ms is None or result.board_ms is None:
        return None
    verdict = "Fast enough" if result.is_fast_enough else "TOO SLOW"
    how = "estimated" if result.emulated else "measured"
    return (
        f"{verdict}: {layout.figure(result.board_ms)} ms {how}, and the limit is "
        f"{layout.figure(result.max_latency_ms)} ms.{_close_call(result)}"
    )


def choices(table: BenchTable) -> list[str]:
    """A sentence for each source, if there was a limit."""
    limited = [result for result in table.results if result.max_latency_ms is not None]
    sentences = []
    for source in dict.fromkeys(result.source for result in limited):
        limit = f"{source} within {layout.figure(limited[0].max_latency_ms or 0)} ms"
        chosen = (
            r
            for r in limited
            if r.source == source
            and FastEnough(source, r.profile, r.device, r.threads) in table.least_fast_enough
        )
        if least := next(chosen, None):
            board = least.profile if least.emulated else f"{least.profile} on {least.device}"
            sentences.append(
                f"The slowest board that runs {limit} is {board}, with {least.threads} "
                f"thread(s).{_close_call(least)}"
            )
        else:
            sentences.append(f"None of these runs {limit}.")
    return sentences


def _close_call(result: BenchResult) -> str:
    low, high = span_ms(result)
    if result.emulated and low <= (result.max_latency_ms or 0) <= high:
        return " The margin is within the estimate's error, so check it on a board."
    return ""
