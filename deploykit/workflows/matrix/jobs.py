"""Runs the cells of `ci`. Each check is a process of its own, so that none stops the rest."""

import json
import sys
import time
from collections.abc import Generator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from deploykit.device.link import LinkError
from deploykit.device.pool.protocol import summary
from deploykit.device.transports import tracker
from deploykit.device.transports.base import Destination
from deploykit.device.transports.rpc import parse_location
from deploykit.device.transports.table import transport_of
from deploykit.support import progress
from deploykit.support.processes import Command, started, usable_cores
from deploykit.workflows.matrix.checks import Check, with_error
from deploykit.workflows.results.ci import Cell

_MOST_TRIES = 3
_SECONDS_BETWEEN_COUNTS = 2.0


@dataclass
class Job:
    """A cell whose checks run one after another. An error ends them, and a failure does not."""

    cell: Cell
    checks: list[Check]
    destination: Destination | None
    is_timed: bool

    @property
    def place(self) -> str | None:
        """The address of its board or pool. None for this machine."""
        if self.destination and transport_of(self.destination).TRAITS.is_remote:
            return self.destination.address
        return None

    @property
    def is_pooled(self) -> bool:
        return bool(self.destination and transport_of(self.destination).TRAITS.is_pooled)

    def steps(self, report: Path) -> Generator[None]:
        """Yields while a process runs."""
        start = time.monotonic()
        for check in self.checks:
            found = yield from self._report_of(check, report)
            for _ in range(_MOST_TRIES - 1):
                if not (self.is_pooled and found.get("device_lost")):
                    break
                note = f"{self.cell.model} lost its device, and ran again: {found['error']}"
                self.cell = replace(self.cell, notes=(*self.cell.notes, note))
                found = yield from self._report_of(check, report)
            if "error" in found:
                self.cell = with_error(self.cell, found)
                break
            self.cell = check.read(self.cell, found)
        self.cell = replace(self.cell, seconds=time.monotonic() - start)

    def _report_of(self, check: Check, report: Path) -> Generator[None, None, dict[str, Any]]:
        arguments = [sys.executable, "-P", "-m", "deploykit", *check.words, "--json"]
        command = Command(f"checking {self.cell.model}", arguments, {"TMPDIR": str(report.parent)})
        with report.open("wb") as output, started(command, stdout=output) as child:
            try:
                while child.process.poll() is None:
                    yield
            finally:
                child.interrupt()
            try:
                return dict(json.loads(report.read_bytes()))
            except ValueError:
                return {"error": child.output(), "hint": None}


class _Capacities:
    """How many cells each place takes at once."""

    def __init__(self, jobs: list[Job], most: int | None) -> None:
        # Other cells on this machine would disturb a time that is taken here.
        is_timed_here = any(job.is_timed and job.place is None for job in jobs)
        self._here = most or (1 if is_timed_here else usable_cores())
        self._pools: dict[str | None, tuple[float, int]] = {}

    def of(self, job: Job) -> int:
        if not job.is_pooled:
            return 1 if job.place else self._here
        counted_at, count = self._pools.get(job.place, (0.0, 0))
        if not count or time.monotonic() - counted_at > _SECONDS_BETWEEN_COUNTS:
            count = _pool_size(job)
            self._pools[job.place] = time.monotonic(), count
        return count


def _pool_size(job: Job) -> int:
    """At least 1, so that a cell runs and reports a pool that is empty or out of reach."""
    assert job.destination
    address, key = parse_location(tracker.TRAITS.location_of(job.destination))
    with suppress(LinkError):
        return sum(s.free + s.busy for s in summary(address) if s.key == key) or 1
    return 1


def run_all(jobs: list[Job], most: int | None, scratch: Path) -> list[Cell]:
    """One cell on each core and on each board, and no more than `most` in all."""
    waiting = dict(enumerate(jobs))
    running: dict[int, Generator[None]] = {}
    capacities = _Capacities(jobs, most)
    with ExitStack() as stack:
        advance = stack.enter_context(progress.step(f"Verifying {len(jobs)} cells", len(jobs)))
        while waiting or running:
            for index, job in list(waiting.items()):
                beside = sum(jobs[other].place == job.place for other in running)
                if len(running) < (most or len(jobs)) and beside < capacities.of(job):
                    steps = waiting.pop(index).steps(scratch / f"{index}.json")
                    running[index] = stack.enter_context(closing(steps))
            for index, steps in list(running.items()):
                try:
                    next(steps)
                except StopIteration:
                    del running[index]
                    advance(1)
            time.sleep(0.05)
    return [job.cell for job in jobs]
