"""The commands that a cell of `ci` runs, and what their reports mean for it."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from deploykit.workflows.matrix.config import Task
from deploykit.workflows.results.ci import Cell
from deploykit.workflows.suites.generated_work import asking_for_inputs


@dataclass(frozen=True)
class Check:
    words: list[str]
    """A command of deploykit."""
    read: Callable[[Cell, dict[str, Any]], Cell]
    """Adds what that printed to the cell."""


def checks_of(
    task: Task, place: Sequence[str], counting: bool, against: Sequence[str]
) -> list[Check]:
    """`place` has the flags that reach the device, and `against` those of a latency's baseline."""
    flags = ["--instructions"] if counting else []
    checks = [Check(["verify", *task.arguments, *flags, *place], _with_verification)]
    if task.evaluation:
        checks.append(Check(["evaluate", *task.evaluation, *place], _with_evaluation))
    if task.inspection:
        checks.append(Check(["inspect", *task.inspection], _with_sizes))
    if task.timing:
        read = functools.partial(_with_latency, is_kept=task.keeps_latency)
        checks.append(Check(["bench", *task.timing, *against, *place], read))
    return checks


def with_error(cell: Cell, found: dict[str, Any]) -> Cell:
    earlier = cell.summary if cell.status == "failed" else None
    lines = filter(None, (found["error"], found["hint"], earlier))
    return replace(cell, status="error", summary="\n".join(lines))


def failing(cell: Cell, fault: str, status: Literal["failed", "slower"] = "failed") -> Cell:
    """Adds a fault to those that the cell has. It is `slower` only if nothing else is wrong."""
    if cell.status == "passed":
        return replace(cell, status=status, summary=fault)
    worst = cell.status if status == "slower" else status
    return replace(cell, status=worst, summary=f"{cell.summary} {fault}")


def _with_latency(cell: Cell, found: dict[str, Any], is_kept: bool) -> Cell:
    cell = replace(
        cell,
        latency_ms=found["latency_ms"]["median"],
        estimated_ms=found["estimate"]["ms"] if found["estimate"] else None,
        bench=found if is_kept else None,
    )
    ms, limit = cell.estimated_ms if found["emulated"] else cell.latency_ms, found["max_latency_ms"]
    if limit is not None:
        cell = replace(cell, notes=tuple(dict.fromkeys([*cell.notes, *found["warnings"]])))
        if ms > limit:
            how = "It takes an estimated" if found["emulated"] else "It takes"
            cell = failing(cell, f"{how} {ms:,.3f} ms; the limit is {limit:g} ms.")
    doubts = asking_for_inputs(found["data_dependence"], "the key 'inputs'")
    cell = replace(cell, notes=(*cell.notes, *doubts))
    check = found["baseline"]
    if not check or not check["slower"]:
        return cell
    digits = 3 if check["unit"] == "ms" else 0
    after, before = (f"{check[key]:,.{digits}f}" for key in ("after", "before"))
    summary = (
        f"It takes {after} {check['unit']}, and the baseline {before}; "
        f"the limit is {check['allowed_percent']:.3g}% more."
    )
    return failing(cell, summary, "slower")


def _with_verification(cell: Cell, found: dict[str, Any]) -> Cell:
    errors = [c["max_abs_error"] for check in found["checks"] for c in check["comparisons"]]
    return replace(
        cell,
        status="passed" if found["passed"] else "failed",
        summary=" ".join([found["summary"], *_diagnosis(found["diagnosis"])]),
        emulated=found["emulated"],
        max_abs_error=max((error for error in errors if error is not None), default=None),
        instructions=found["instructions"],
        cycles=found["cycles"],
        notes=(*cell.notes, *found["notes"]),
        unexercised=tuple(found["unexercised"]),
    )


def _with_evaluation(cell: Cell, found: dict[str, Any]) -> Cell:
    accuracy, least = found["accuracy"], found["min_accuracy"]
    cell = replace(cell, accuracy=accuracy)
    if found["metric_key"] != "accuracy":
        cell = replace(cell, metric=found["metric"], metric_key=found["metric_key"])
    if least is not None and accuracy < least:
        cell = failing(cell, f"Its accuracy is {accuracy:.2%}; the least is {least:.2%}.")
    return failing(cell, found["shortfall"]) if found["shortfall"] else cell


def _with_sizes(cell: Cell, found: dict[str, Any]) -> Cell:
    cell = replace(cell, flash_bytes=found["flash_bytes"], ram_bytes=found["ram_bytes"])
    export = "--aot" if found["export"] == "aot" else "the SDK"
    for name in ("flash", "RAM"):
        size, limit = found[f"{name.lower()}_bytes"], found[f"max_{name.lower()}"]
        if limit is not None and size > limit:
            fault = f"With {export} it takes {size:,} bytes of {name}; the limit is {limit:,}."
            cell = failing(cell, fault)
    if "ram_bytes" in found["doubtful"]:
        (doubt,) = asking_for_inputs(found["data_dependence"], "the key 'inputs'")
        if found["max_ram"] is not None:
            return failing(cell, f"Its RAM cannot be held to the limit. {doubt}")
        return replace(cell, notes=(*cell.notes, doubt))
    return cell


def _diagnosis(found: dict[str, Any] | None) -> list[str]:
    if not found:
        return []
    where = f" in {', '.join(found['kernel']['nodes'])}" if found["kernel"] else ""
    return [f"Likely cause: {found['cause']}{where}.", found["explanation"]]
