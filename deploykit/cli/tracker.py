"""deploykit tracker"""

from typing import Annotated

import typer

import deploykit
from deploykit.cli import options
from deploykit.cli.console import command
from deploykit.report.as_text import service_text
from deploykit.support.defaults import TRACKER_PORT


@command(service_text)
def tracker(
    port: Annotated[int, typer.Option(metavar="N", help="0 takes a free one.")] = TRACKER_PORT,
    listen: options.Listen = None,
) -> object:
    """Run the tracker of a pool of devices."""
    return deploykit.tracker(port=port, listen=listen)
