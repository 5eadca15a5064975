"""The results of bench and tune, as plain text."""

from collections.abc import Sequence
from dataclasses import replace

from deploykit.report import estimates, layout
from deploykit.report.layout import figure, rough
from deploykit.workflows.results.bench import (
    BaselineCheck,
    BenchResult,
    BenchTable,
    KernelTime,
    TimeEstimate,
)
from deploykit.workflows.results.tune import TuneResult

_MOST_CHANGES = 8
_COSTLIEST_KERNELS = 5

_Row = tuple[str, str]
_Columns = dict[str, list[str]]
_Numbered = Sequence[tuple[int, BenchResult]]


def results_of(result: BenchResult | BenchTable) -> Sequence[BenchResult]:
    return result.results if isinstance(result, BenchTable) else [result]


def label(result: BenchResult) -> str:
    place = layout.place(result.profile, result.device, result.emulated)
    return f"{result.source} on {place}, {_threads(result.threads)}{_doubt(result)}"


def short_label(result: BenchResult, among: Sequence[BenchResult]) -> str:
    """Its profile, and whatever else tells it from the others."""
    words = [result.source] if any(r.source != result.source for r in among) else []
    if any(r.device != result.device or not r.emulated for r in among):
        words.append(layout.place(result.profile, result.device, result.emulated))
    else:
        words.append(result.profile)
    if any(r.threads != result.threads for r in among):
        words.append(_threads(result.threads))
    return ", ".join(words) + _doubt(result)


def heading(results: Sequence[BenchResult]) -> str:
    """What `short_label` leaves out."""
    first = results[0]
    words = [first.source if all(r.source == first.source for r in results) else "Each model"]
    if all(r.threads == first.threads for r in results):
        words.append(f"on {_threads(first.threads)}")
    if all(r.emulated for r in results):
        words.append("emulated")
    return ", ".join(words)


def _threads(count: int) -> str:
    return f"{count} thread{'s' * (count > 1)}"


def _doubt(result: BenchResult) -> str:
    return layout.ON_GENERATED_INPUTS if result.data_dependence else ""


def bench_text(result: BenchResult | BenchTable, per_op: bool = False) -> str:
    results = results_of(result)
    if isinstance(result, BenchTable) and len(results) > 1:
        lines = _side_by_side(results)
        common = [text for text in results[0].warnings if all(text in r.warnings for r in results)]
        lines += [f"Warning: {warning}" for warning in common]
        for number, r in enumerate(results, 1):
            own = tuple(warning for warning in r.warnings if warning not in common)
            if details := _details(replace(r, warnings=own), per_op):
                lines += ["", f"{number}. {label(r)}", *details]
        ending = estimates.choices(result)
    else:
        (r,) = results
        lines = _emulated(r) if r.emulated else _measured(r)
        if r.emulated and r.estimate and not per_op:
            lines += _kernels(r, _COSTLIEST_KERNELS)
        lines += _details(r, per_op)
        ending = list(filter(None, [estimates.against_limit(r)]))
    notes = notes_on(results, in_table=len(results) > 1)
    return layout.lines(*lines, *layout.notes(notes), *ending)


def notes_on(results: Sequence[BenchResult], in_table: bool) -> list[str]:
    """What is not estimated, and why. For a table, how far to trust its figures too."""
    notes = []
    for r in results:
        if r.why_no_estimate and r.why_no_estimate not in r.warnings:
            notes.append(r.why_no_estimate)
        if r.estimate and not r.estimate.clock_mhz:
            notes.append(
                f"Profile {r.profile} has no 'clock_mhz', so there are cycles and no time. Use a "
                "board's profile, such as pi-3, or add that key to one of your own."
            )
    found = [r.estimate for r in results if r.estimate]
    if in_table and found:
        notes.append(f"An estimate's error is {estimates.error(found)}.")
    if in_table and any(not r.aot for r in results):
        notes.append("Without --aot, flash leaves out the runtime. 'inspect' sizes each export.")
    return list(dict.fromkeys(notes))


def _details(r: BenchResult, per_op: bool) -> list[str]:
    lines = _kernels(r) if per_op else []
    lines += _baseline(r.baseline) if r.baseline else []
    return lines + [f"Warning: {warning}" for warning in r.warnings]


