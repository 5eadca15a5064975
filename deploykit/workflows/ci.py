"""The ci verb."""

import json
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from deploykit.device.selection import DeviceRequest
from deploykit.errors import InputError
from deploykit.support.files import PathLike
from deploykit.support.ssh_options import SshOptions
from deploykit.workflows.matrix.checks import checks_of
from deploykit.workflows.matrix.config import (
    FORMAT_VERSION,
    Baseline,
    Task,
    flags_of,
    read_baseline,
    read_matrix,
)
from deploykit.workflows.matrix.jobs import Job, run_all
from deploykit.workflows.results.ci import Cell, CiResult


def ci(
    config: PathLike | None = None,
    *,
    baseline: PathLike | None = None,
    jobs: int | None = None,
    device: str | None = None,
    tracker: str | None = None,
    timeout: float | None = None,
    ssh: SshOptions | None = None,
) -> CiResult:
    """Verifies each model of a CI file on each of its profiles.

    `baseline` is an earlier result as JSON. A cell fails if its instruction count or its latency
    has grown. `device` and `timeout` override the file's.
    """
    if jobs is not None and jobs < 1:
        raise InputError(f"--jobs must be at least 1, not {jobs}")
    matrix = read_matrix(None if config is None else Path(config))
    earlier_file = matrix.baseline if baseline is None else Path(baseline)
    earlier = read_baseline(earlier_file) if earlier_file else None
    counting = matrix.instructions or bool(earlier and earlier.counts)
    reaching = flags_of(tracker=tracker, timeout=timeout or matrix.timeout)
    reaching += _ssh_flags(ssh or SshOptions())
    with tempfile.TemporaryDirectory(prefix="deploykit-") as scratch:
        planned = []
        for index, task in enumerate(matrix.tasks):
            request = DeviceRequest(device or task.device, ssh=ssh)
            place = [*flags_of(device=request.device), *reaching]
            against = _latency_baseline(task, earlier, Path(scratch, f"{index}-baseline.json"))
            cell = Cell(task.model, task.profile, "passed", "", 0, device=request.device)
            if earlier and task.timing and not against:
                cell = replace(cell, notes=("The baseline has no latency for this cell.",))
            checks = checks_of(task, place, counting, against)
            planned.append(Job(cell, checks, request.destination, bool(task.timing)))
        cells = run_all(planned, jobs, Path(scratch))
    if earlier and earlier.counts:
        cells = [_compared(cell, earlier.counts, matrix.slowdown_percent) for cell in cells]
    return CiResult(FORMAT_VERSION, all(cell.status == "passed" for cell in cells), tuple(cells))


def _ssh_flags(ssh: SshOptions) -> list[str]:
    switches = {"--accept-new-host-key": ssh.accept_new_host_key, "--system-ssh": ssh.system_ssh}
    flags = flags_of(identity=ssh.identity, known_hosts=ssh.known_hosts, ssh_config=ssh.config)
    flags += flags_of(remote_folder=ssh.folder)
    return flags + [flag for flag, is_on in switches.items() if is_on]


def _latency_baseline(task: Task, earlier: Baseline | None, path: Path) -> list[str]:
    """Writes the cell's earlier result where `bench` can read it, and returns the flag for that."""
    bench = earlier.benches.get((task.model, task.profile)) if earlier else None
    if not bench:
        return []
    path.write_text(json.dumps(bench), encoding="utf-8")
    return flags_of(baseline=path, threshold=task.latency_percent)


def _compared(cell: Cell, earlier: Mapping[tuple[str, str], int], percent: float) -> Cell:
    before = earlier.get((cell.model, cell.profile))
    if before is None:
        return replace(cell, notes=(*cell.notes, "The baseline has no count for this cell."))
    cell = replace(cell, baseline_instructions=before)
    if (
        cell.status != "passed"
        or not cell.instructions
        or cell.instructions <= before * (1 + percent / 100)
    ):
        return cell
    growth = (
        f"{cell.instructions / before - 1:.1%} more instructions than the baseline's {before:,}"
    )
    return replace(
        cell, status="slower", summary=f"It executes {growth}; the limit is {percent:g}%."
    )
