"""deploykit verify"""

from typing import Annotated

import typer

import deploykit
from deploykit.cli import options
from deploykit.cli.console import execute
from deploykit.errors import CHECK_FAILED
from deploykit.report.as_text import verify_text
from deploykit.support.defaults import DEFAULT_TIMEOUT


def verify(
    source: options.Source,
    profile: options.OptionalProfile = None,
    inputs: options.Inputs = None,
    shapes: options.Shapes = None,
    rtol: Annotated[
        float | None, typer.Option(metavar="R", help="Relative tolerance. Default: by dtype.")
    ] = None,
    atol: Annotated[
        float | None, typer.Option(metavar="A", help="Absolute tolerance. Default: by scale.")
    ] = None,
    device: options.Device = None,
    tracker: options.Tracker = None,
    threads: options.Threads = None,
    timeout: options.Timeout = DEFAULT_TIMEOUT,
    json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Compare the device with TVM on the host and with ONNX Runtime."""
    result = execute(
        lambda: deploykit.verify(
            source,
            profile=profile,
            inputs=inputs,
            shapes=options.parse_shapes(shapes),
            rtol=rtol,
            atol=atol,
            device=device,
            tracker=tracker,
            threads=threads,
            timeout=timeout,
        ),
        verify_text,
        json,
        debug,
    )
    raise typer.Exit(0 if result.passed else CHECK_FAILED)