def _emulated(r: BenchResult) -> list[str]:
    """QEMU's own times say nothing of a board, and are left out."""
    place, doubt = layout.place(r.profile, r.device, r.emulated), _doubt(r)
    title, rows, threads = f"Counted on {place}.", list[_Row](), str(r.threads)
    if estimate := r.estimate:
        title = f"Estimated for {place}: {estimates.core(estimate)}."
        rows += _estimate_rows(estimate, doubt)
        if estimate.cores and estimate.cores > r.threads:
            threads += f", of {estimate.cores} cores; --threads uses more"
    if r.instructions:
        rows.append(("instructions", f"{r.instructions:,} a run{doubt}"))
    if r.peak_memory_bytes:
        rows.append(("memory", f"{_memory(r)} (emulated){doubt}"))
    return [title, *layout.table([*rows, *_model_rows(r, threads)])]


def _estimate_rows(estimate: TimeEstimate, doubt: str) -> list[_Row]:
    rows = []
    if estimate.ms and estimate.runs_per_second:
        rows.append(("latency", f"{estimates.time(estimate)}, estimated{doubt}"))
        rows.append(("throughput", f"{rough(estimate.runs_per_second)} runs a second"))
    waiting = estimate.waiting_cycles / estimate.elapsed_cycles
    cycles = f"{estimate.elapsed_cycles:,} a run, {waiting:.0%} of them waiting for memory"
    if estimate.threads > 1:
        cycles += f"; {estimate.cycles:,} on one thread"
    return [*rows, ("cycles", cycles + doubt), ("error", estimates.error([estimate]))]


def _measured(r: BenchResult) -> list[str]:
    latency, doubt = r.latency_ms, _doubt(r)
    placing = f"after {figure(r.send_weights_ms)} ms to place the weights"
    rows = [
        ("load", f"{figure(r.load_ms)} ms, {placing}"),
        ("first run", f"{figure(r.first_run_ms)} ms"),
        ("latency", f"{figure(latency.median)} ms median{doubt}"),
    ]
    if r.estimate:
        rows.append(("estimate", estimates.beside_measured(r.estimate, latency.median)))
    rows += [
        ("slowest", f"p90 {figure(latency.p90)} ms, p99 {figure(latency.p99)} ms"),
        ("spread", f"{latency.spread:.1%}, from {figure(latency.min)} to {figure(latency.max)} ms"),
        ("throughput", f"{figure(r.runs_per_second)} runs a second"),
        ("samples", f"{r.samples}, of {r.runs_per_sample} run(s) each"),
    ]
    if r.peak_memory_bytes:
        rows.append(("peak memory", _memory(r) + doubt))
    rows += _model_rows(r, str(r.threads))
    return [f"Timed on {layout.place(r.profile, r.device, r.emulated)}.", *layout.table(rows)]


def _real_time_rows(r: BenchResult) -> list[_Row]:
    if r.core_share is None:
        return []
    share = f"{rough(100 * r.core_share)}% of a core{', estimated' if r.emulated else ''}"
    return [("real time", f"{share}, for {r.step_ms:g} ms of sound a run{_doubt(r)}")]


def _model_rows(r: BenchResult, threads: str) -> list[_Row]:
    return [
        *_real_time_rows(r),
        ("sizes", f"code {layout.size(r.library_bytes)}, weights {layout.size(r.weight_bytes)}"),
        ("threads", threads),
        *(("input", layout.tensor(tensor)) for tensor in r.inputs),
    ]


def _side_by_side(results: Sequence[BenchResult]) -> list[str]:
    """A row is compared with the first of its kind, so that estimates never pass for times."""
    numbered = list(enumerate(results, 1))
    kinds = (
        (_by_time, [(n, r) for n, r in numbered if not r.emulated]),
        (_by_estimate, [(n, r) for n, r in numbered if r.emulated and r.estimate]),
        (_by_instructions, [(n, r) for n, r in numbered if r.emulated and not r.estimate]),
    )
    lines: list[str] = []
    for figures_of, rows in kinds:
        if rows:
            labels = [f"{number}. {short_label(r, results)}" for number, r in rows]
            lines += ["", *_table(rows, {"": labels, **figures_of(rows), **_sizes(rows)})]
    return [f"{heading(results)}:", *lines[1:]]


def _table(results: _Numbered, columns: _Columns) -> list[str]:
    """Without the columns that have nothing to say."""
    if results[0][1].max_latency_ms is not None:
        columns["fast enough"] = ["yes" if r.is_fast_enough else "NO" for _, r in results]
    filled = [[name, *cells] for name, cells in columns.items() if set(cells) != {"-"}]
    return layout.table(list(zip(*filled, strict=True)))


