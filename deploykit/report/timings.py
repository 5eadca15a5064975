"""The results of bench and tune, as plain text."""

from collections.abc import Sequence

from deploykit.report import layout
from deploykit.report.layout import figure
from deploykit.workflows.results.bench import BaselineCheck, BenchResult, BenchTable
from deploykit.workflows.results.tune import TuneResult

_MOST_CHANGES = 8
_EMULATED = "Emulated times measure QEMU on this machine, not the target's hardware."


def results_of(result: BenchResult | BenchTable) -> Sequence[BenchResult]:
    return result.results if isinstance(result, BenchTable) else [result]


def label(result: BenchResult) -> str:
    place = layout.place(result.profile, result.device, result.emulated)
    threads = f"{result.threads} thread{'s' * (result.threads > 1)}"
    return f"{result.source} on {place}, {threads}{_doubt(result)}"


def _doubt(result: BenchResult) -> str:
    return layout.ON_GENERATED_INPUTS if result.data_dependence else ""


def bench_text(result: BenchResult | BenchTable, per_op: bool = False) -> str:
    results = results_of(result)
    lines = _side_by_side(results) if results[1:] else _one(results[0])
    for number, r in enumerate(results, 1):
        details = [*(_kernels(r) if per_op else []), *(_baseline(r.baseline) if r.baseline else [])]
        details += [f"Warning: {warning}" for warning in r.warnings]
        lines += ["", f"{number}. {label(r)}"] * bool(results[1:] and details) + details
    return layout.lines(*lines, *layout.notes([_EMULATED] * any(r.emulated for r in results)))


def _one(r: BenchResult) -> list[str]:
    latency, mark = r.latency_ms, " (emulated)" * r.emulated
    doubt, memory = _doubt(r), "memory" if r.emulated else "peak memory"
    rows = [
        (
            "load",
            f"{figure(r.load_ms)} ms{mark}, after {figure(r.send_weights_ms)} ms to place the "
            "weights",
        ),
        ("first run", f"{figure(r.first_run_ms)} ms{mark}"),
        ("latency", f"{figure(latency.median)} ms median{mark}{doubt}"),
        ("slowest", f"p90 {figure(latency.p90)} ms, p99 {figure(latency.p99)} ms{mark}"),
        ("spread", f"{latency.spread:.1%}, from {figure(latency.min)} to {figure(latency.max)} ms"),
        ("throughput", f"{figure(r.runs_per_second)} runs a second{mark}"),
        *([("instructions", f"{r.instructions:,} a run{doubt}")] if r.instructions else []),
        *([(memory, _memory(r) + doubt)] if r.peak_memory_bytes else []),
        ("sizes", f"code {layout.size(r.library_bytes)}, weights {layout.size(r.weight_bytes)}"),
        ("samples", f"{r.samples}, of {r.runs_per_sample} run(s) each"),
        ("threads", str(r.threads)),
        *(("input", layout.tensor(tensor)) for tensor in r.inputs),
    ]
    return [f"Timed on {layout.place(r.profile, r.device, r.emulated)}.", *layout.table(rows)]


def _side_by_side(results: Sequence[BenchResult]) -> list[str]:
    """A row is compared with the first of its kind, since emulated times say little."""
    counted = [(n, r) for n, r in enumerate(results, 1) if r.emulated]
    timed = [(n, r) for n, r in enumerate(results, 1) if not r.emulated]
    if counted and timed:
        return [*_by_time(timed), "", *_by_instructions(counted)]
    return _by_instructions(counted) if counted else _by_time(timed)


def _by_time(results: Sequence[tuple[int, BenchResult]]) -> list[str]:
    first_number, first = results[0]
    ratio = "to first" if first_number == 1 else f"to no. {first_number}"
    rows = [("", "median ms", ratio, "p90", "p99", "spread", "first run", "memory")]
    for number, r in results:
        t = r.latency_ms
        rows.append(
            (
                f"{number}. {label(r)}",
                figure(t.median),
                f"{t.median / first.latency_ms.median:.2f}x",
                figure(t.p90),
                figure(t.p99),
                f"{t.spread:.0%}",
                figure(r.first_run_ms),
                _memory(r),
            )
        )
    return layout.table(rows)


