"""Measures each kernel of a run, on the device."""

from collections.abc import Sequence
from dataclasses import dataclass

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


def can_trace(model: LoadedModel) -> bool:
    return "measure" in model.session.extensions


def traced_runs(model: LoadedModel, count: int) -> list[Trace]:
    """Later runs of this model are traced too, and so a little slower."""
    session, traces = model.session, []
    model.set_instrument("deploykit.tracer")
    session.client.call("deploykit.take_trace")
    for _ in range(count):
        total = model.measure_run()
        lines = [
            line.split()
            for line in session.client.call("deploykit.take_trace").decode().splitlines()
        ]
        spans = [
            Span(
                kernel,
                (int(start) - int(lines[0][1])) * session.unit,
                (int(end) - int(start)) * session.unit,
                [tuple(map(int, filter(None, shape.split("x")))) for shape in shapes],
            )
            for kernel, start, end, *shapes in lines
            if not kernel.startswith("shape_func")
        ]
        traces.append(Trace(total, spans))
    return traces
