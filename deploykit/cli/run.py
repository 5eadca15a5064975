"""deploykit run"""

from pathlib import Path
from typing import Annotated

import typer

import deploykit
from deploykit.cli import options
from deploykit.cli.console import execute
from deploykit.report.as_text import run_text
from deploykit.support.defaults import DEFAULT_TIMEOUT


def run(
    bundle: Annotated[Path, typer.Argument(metavar="BUNDLE", help="Made by 'deploykit build'.")],
    inputs: options.RequiredInputs,
    outputs: Annotated[
        Path | None, typer.Option(metavar="OUT.npz", help="Without it, a summary is printed.")
    ] = None,
    profile: options.OptionalProfile = None,
    device: options.Device = None,
    tracker: options.Tracker = None,
    threads: options.Threads = None,
    timeout: options.Timeout = DEFAULT_TIMEOUT,
    json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Run a bundle once on a device."""
    execute(
        lambda: deploykit.run(
            bundle,
            inputs,
            outputs=outputs,
            profile=profile,
            device=device,
            tracker=tracker,
            threads=threads,
            timeout=timeout,
        ),
        run_text,
        json,
        debug,
    )