def _by_instructions(results: Sequence[tuple[int, BenchResult]]) -> list[str]:
    first_number, first = results[0]
    ratio = "to first" if first_number == 1 else f"to no. {first_number}"
    rows = [("", "instructions", ratio, "memory", "code", "weights", "emulated ms")]
    for number, r in results:
        count, first_count = r.instructions, first.instructions
        rows.append(
            (
                f"{number}. {label(r)}",
                f"{count:,}" if count else "-",
                f"{count / first_count:.3g}x" if count and first_count else "-",
                _memory(r),
                layout.size(r.library_bytes),
                layout.size(r.weight_bytes),
                figure(r.latency_ms.median),
            )
        )
    return layout.table(rows)


def _memory(r: BenchResult) -> str:
    return layout.size(r.peak_memory_bytes) if r.peak_memory_bytes else "-"


def _kernels(r: BenchResult) -> list[str]:
    if r.traced_ms is None:
        return layout.notes(["A stock TVM server cannot time kernels one by one."])
    rows = [
        (
            "share",
            "emulated ms" if r.emulated else "ms",
            "instructions" if r.emulated else "GFLOP/s",
            "schedule",
            "nodes",
        )
    ]
    for k in sorted(r.kernels, key=lambda kernel: -kernel.share):
        rate = k.instructions if r.emulated else k.gflops
        kind = k.origin if k.origin == k.schedule else f"{k.origin} ({k.schedule})"
        rows.append(
            (
                f"{k.share:.1%}",
                figure(k.ms),
                figure(rate) if rate else "-",
                kind,
                layout.few(k.nodes) or k.name,
            )
        )
    total = sum(kernel.ms for kernel in r.kernels)
    ending = f"The kernels take {figure(total)} of the {figure(r.traced_ms)} ms of a traced run."
    return ["", *layout.table(rows), ending]


def _baseline(check: BaselineCheck) -> list[str]:
    rows = [("before", "after", "change", "nodes")]
    for c in check.kernels[:_MOST_CHANGES]:
        before, after = ("-" if value is None else figure(value) for value in (c.before, c.after))
        change = f"{c.after / c.before - 1:+.1%}" if c.before and c.after else "-"
        rows.append((before, after, change, layout.few(c.nodes)))
    what = "quiet time in ms" if check.unit == "ms" else "instructions"
    verdict = (
        f"{'SLOWER' if check.slower else 'No slower'} than the baseline: {what} went from "
        f"{figure(check.before)} "
        f"to {figure(check.after)} ({check.after / check.before - 1:+.1%}; "
        f"{check.allowed_percent:.0f}% is allowed)."
    )
    return ["", *(layout.table(rows) if check.kernels else []), verdict]


def tune_text(r: TuneResult) -> str:
    rows = [("share", "trials", "to default", "kept", "nodes")]
    for layer in r.layers:
        kept = " ".join(f"{name}={value}" for name, value in layer.choices.items()) or "the default"
        ratio = f"{layer.ratio:.2f}" if layer.ratio else "-"
        rows.append(
            (f"{layer.share:.1%}", str(layer.trials), ratio, kept, layout.few(layer.nodes, 2))
        )
    outcome = (
        f"from {figure(r.default)} to {figure(r.tuned)} {r.unit} ({r.tuned / r.default - 1:+.1%})"
    )
    return layout.lines(
        f"Tuned for {layout.place(r.profile, r.device, r.emulated)}: {r.trials} trials, "
        f"{r.failed_trials} "
        f"failed, on {r.devices} device(s) in {r.seconds:.0f} s.",
        *layout.table(rows),
        *layout.notes(r.notes),
        f"The whole model went {outcome}. Build it with --records {r.records}"
        if r.tuned < r.default
        else f"Nothing beat the default's {figure(r.default)} {r.unit}. A longer run resumes.",
    )
