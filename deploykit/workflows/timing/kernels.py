"""Turns traces into a table by kernel."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

from deploykit.compiler.calls import KernelCall
from deploykit.device.call_order import CallOrder
from deploykit.device.tracing import Span, Trace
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
    traces: Sequence[Trace], kernels: Sequence[KernelCall], counts: Trace | None
) -> tuple[KernelTime, ...]:
    running = [kernel for kernel in kernels if kernel.schedule != "view"]
    names = [kernel.name for kernel in running]
    usual = _middle_half(traces)
    typical = usual[len(usual) // 2]
    # On a busy device each run is held up in another kernel, so medians would not add up to a run.
    lengths = list(map(statistics.fmean, lengths_by_kernel(usual, names)))
    instructions = [count for (count,) in lengths_by_kernel([counts], names)] if counts else None
    costs = instructions or lengths
    whole = sum(costs) or 1
    rows = []
    for position, spans in spans_by_call(typical, names).items():
        kernel, seconds = running[position], lengths[position]
        operations = sum(_operations(kernel, span) for span in spans)
        row = KernelTime(
            name=kernel.name,
            nodes=kernel.nodes,
            schedule=kernel.schedule,
            origin=_origin(kernel),
            ms=1000 * seconds,
            share=costs[position] / whole,
            gflops=operations / seconds / 1e9 if kernel.work and seconds else None,
            instructions=int(instructions[position]) if instructions else None,
            span_ms=(1000 * spans[0].start, 1000 * spans[0].length),
        )
        rows.append(row)
    return tuple(rows)


def _origin(kernel: KernelCall) -> Literal["tuned", "generic", "default"]:
    if kernel.tuned:
        return "tuned"
    return "generic" if kernel.schedule in ("generic", "plain") else "default"


def _operations(kernel: KernelCall, span: Span) -> int:
    return sum(
        term.factor * math.prod(span.shapes[i][axis] for i, axis in term.sizes)
        for term in kernel.work
    )
