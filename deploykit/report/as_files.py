"""Results as JUnit XML, and as HTML pages that need no other file."""

import math
import re
from pathlib import Path
from xml.etree import ElementTree

from deploykit.report.as_text import SIDES
from deploykit.support.files import replacing
from deploykit.workflows.results import CiResult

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
        if cell.instructions:
            properties = ElementTree.SubElement(case, "properties")
            ElementTree.SubElement(
                properties, "property", name="instructions", value=str(cell.instructions)
            )
        if kind:
            ElementTree.SubElement(
                case, kind, message=cell.summary.partition("\n")[0]
            ).text = cell.summary
        if cell.notes:
            ElementTree.SubElement(case, "system-out").text = "\n".join(cell.notes)
    ElementTree.indent(root)
    _write(path, ElementTree.tostring(root, "unicode"))


def write_html(template: str, result: object, path: Path) -> None:
    import jinja2

    loader = jinja2.FileSystemLoader(Path(__file__).with_name("templates"))
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined
    )
    _write(
        path,
        environment.get_template(f"{template}.html").render(
            result=result, sides=SIDES, decades=_decades
        ),
    )


def _decades(value: float, lowest: int, highest: int) -> float:
    """A place on a logarithmic axis, from 0 to 1."""
    exponent = math.log10(max(value, 10.0**lowest)) if math.isfinite(value) else highest
    return (min(exponent, highest) - lowest) / (highest - lowest)


def _write(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(_NOT_XML.sub("\ufffd", text), encoding="utf-8")
