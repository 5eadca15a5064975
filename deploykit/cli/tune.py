"""deploykit tune"""

from pathlib import Path
from typing import Annotated, Any

import typer

import deploykit
from deploykit.cli import options
from deploykit.cli.console import command
from deploykit.report.timings import tune_text


@command(tune_text, options.compiling, *options.executing)
def tune(
    model: Annotated[
        Path, typer.Argument(metavar="MODEL", help="An .onnx, a .tflite or a pipeline file.")
    ],
    profile: options.OptionalProfile = None,
    budget: Annotated[
        str, typer.Option(metavar="90s|10m|2h", help="For the whole command.")
    ] = "10m",
    inputs: options.Inputs = None,
    threads: options.Threads = None,
    **shared: Any,
) -> object:
    """Search for faster schedules, and keep them in --records."""
    return deploykit.tune(
        model, profile=profile, budget=budget, inputs=inputs, threads=threads, **shared
    )