def _ratios(results: _Numbered, figures: Sequence[float | None]) -> _Columns:
    number, first = results[0][0], figures[0]
    title = "to first" if number == 1 else f"to no. {number}"
    return {title: [f"{each / first:.3g}x" if each and first else "-" for each in figures]}


def _sizes(results: _Numbered) -> _Columns:
    return {
        "flash": [layout.size(r.library_bytes + r.weight_bytes) for _, r in results],
        "RAM": [_memory(r) for _, r in results],
    }


def _by_time(results: _Numbered) -> _Columns:
    times = [r.latency_ms for _, r in results]
    return {
        "median ms": [figure(t.median) for t in times],
        **_ratios(results, [t.median for t in times]),
        "estimated ms": [_rough(r.estimate.ms if r.estimate else None) for _, r in results],
        "p90": [figure(t.p90) for t in times],
        "p99": [figure(t.p99) for t in times],
        "spread": [f"{t.spread:.0%}" for t in times],
        "first run": [figure(r.first_run_ms) for _, r in results],
    }


def _by_estimate(results: _Numbered) -> _Columns:
    found = [r.estimate for _, r in results if r.estimate]
    has_clocks = any(e.ms for e in found)
    return {
        "core": [estimates.core(e) for e in found],
        "estimated ms": [_rough(e.ms) for e in found],
        "runs a second": [_rough(e.runs_per_second) for e in found],
        "cycles": [f"{e.elapsed_cycles:,}" for e in found],
        **_ratios(results, [e.ms if has_clocks else e.elapsed_cycles for e in found]),
    }


def _by_instructions(results: _Numbered) -> _Columns:
    counts = [r.instructions for _, r in results]
    columns = {"instructions": [f"{count:,}" if count else "-" for count in counts]}
    return columns | _ratios(results, counts)


def _rough(value: float | None) -> str:
    return rough(value) if value else "-"


def _memory(r: BenchResult) -> str:
    return layout.size(r.peak_memory_bytes) if r.peak_memory_bytes else "-"


def kernel_columns(r: BenchResult, kernel: KernelTime) -> dict[str, str]:
    """Its figures, by their headings."""
    columns = {}
    if not r.emulated:
        columns["ms"] = figure(kernel.ms)
        columns["GFLOP/s"] = figure(kernel.gflops) if kernel.gflops else "-"
    if not r.estimate:
        if r.instructions:
            columns["instructions"] = f"{kernel.instructions or 0:,}"
        return columns
    if r.estimate.clock_mhz:
        columns["estimated ms"] = rough((kernel.cycles or 0) / r.estimate.clock_mhz / 1000)
    else:
        columns["estimated cycles"] = f"{kernel.cycles or 0:,}"
    columns["multiply-adds a cycle"] = estimates.rate(kernel)
    columns["waits for memory"] = estimates.waiting(kernel)
    return columns


def _kernels(r: BenchResult, most: int | None = None) -> list[str]:
    if r.traced_ms is None:
        return layout.notes(["A stock TVM server cannot time kernels one by one."])
    ranked = sorted(r.kernels, key=lambda kernel: -kernel.share)
    if not ranked:
        return []
    rows = [("share", *kernel_columns(r, ranked[0]), "schedule", "nodes")]
    for k in ranked[:most]:
        kind = k.origin if k.origin == k.schedule else f"{k.origin} ({k.schedule})"
        figures = kernel_columns(r, k).values()
        rows.append((f"{k.share:.1%}", *figures, kind, layout.few(k.nodes) or k.name))
    lines = ["", *layout.table(rows)]
    if rest := ranked[len(rows) - 1 :]:
        share = sum(kernel.share for kernel in rest)
        lines.append(f"The other {len(rest)} kernel(s) take {share:.1%}. --per-op lists all.")
    if not r.emulated:
        total, traced = figure(sum(kernel.ms for kernel in r.kernels)), figure(r.traced_ms)
        lines.append(f"The kernels take {total} of the {traced} ms of a traced run.")
    return lines


def _baseline(check: BaselineCheck) -> list[str]:
    rows = [("before", "after", "change", "nodes")]
    for c in check.kernels[:_MOST_CHANGES]:
        before, after = ("-" if value is None else figure(value) for value in (c.before, c.after))
        change = f"{c.after / c.before - 1:+.1%}" if c.before and c.after else "-"
        rows.append((before, after, change, layout.few(c.nodes)))
    what = {"ms": "quiet time in ms", "cycles": "estimated cycles"}.get(check.unit, check.unit)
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
