"""Shows long steps on stderr: as a bar on a terminal, as occasional lines in a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from deploykit.support.progress import Advance

_LOG_SECONDS = 15


@contextmanager
def show_step(description: str, total: int | None) -> Iterator[Advance]:
    with (_bar if sys.stderr.isatty() else _log)(description, total) as advance:
        yield advance


@contextmanager
def _bar(description: str, total: int | None) -> Iterator[Advance]:
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
    )
    console = Console(stderr=True)
    with progress.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(description, total=total)
        yield lambda amount: bar.advance(task, amount)


@contextmanager
def _log(description: str, total: int | None) -> Iterator[Advance]:
    done, last_line = 0, time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, last_line
        done += amount
        if total and time.monotonic() - last_line > _LOG_SECONDS:
            last_line = time.monotonic()
            print(f"{description}: {done / total:.0%}", file=sys.stderr, flush=True)

    print(f"{description}...", file=sys.stderr, flush=True)
    yield advance
