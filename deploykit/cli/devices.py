"""deploykit devices"""

from typing import Annotated

import typer

import deploykit
from deploykit.cli.console import command
from deploykit.report.as_text import pool_text
from deploykit.support.defaults import TRACKER_PORT


@command(pool_text)
def devices(
    tracker: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="The pool's tracker.")
    ] = f"127.0.0.1:{TRACKER_PORT}",
) -> object:
    """Show a pool's free and busy devices, and its queue."""
    return deploykit.devices(tracker=tracker)
