"""The ci verb."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from deploykit.device.selection import DeviceRequest, check_timeout, share_ssh_options
from deploykit.errors import InputError
from deploykit.support.files import PathLike
from deploykit.support.overlaps import check_apart
from deploykit.support.ssh_options import SshOptions
from deploykit.workflows.matrix.baseline import FIGURES_HINT, Baseline, read_baseline
from deploykit.workflows.matrix.checks import checks_of
from deploykit.workflows.matrix.config import FORMAT_VERSION, Matrix, Task, flags_of, read_matrix
from deploykit.workflows.matrix.jobs import Job, run_all
from deploykit.workflows.matrix.shards import share_of
from deploykit.workflows.paths import files_read
from deploykit.workflows.results.ci import Cell, CiResult


def ci(
    config: PathLike | None = None,
    *,
    baseline: PathLike | None = None,
    update_baseline: bool = False,
    jobs: int | None = None,
    shard: str | None = None,
    device: str | None = None,
    tracker: str | None = None,
    timeout: float | None = None,
    ssh: SshOptions | None = None,
) -> CiResult:
    """Verifies each model of a CI file on each of its profiles.

    `baseline` is an earlier result as JSON. A cell fails if its cycles (without any, its
    instructions) or its latency have grown, if its accuracy has fallen, or if either side lacks one
    of those. With `update_baseline`, a run that passes gives the baseline its new cells and
    figures, and takes out those that are gone. `device` and `timeout` override the file's.

    `shard`, such as "2/5", runs one share of the cells.
    """
    if jobs is not None and jobs < 1:
        raise InputError(f"--jobs must be at least 1, not {jobs}")
    if timeout is not None:
        check_timeout(timeout)
    matrix = read_matrix(None if config is None else Path(config))
    _check_outputs(matrix, {}, {"baseline": baseline, "device": device, "ssh": ssh})
    if shard and update_baseline:
        raise InputError("--update-baseline needs every cell, and so does not go with --shard")
    tasks = share_of(matrix.tasks, shard) if shard else matrix.tasks
    earlier = _baseline_for(matrix, baseline, update_baseline)
    counting = matrix.instructions or bool(earlier and earlier.has_counts)
    reaching = flags_of(tracker=tracker, timeout=matrix.timeout if timeout is None else timeout)
    requests = _requests(matrix, tasks, device, ssh)
    with tempfile.TemporaryDirectory(prefix="deploykit-") as scratch:
        planned = []
        for index, (task, request) in enumerate(zip(tasks, requests, strict=True)):
            place = [*flags_of(device=request.device), *_ssh_flags(request.ssh), *reaching]
            against = _latency_baseline(task, earlier, Path(scratch, f"{index}-baseline.json"))
            cell = Cell(task.model, task.profile, "passed", "", 0, device=request.device)
            checks = checks_of(task, place, counting, against)
            planned.append(Job(cell, checks, request.destination, bool(task.timing)))
        cells = run_all(planned, jobs, Path(scratch))
    if earlier:
        pairs = zip(cells, tasks, strict=True)
        cells = [earlier.judged(cell, task, matrix) for cell, task in pairs]
        cells += earlier.missing_from(matrix.tasks)
    passed = all(cell.status == "passed" for cell in cells)
    if earlier and update_baseline and passed:
        earlier.update(cells)
    return CiResult(FORMAT_VERSION, passed, tuple(cells))


def check_reports(config: Path | None, reports: Mapping[str, Path | None]) -> None:
    """Refuses a report, by its option, that would harm a file that the CI file names."""
    _check_outputs(read_matrix(config), reports, {})


def _check_outputs(
    matrix: Matrix, reports: Mapping[str, Path | None], arguments: Mapping[str, Any]
) -> None:
    outputs = [(option, path) for option, path in reports.items() if path]
    outputs += [(f"the dump of {task.model}", task.dump) for task in matrix.tasks if task.dump]
    if outputs:
        named = [arguments, {"baseline": matrix.baseline}, *matrix.files]
        inputs = {file: None for each in named for file in files_read(each)}
        check_apart(outputs, [("the CI file", matrix.path), *inputs])


def _baseline_for(matrix: Matrix, given: PathLike | None, is_updated: bool) -> Baseline | None:
    path = matrix.baseline if given is None else Path(given)
    if is_updated and path is None:
        raise InputError("--update-baseline needs --baseline, or 'baseline' in the CI file")
    measures = matrix.instructions or any(t.keeps_latency or t.evaluation for t in matrix.tasks)
    earlier = read_baseline(path, is_updated) if path else None
    if earlier and is_updated and not measures and not earlier.has_counts:
        raise InputError(f"{matrix.path}: it measures nothing that a baseline holds", FIGURES_HINT)
    return earlier


def _requests(
    matrix: Matrix, tasks: Sequence[Task], device: str | None, ssh: SshOptions | None
) -> list[DeviceRequest]:
    """Every shard takes the same SSH options, whichever cells it has."""
    shares = share_ssh_options([device or task.device for task in matrix.tasks], ssh)
    devices = [device or task.device for task in tasks]
    return [DeviceRequest(each, ssh=shares[each]) for each in devices]


def _ssh_flags(ssh: SshOptions | None) -> list[str]:
    if ssh is None:
        return []
    switches = {"--accept-new-host-key": ssh.accept_new_host_key, "--system-ssh": ssh.system_ssh}
    flags = flags_of(identity=ssh.identity, known_hosts=ssh.known_hosts, ssh_config=ssh.config)
    flags += flags_of(remote_folder=ssh.folder)
    return flags + [flag for flag, is_on in switches.items() if is_on]


def _latency_baseline(task: Task, earlier: Baseline | None, path: Path) -> list[str]:
    """Writes the cell's earlier result where `bench` can read it, and returns the flag for that."""
    bench = earlier.bench_of(task) if earlier and task.keeps_latency else None
    if not bench:
        return []
    path.write_text(json.dumps(bench), encoding="utf-8")
    return flags_of(baseline=path, threshold=task.latency_percent)
