"""deploykit build"""

from pathlib import Path
from typing import Annotated

import typer

import deploykit
from deploykit.cli import options
from deploykit.cli.console import execute
from deploykit.report.as_text import build_text


def build(
    profile: options.Profile,
    model: Annotated[
        Path | None, typer.Argument(metavar="[MODEL.onnx]", help="Without one: the agent alone.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="BUNDLE", help="Default: ./MODEL-PROFILE."),
    ] = None,
    shapes: options.Shapes = None,
    inputs: options.Inputs = None,
    json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Cross-build the runtime, and compile a model to a bundle."""
    execute(
        lambda: deploykit.build(
            model,
            profile=profile,
            output=output,
            shapes=options.parse_shapes(shapes),
            inputs=inputs,
        ),
        build_text,
        json,
        debug,
    )
