"""What every command does around its verb: progress, signals, errors and output."""

import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn, TypeVar

from deploykit.errors import DeploykitError, ToolError
from deploykit.report.as_json import to_json
from deploykit.report.progress_bar import show_step
from deploykit.support import progress

Result = TypeVar("Result")

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def execute(
    verb: Callable[[], Result], as_text: Callable[[Result], str], json: bool, debug: bool
) -> Result:
    stopped_by: list[int] = []

    def stop(number: int, _: object) -> None:
        # Only the first unwinds: a second Ctrl-C must not cut the cleaning up short.
        stopped_by.append(number)
        if len(stopped_by) == 1:
            raise KeyboardInterrupt

    for number in _STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, stop)
    try:
        with _stdout_reserved(), progress.shown_by(show_step):
            result = verb()
    except (Exception, KeyboardInterrupt) as error:
        if debug:
            traceback.print_exc()
        # Inside TVM or an import, an interrupt can come back as another exception.
        if stopped_by:
            print("interrupted", file=sys.stderr)
            sys.exit(128 + stopped_by[0])
        _fail(_as_known(error), json)
    print(to_json(result) if json else as_text(result))
    return result


def _as_known(error: BaseException) -> DeploykitError:
    if isinstance(error, DeploykitError):
        return error
    if isinstance(error, OSError | MemoryError):
        return ToolError(str(error) or "out of memory")
    return ToolError(
        f"internal error: {type(error).__name__}: {error}",
        "This is a fault in deploykit. --debug shows the traceback.",
    )


def _fail(error: DeploykitError, json: bool) -> NoReturn:
    print(f"error: {error}", file=sys.stderr)
    if json:
        print(to_json({"error": error.message, "hint": error.hint, "status": error.exit_status}))
    sys.exit(error.exit_status)


@contextmanager
def _stdout_reserved() -> Iterator[None]:
    """Sends whatever libraries print, from Python or C++, to stderr."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
