"""Turns traces into a table by kernel."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from deploykit.compiler.calls import KernelCall
from deploykit.device.call_order import CallOrder
from deploykit.device.estimating import Estimate
from deploykit.device.tracing import Span, Trace
from deploykit.estimate.cores import Core
from deploykit.workflows.results.bench import KernelTime


def spans_by_call(trace: Trace, names: Sequence[str]) -> dict[int, list[Span]]:
    """By position among the running kernels. One in a loop has many, and one not reached none."""
    order, found = CallOrder(names), defaultdict(list)
    for span in trace.spans:
        if (position := order.next(span.kernel)) is not None:
            found[position].append(span)
    return found


def lengths_by_kernel(traces: Sequence[Trace], names: Sequence[str]) -> list[list[float]]:
    """For each of the running kernels, what it took in each trace."""
    by_trace = [spans_by_call(trace, names) for trace in traces]
    return [
        [sum(span.length for span in spans.get(position, ())) for spans in by_trace]
        for position in range(len(names))
    ]


def _middle_half(traces: Sequence[Trace]) -> list[Trace]:
    outliers = (len(traces) + 1) // 4
    return sorted(traces, key=lambda trace: trace.total)[outliers : len(traces) - outliers]


def kernel_times(
    traces: Sequence[Trace],
    kernels: Sequence[KernelCall],
    counts: Trace | None,
    estimate: Estimate | None = None,
    threads: int = 1,
) -> tuple[KernelTime, ...]:
    """With `counts` the times are an emulator's, so shares are of cycles, or else of those."""
    running = [kernel for kernel in kernels if kernel.schedule != "view"]
    names = [kernel.name for kernel in running]
    usual = _middle_half(traces)
    typical = usual[len(usual) // 2]
    # On a busy device each run is held up in another kernel, so medians would not add up to a run.
    lengths = list(map(statistics.fmean, lengths_by_kernel(usual, names)))
    instructions = _totals(counts, names)
    cycles = _totals(estimate.kernels if estimate else None, names)
    waiting = _totals(estimate.kernel_waiting if estimate else None, names)
    costs = (cycles or instructions) if counts else lengths
    whole = sum(costs) or 1
    rows = []
    for position, spans in spans_by_call(typical, names).items():
        kernel, seconds = running[position], lengths[position]
        operations = sum(sum(_operations(kernel, span)) for span in spans)
        row = KernelTime(
            name=kernel.name,
            nodes=kernel.nodes,
            schedule=kernel.schedule,
            origin=_origin(kernel),
            ms=1000 * seconds,
            share=costs[position] / whole,
            gflops=operations / seconds / 1e9 if operations and seconds else None,
            instructions=int(instructions[position]) if instructions else None,
            span_ms=(1000 * spans[0].start, 1000 * spans[0].length),
        )
        if estimate:
            row = replace(row, cycles=int(cycles[position]), waiting_cycles=int(waiting[position]))
            row = _with_rate(row, kernel, spans, estimate.core, threads)
        rows.append(row)
    return tuple(rows)


def _totals(trace: Trace | None, names: Sequence[str]) -> list[float]:
    return [total for (total,) in lengths_by_kernel([trace], names)] if trace else []


def _with_rate(
    row: KernelTime, kernel: KernelCall, spans: Sequence[Span], core: Core, threads: int
) -> KernelTime:
    # The other terms are what was fused into it.
    multiply_adds = sum(max(_operations(kernel, span), default=0) for span in spans) / 2
    if not (kernel.multiplies and multiply_adds and row.cycles):
        return row
    peaks = {"int8": core.peak.int8, "uint8": core.peak.int8, "float32": core.peak.float32}
    peak = peaks.get(kernel.multiplies)
    return replace(
        row,
        multiply_adds_per_cycle=multiply_adds / row.cycles,
        peak_multiply_adds_per_cycle=threads * peak if peak else None,
    )


def _origin(kernel: KernelCall) -> Literal["tuned", "generic", "default"]:
    if kernel.tuned:
        return "tuned"
    return "generic" if kernel.schedule in ("generic", "plain") else "default"


def _operations(kernel: KernelCall, span: Span) -> list[int]:
    """Of each term. None where they follow from shapes, which an older agent may not give."""
    if not span.shapes and any(term.sizes for term in kernel.work):
        return []
    return [
        term.factor * math.prod(span.shapes[i][axis] for i, axis in term.sizes)
        for term in kernel.work
    ]
