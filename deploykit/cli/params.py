"""deploykit params"""

from pathlib import Path
from typing import Annotated

import typer

import deploykit
from deploykit.cli import options
from deploykit.cli.console import command
from deploykit.cli.parsing import add_commands
from deploykit.report.shipping import converted_text, params_text

_FORMATS = ".params, .npz, .safetensors or .onnx."


@command(params_text)
def show(file: Annotated[Path, typer.Argument(metavar="FILE", help=_FORMATS)]) -> object:
    """List names, shapes, ranges and NaN counts, and point out swapped bytes."""
    return deploykit.params_show(file)


@command(converted_text)
def convert(
    source: Annotated[Path, typer.Argument(metavar="SRC", help=_FORMATS)],
    destination: Annotated[Path, typer.Argument(metavar="DST", help="Likewise.")],
    swap_bytes: Annotated[
        bool, options.flag("--swap-bytes", "Reverse each number's bytes.")
    ] = False,
) -> object:
    """Write weights in another format, bit for bit."""
    return deploykit.params_convert(source, destination, swap_bytes=swap_bytes)


params = typer.Typer(
    no_args_is_help=True, rich_markup_mode=None, help="Show and convert files of weights."
)
add_commands(params, (show, convert))
