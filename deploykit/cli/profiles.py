"""deploykit profiles"""

from typing import Annotated

import typer

import deploykit
from deploykit.cli import options
from deploykit.cli.console import execute
from deploykit.report.as_text import profile_text, profiles_text


def profiles(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="A shipped profile, or a YAML file.")
    ] = None,
    json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """List the shipped profiles, or show one in full."""
    if name is None:
        execute(lambda: deploykit.profiles(), profiles_text, json, debug)
    else:
        execute(lambda: deploykit.profiles(name)[0], profile_text, json, debug)
