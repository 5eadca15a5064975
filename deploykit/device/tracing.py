"""Measures each kernel of a run, on the device."""

from collections.abc import Sequence
from dataclasses import dataclass

from deploykit.device.call_order import is_kernel
from deploykit.device.session import LoadedModel


@dataclass(frozen=True)
class Span:
    kernel: str
    start: float
    """From the start of the first kernel, in the unit of the session's meter."""
    length: float
    shapes: Sequence[tuple[int, ...]]


@dataclass(frozen=True)
class Trace:
    total: float
    spans: list[Span]
    origin: float = 0
    """The meter at the start of the first kernel."""


def can_trace(model: LoadedModel) -> bool:
    return "measure" in model.session.extensions


def traced_runs(model: LoadedModel, count: int) -> list[Trace]:
    """Runs the model so many times, traced. Its later runs are too, and so are a little slower."""
    session = model.session
    model.start_tracing()
    # Drops what earlier runs left.
    model.take_trace()
    traces = []
    for _ in range(count):
        total = model.measure_run()
        traces.append(_parse_trace(total, model.take_trace(), session.unit))
    return traces


def _parse_trace(total: float, text: str, unit: float) -> Trace:
    rows = [line.split() for line in text.splitlines()]
    origin = int(rows[0][1]) if rows else 0
    spans = [
        Span(
            kernel,
            start=(int(start) - origin) * unit,
            length=(int(end) - int(start)) * unit,
            shapes=[tuple(int(size) for size in shape.split("x") if size) for shape in shapes],
        )
        for kernel, start, end, *shapes in rows
        if is_kernel(kernel)
    ]
    return Trace(total, spans, origin * unit)
