"""Results as JUnit XML, as traces, and as HTML pages that need no other file."""

import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from deploykit.report import boxes, estimates, evaluation, inspection, layout, timings
from deploykit.report.as_text import SIDES, goal_figures
from deploykit.report.timings import label
from deploykit.support.files import replacing
from deploykit.workflows.results.bench import BenchResult
from deploykit.workflows.results.ci import CiResult

_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def write_junit(result: CiResult, path: Path) -> None:
    kinds = [{"passed": "", "error": "error"}.get(cell.status, "failure") for cell in result.cells]
    counts = {
        "tests": len(kinds),
        "failures": kinds.count("failure"),
        "errors": kinds.count("error"),
    }
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root, "testsuite", {k: str(v) for k, v in counts.items()}, name="deploykit"
    )
    for cell, kind in zip(result.cells, kinds, strict=True):
        case = ElementTree.SubElement(
            suite, "testcase", classname=cell.model, name=cell.profile, time=f"{cell.seconds:.2f}"
        )
        measured = (
            "instructions",
            "cycles",
            "estimated_ms",
            "accuracy",
            "metric",
            "flash_bytes",
            "ram_bytes",
        )
        if figures := [name for name in measured if getattr(cell, name) is not None]:
            properties = ElementTree.SubElement(case, "properties")
            for name in figures:
                value = str(getattr(cell, name))
                ElementTree.SubElement(properties, "property", name=name, value=value)
        if kind:
            ElementTree.SubElement(
                case, kind, message=cell.summary.partition("\n")[0]
            ).text = cell.summary
        if lines := [*cell.notes, *(f"Not exercised: {gap}" for gap in cell.unexercised)]:
            ElementTree.SubElement(case, "system-out").text = "\n".join(lines)
    ElementTree.indent(root)
    _write(path, ElementTree.tostring(root, "unicode"))


def write_trace(results: Sequence[BenchResult], path: Path) -> None:
    """In Chrome's trace format, which Perfetto opens: one typical run of each result."""
    events: list[dict[str, object]] = []
    for pid, result in enumerate(results, 1):
        events.append(
            {"ph": "M", "pid": pid, "name": "process_name", "args": {"name": label(result)}}
        )
        for k in result.kernels:
            start, length = (1000 * ms for ms in k.span_ms)
            details = {
                "kernel": k.name,
                "schedule": f"{k.origin} {k.schedule}",
                "GFLOP/s": k.gflops,
            }
            name = ", ".join(k.nodes) or k.name
            events.append(
                {
                    "ph": "X",
                    "pid": pid,
                    "tid": 1,
                    "name": name,
                    "ts": start,
                    "dur": length,
                    "args": details,
                }
            )
    _write(path, json.dumps({"traceEvents": events}))


def write_html(template: str, result: object, path: Path) -> None:
    import jinja2

    loader = jinja2.FileSystemLoader(Path(__file__).with_name("templates"))
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined
    )
    _write(
        path,
        environment.get_template(f"{template}.html").render(
            result=result,
            sides=SIDES,
            decades=_decades,
            timings=timings,
            layout=layout,
            boxes=boxes,
            estimates=estimates,
            evaluation=evaluation,
            inspection=inspection,
            goal_figures=goal_figures,
        ),
    )


def _decades(value: float, lowest: int, highest: int) -> float:
    """A place on a logarithmic axis, from 0 to 1."""
    exponent = math.log10(max(value, 10.0**lowest)) if math.isfinite(value) else highest
    return (min(exponent, highest) - lowest) / (highest - lowest)


def _write(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(_NOT_XML.sub("\ufffd", text), encoding="utf-8")
