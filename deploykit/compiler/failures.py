"""Turns an exception or a crash inside TVM into an error that says which step failed."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from deploykit.errors import DeploykitError, InputError
from deploykit.support.isolation import ChildCrash, is_isolated, isolated

Result = TypeVar("Result")

_LONGEST_CAUSE = 600
_STEP = "\nstep: "


class CompilerError(InputError):
    """The compiler failed on a model that it had accepted."""


@contextmanager
def compiler_step(description: str) -> Iterator[None]:
    if is_isolated():
        os.write(2, f"{_STEP}{description}\n".encode())
    try:
        yield
    except (DeploykitError, MemoryError, OSError):
        raise
    except Exception as error:
        raise _failed(description, str(error).strip() or type(error).__name__) from error


def guarded(compile_: Callable[[], Result]) -> Result:
    try:
        return isolated(compile_)
    except ChildCrash as crash:
        step, _, printed = f"\n{crash.printed}".rpartition(_STEP)[2].partition("\n")
        raise _failed(step or "compiling", f"it crashed ({crash.cause}) {printed}") from crash


def _failed(step: str, cause: str) -> CompilerError:
    return CompilerError(
        f"the compiler cannot handle this model: {step} failed: {cause[:_LONGEST_CAUSE].strip()}",
        "Fixing symbolic dimensions with --shape may help. --debug shows the traceback.",
    )
