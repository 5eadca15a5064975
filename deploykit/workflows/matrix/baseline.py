"""An earlier result of `ci`, to which each cell is held. Nothing passes for want of a figure."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat

from deploykit.errors import InputError
from deploykit.support.files import check_readable, replacing
from deploykit.support.formats import check_version
from deploykit.workflows.matrix.checks import failing
from deploykit.workflows.matrix.config import FORMAT_VERSION, Matrix, Task
from deploykit.workflows.results.ci import Cell
from deploykit.workflows.results.measures import figure_name, figure_text

MAX_BYTES = 64 * 2**20
FIGURES_HINT = "Set 'instructions: true' or 'latency: true', or give a model 'labels' or 'against'."

_FIGURES = {
    "instructions": "instruction count",
    "cycles": "estimate of cycles",
    "accuracy": "accuracy",
    "metric": "metric",
    "bench": "latency",
}
_UPDATE_HINT = "If that is meant, run once with --update-baseline."


class _Recorded(BaseModel):
    model_config = ConfigDict(extra="allow")

    model: str
    profile: str
    status: str = "passed"
    instructions: Annotated[int, Field(gt=0, lt=2**63)] | None
    cycles: Annotated[int, Field(gt=0, lt=2**63)] | None = None
    accuracy: Annotated[float, Field(ge=0, le=1)] | None = None
    metric: FiniteFloat | None = None
    metric_key: str | None = None
    bench: Annotated[dict[str, Any], Field(min_length=1)] | None = None


@dataclass(frozen=True)
class Baseline:
    path: Path
    cells: dict[tuple[str, str], _Recorded]
    is_updated: bool
    """If so, a cell or a figure that only one side has is no fault."""

    @property
    def has_counts(self) -> bool:
        return any(cell.instructions or cell.cycles for cell in self.cells.values())

    def bench_of(self, task: Task) -> dict[str, Any] | None:
        earlier = self.cells.get((task.model, task.profile))
        return earlier.bench if earlier else None

    def judged(self, cell: Cell, task: Task, matrix: Matrix) -> Cell:
        """Its latency is compared already, by `bench`."""
        earlier = self.cells.get((cell.model, cell.profile))
        if earlier:
            cell = replace(
                cell,
                baseline_instructions=earlier.instructions,
                baseline_cycles=earlier.cycles,
                baseline_accuracy=earlier.accuracy,
                baseline_metric=earlier.metric if earlier.metric_key == cell.metric_key else None,
            )
        if cell.status == "error":
            return cell
        is_counted = task.can_be_counted and (matrix.instructions or self.has_counts)
        if is_counted and cell.instructions is None:
            cell = failing(cell, "Its instructions could not be counted; the note says why.")
        elif not self.is_updated and (gap := _gap(cell, earlier)):
            cell = failing(cell, f"{gap} {_UPDATE_HINT}")
        cell = _with_drop_judged(cell, "accuracy", cell.baseline_accuracy, cell.accuracy, matrix)
        if cell.metric_key:
            cell = _with_drop_judged(
                cell, cell.metric_key, cell.baseline_metric, cell.metric, matrix
            )
        return _with_count_judged(cell, matrix)

    def missing_from(self, tasks: Sequence[Task]) -> list[Cell]:
        if self.is_updated:
            return []
        present = {(task.model, task.profile) for task in tasks}
        summary = f"The baseline has this cell, and the CI file does not. {_UPDATE_HINT}"
        return [Cell(*key, "missing", summary, 0) for key in self.cells if key not in present]

    def update(self, cells: Sequence[Cell]) -> None:
        """Figures that it has stay, so that small losses cannot add up unseen."""
        entries = []
        for cell in cells:
            entry = asdict(cell)
            earlier = self.cells.get((cell.model, cell.profile))
            for key in _FIGURES:
                if key == "metric" and earlier and earlier.metric_key != cell.metric_key:
                    continue
                if entry[key] is not None and getattr(earlier, key, None) is not None:
                    entry[key] = getattr(earlier, key)
            if entry["bench"]:
                entry["latency_ms"] = entry["bench"]["latency_ms"]["median"]
            entries.append(entry)
        content = {"format_version": FORMAT_VERSION, "passed": True, "cells": entries}
        with replacing(self.path) as draft:
            draft.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def read_baseline(path: Path, is_updated: bool) -> Baseline:
    """From what an earlier `ci --json` printed. One that is to be updated need not exist."""
    if is_updated and not path.exists():
        return Baseline(path, {}, is_updated)
    check_readable(path, "baseline", MAX_BYTES)
    try:
        fields = json.loads(path.read_bytes())
        check_version(path, fields["format_version"], FORMAT_VERSION)
        recorded = [_Recorded.model_validate(cell) for cell in fields["cells"]]
    except (ValueError, LookupError, TypeError, RecursionError, OverflowError) as error:
        raise InputError(f"{path}: not the output of 'deploykit ci --json'") from error
    cells: dict[tuple[str, str], _Recorded] = {}
    for cell in recorded:
        if (cell.model, cell.profile) in cells:
            raise InputError(f"{path}: {cell.model} on {cell.profile} appears twice")
        if cell.status != "missing":
            cells[cell.model, cell.profile] = cell
    has_figures = any(getattr(cell, key) is not None for cell in recorded for key in _FIGURES)
    if not has_figures and not is_updated:
        message = f"{path}: it holds no instruction counts, no latencies and no accuracies"
        raise InputError(message, FIGURES_HINT)
    return Baseline(path, cells, is_updated)


def _gap(cell: Cell, earlier: _Recorded | None) -> str | None:
    """What keeps some figure from being compared."""
    if earlier is None:
        return "The baseline does not have this cell."
    if earlier.metric_key and cell.metric_key and earlier.metric_key != cell.metric_key:
        return f"The baseline has this cell's {figure_name(earlier.metric_key)}, another metric."
    for key, figure in _FIGURES.items():
        before, after = getattr(earlier, key), getattr(cell, key)
        # A baseline from before there were cycles holds the cell to its instructions.
        if before is None and after is not None and key != "cycles":
            return f"The baseline has no {figure} for this cell."
        if after is None and before is not None:
            return f"The baseline has this cell's {figure}, which was not measured."
    return None


def _with_drop_judged(
    cell: Cell, key: str, before: float | None, after: float | None, matrix: Matrix
) -> Cell:
    # Rounded, so that a drop of exactly the limit passes.
    if before is None or after is None or round(100 * (before - after), 9) <= matrix.max_drop:
        return cell
    name = "accuracy" if key == "accuracy" else f"figure for {figure_name(key)}"
    return failing(
        cell,
        f"Its {name} is {figure_text(key, after)}, and the baseline's {figure_text(key, before)}; "
        f"the limit is a drop of {matrix.max_drop:g} points.",
    )


def _with_count_judged(cell: Cell, matrix: Matrix) -> Cell:
    before, after, unit = cell.baseline_cycles, cell.cycles, "estimated cycles"
    if not (before and after):
        before, after, unit = cell.baseline_instructions, cell.instructions, "instructions"
    percent = matrix.slowdown_percent
    if not before or not after or after <= before * (1 + percent / 100):
        return cell
    growth = f"{after / before - 1:.1%} more {unit} than the baseline's {before:,}"
    verb = "executes" if unit == "instructions" else "takes"
    return failing(cell, f"It {verb} {growth}; the limit is {percent:g}%.", "slower")
