"""What every verb of the public API has in common."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from deploykit.support.cache import running_command
from deploykit.workflows.paths import check_call


def as_command(verb: Callable[..., Any]) -> Callable[..., Any]:
    """The verb, with what it takes from the cache kept until it returns, or its block ends."""

    @contextmanager
    def for_a_block(*arguments: Any, **keywords: Any) -> Iterator[Any]:
        with running_command(), verb(*arguments, **keywords) as value:
            yield value

    def for_a_call(*arguments: Any, **keywords: Any) -> Any:
        with running_command():
            check_call(verb, arguments, keywords)
            return verb(*arguments, **keywords)

    gives_a_block = inspect.isgeneratorfunction(inspect.unwrap(verb))
    command = functools.wraps(verb)(for_a_block if gives_a_block else for_a_call)
    # Where pickle looks for it.
    command.__module__ = "deploykit"
    return command
