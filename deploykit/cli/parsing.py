"""Reads a command line so that none of its words is lost."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import typer
from typer.core import TyperCommand

from deploykit.cli.console import fail
from deploykit.errors import InputError


class _StrictCommand(TyperCommand):
    """Left to itself, the parser keeps the last of an option's values, and takes '' for '.'."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        values, _, given = self.make_parser(ctx).parse_args(list(args))
        # A line that is being completed is not whole yet.
        if not ctx.resilient_parsing:
            for parameter, count in Counter(given).items():
                if fault := _fault(parameter, count, values.get(parameter.name or "")):
                    fail(InputError(f"{parameter.opts[0]} {fault}"), json=bool(values.get("json")))
        return super().parse_args(ctx, args)


def _fault(parameter: Any, count: int, value: object) -> str | None:
    if count > 1 and parameter.secondary_opts:
        return f"and {parameter.secondary_opts[0]} are one choice, which is made {count} times"
    if count > 1 and not parameter.multiple and not parameter.is_flag:
        return f"takes one value, and is given {count} times"
    words = value if isinstance(value, list | tuple) else [value]
    if any(isinstance(word, str) and not word.strip() for word in words):
        return "is blank, as an unset variable leaves it"
    return None


def add_commands(app: typer.Typer, commands: Iterable[Callable[..., None]]) -> None:
    for command in commands:
        app.command(cls=_StrictCommand)(command)
