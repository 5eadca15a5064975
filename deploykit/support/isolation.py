"""Runs a function in a forked process, so that a crash in TVM or LLVM is reported, not inherited.

A fork, because a fresh interpreter would take seconds to import TVM.
"""

import ctypes
import faulthandler
import gc
import os
import pickle
import signal
import tempfile
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, NoReturn, TypeVar

from deploykit.errors import DeploykitError, ToolError
from deploykit.support import progress
from deploykit.support.signals import STOP_SIGNALS

Result = TypeVar("Result")

_SET_PARENT_DEATH_SIGNAL = 1
_LOG_TAIL_BYTES = 2**16

_in_child = False

# An object of the parent may join threads as it is freed, as ONNX Runtime's sessions do. A child
# has none of those threads, and would hang if it collected one.
os.register_at_fork(after_in_child=gc.freeze)


class ChildCrash(ToolError):
    def __init__(self, cause: str, printed: str) -> None:
        super().__init__(f"a helper process crashed ({cause}): {printed}")
        self.cause, self.printed = cause, printed


def is_isolated() -> bool:
    return _in_child


def isolated(function: Callable[[], Result]) -> Result:
    """What it prints is dropped, unless it crashes. Its result must be picklable."""
    with forked(function) as result:
        return result()


@contextmanager
def forked(function: Callable[[], Result]) -> Iterator[Callable[[], Result]]:
    """Starts it, and yields a function that waits for its result. Leaving the block ends it."""
    with tempfile.TemporaryFile() as answer, tempfile.TemporaryFile() as log:
        with warnings.catch_warnings(action="ignore"):
            child = os.fork()
        if child == 0:
            _answer(function, answer, log)
        ended = False

        def result() -> Result:
            nonlocal ended
            status, ended = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), True
            if status:
                cause = signal.Signals(-status).name if status < 0 else f"exit status {status}"
                log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
                raise ChildCrash(cause, log.read().decode(errors="replace").strip())
            answer.seek(0)
            value, error, trace = pickle.load(answer)
            if error:
                raise error from RuntimeError(f"in the forked process:\n{trace}")
            return value  # type: ignore[no-any-return]

        try:
            yield result
        finally:
            if not ended:
                with suppress(ChildProcessError, ProcessLookupError):
                    os.kill(child, signal.SIGTERM)
                    os.waitpid(child, 0)


def _answer(function: Callable[[], object], answer: IO[bytes], log: IO[bytes]) -> NoReturn:
    global _in_child
    status, _in_child = 1, True
    try:
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        faulthandler.disable()
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
        try:
            with progress.shown_by(None):
                outcome: tuple[object, Exception | None, str] = function(), None, ""
        except Exception as error:
            plain = isinstance(error, DeploykitError | OSError | MemoryError)
            sent = error if plain else RuntimeError(f"{type(error).__name__}: {error}")
            outcome = None, sent, traceback.format_exc()
        pickle.dump(outcome, answer)
        answer.flush()
        status = 0
    finally:
        os._exit(status)
