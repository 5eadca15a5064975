"""What every command does around its verb: progress, errors and output."""

import inspect
import os
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Annotated, Any, NoReturn

import typer

from deploykit.errors import CHECK_FAILED, DeploykitError, ToolError
from deploykit.report.as_json import to_json
from deploykit.report.progress_bar import show_step
from deploykit.support import progress
from deploykit.support.signals import interrupt_on_signals
from deploykit.support.terminal import printable
from deploykit.workflows.paths import REPORTS, check_paths


class Shown:
    """A result, with options for its text."""

    def __init__(self, result: object, **style: object) -> None:
        self.result, self.style = result, style


def command(
    as_text: Callable[..., str],
    *groups: Callable[..., dict[str, Any]],
    failure: int = CHECK_FAILED,
) -> Callable[[Callable[..., Any]], Callable[..., None]]:
    """Makes a command of a function that calls a verb.

    Each of `groups` declares some options, and turns them into the verb's keyword arguments. A
    verb that is a context manager runs until it is interrupted. `failure` is the exit status for
    a result that has not `passed`, unless that has an `exit_status`.
    """

    def decorate(call: Callable[..., Any]) -> Callable[..., None]:
        own, *shared = (_parameters(function) for function in (call, *groups))

        def run(json: bool, debug: bool, **given: Any) -> None:
            def verb() -> Any:
                keywords = {name: given[name] for name in own}
                for group, names in zip(groups, shared, strict=True):
                    keywords |= group(**{name: given[name] for name in names})
                # The verb checks its own outputs, but does not know of these.
                if any(keywords.get(report) for report in REPORTS):
                    check_paths(keywords)
                result = call(**keywords)
                style.update(result.style if isinstance(result, Shown) else {})
                return result.result if isinstance(result, Shown) else result

            style: dict[str, Any] = {}
            result = _execute(verb, to_json if json else lambda r: as_text(r, **style), json, debug)
            status = getattr(result, "exit_status", failure)
            sys.exit(0 if getattr(result, "passed", True) else status)

        every = [p for part in (own, *shared, _parameters(_output_options)) for p in part.values()]
        run.__name__, run.__doc__ = call.__name__, call.__doc__
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in every}
        run.__signature__ = inspect.Signature(every)  # type: ignore[attr-defined]
        return run

    return decorate


def _output_options(
    json: Annotated[
        bool, typer.Option("--json", help="Print one JSON document on stdout.")
    ] = False,
    debug: Annotated[bool, typer.Option("--debug", help="Show a traceback on error.")] = False,
) -> None: ...


def _parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    declared = inspect.signature(function).parameters.items()
    return {n: p.replace(kind=p.KEYWORD_ONLY) for n, p in declared if p.kind != p.VAR_KEYWORD}


def _execute(verb: Callable[[], Any], render: Callable[[Any], str], json: bool, debug: bool) -> Any:
    stopped_by = interrupt_on_signals()
    try:
        with ExitStack() as stack:
            with _stdout_reserved(), progress.shown_by(show_step), warnings.catch_warnings():
                warnings.showwarning = lambda text, *_: _tell(f"warning: {text}")
                result = verb()
                if is_service := isinstance(result, AbstractContextManager):
                    result = stack.enter_context(result)
            with suppress(KeyboardInterrupt if is_service else BrokenPipeError):
                print(printable(render(result)), flush=True)
                while is_service:
                    time.sleep(3600)
    except (Exception, KeyboardInterrupt) as error:
        if debug:
            _tell(traceback.format_exc())
        # Inside TVM or an import, an interrupt can come back as another exception.
        if stopped_by:
            _tell("\n".join(["interrupted", *getattr(error, "__notes__", ())]))
            sys.exit(128 + stopped_by[0])
        for note in getattr(error, "__notes__", ()):
            _tell(note)
        fail(_as_known(error), json)
    return result


def _tell(text: str) -> None:
    print(printable(text), file=sys.stderr)


def _as_known(error: BaseException) -> DeploykitError:
    if isinstance(error, DeploykitError):
        return error
    if isinstance(error, OSError | MemoryError):
        return ToolError(str(error) or "out of memory")
    return ToolError(
        f"internal error: {type(error).__name__}: {error}",
        "This is a fault in deploykit. --debug shows the traceback.",
    )


def fail(error: DeploykitError, json: bool) -> NoReturn:
    _tell(f"error: {error}")
    if json:
        fields = {"error": error.message, "hint": error.hint, "status": error.exit_status}
        print(to_json(fields | {"device_lost": True} if error.device_lost else fields))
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
