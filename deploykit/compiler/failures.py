"""Turns an exception inside TVM into an error that says which step failed."""

from collections.abc import Iterator
from contextlib import contextmanager

from deploykit.errors import DeploykitError, InputError

_LONGEST_CAUSE = 600


@contextmanager
def compiler_step(description: str) -> Iterator[None]:
    try:
        yield
    except (DeploykitError, MemoryError, OSError):
        raise
    except Exception as error:
        cause = str(error).strip()[:_LONGEST_CAUSE] or type(error).__name__
        raise InputError(
            f"the compiler cannot handle this model: {description} failed: {cause}",
            "Fixing symbolic dimensions with --shape may help. --debug shows the traceback.",
        ) from error
