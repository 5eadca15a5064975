"""deploykit cache"""

from typing import Annotated

import typer

import deploykit
from deploykit.cli import options
from deploykit.cli.console import command
from deploykit.cli.parsing import add_commands
from deploykit.report.cache import cache_text, freed_text

_MAX_HELP = "Also remove the least recently used entries, down to this size, as in 200M."


@command(cache_text)
def show() -> object:
    """List what is there, by target and by kind."""
    return deploykit.cache_show()


@command(freed_text)
def prune(limit: Annotated[str | None, options.text("SIZE", _MAX_HELP, "--max")] = None) -> object:
    """Remove what has not been used for 30 days, and what killed commands left."""
    return deploykit.cache_prune(max=limit)


@command(freed_text)
def clear() -> object:
    """Remove everything. It is built again when it is needed."""
    return deploykit.cache_clear()


cache = typer.Typer(
    no_args_is_help=True, rich_markup_mode=None, help="Show the cache, and get its space back."
)
add_commands(cache, (show, prune, clear))
