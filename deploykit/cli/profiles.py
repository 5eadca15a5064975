"""deploykit profiles"""

from typing import Annotated

import typer

import deploykit
from deploykit.cli.console import command
from deploykit.report.as_text import profiles_text


@command(profiles_text)
def profiles(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="A shipped profile, or a YAML file.")
    ] = None,
) -> object:
    """List the shipped profiles, or show one in full."""
    return deploykit.profiles() if name is None else deploykit.profiles(name)[0]
