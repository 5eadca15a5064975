"""deploykit probe"""

from pathlib import Path
from typing import Annotated, Any

import deploykit
from deploykit.cli import options
from deploykit.cli.console import command
from deploykit.report.as_text import probe_text


@command(probe_text, *options.executing)
def probe(
    output: Annotated[
        Path | None, options.text("FILE.yaml", "Write the profile here.", "--output", "-o")
    ] = None,
    profile: Annotated[
        str | None, options.text("P", "Needed only to start an emulator.", "--profile", "-p")
    ] = None,
    **shared: Any,
) -> object:
    """Read what a device is, and write a profile for it."""
    return deploykit.probe(output=output, profile=profile, **shared)
