"""The `deploykit` command."""

import atexit
import gc
import importlib
import io
import sys
from typing import Annotated

import typer

from deploykit.cli.cache import cache
from deploykit.cli.params import params
from deploykit.cli.parsing import add_commands

_COMMANDS = """
    inspect build verify run quantize evaluate bench tune export deploy
    probe tracker serve devices ci profiles doctor
"""
_OBJECTS_BETWEEN_COLLECTIONS = 20_000

# Plain help: rendering it with rich would double the time that --help takes.
app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
add_commands(
    app,
    (getattr(importlib.import_module(f"deploykit.cli.{name}"), name) for name in _COMMANDS.split()),
)
app.add_typer(params, name="params")
app.add_typer(cache, name="cache")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"deploykit {version('deploykit')}")
        raise typer.Exit


@app.callback()
def _about(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Put a model on an odd Linux device, and prove that it computes the same there."""


def main(arguments: list[str] | None = None) -> None:
    # Importing TVM and ONNX makes half a million objects that live to the end. Searching them for
    # garbage, meanwhile and at exit, would take a quarter of a short command's time.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the terminal's encoding lacks must not cost the result.
        sys.stdout.reconfigure(errors="backslashreplace")
    words = list(sys.argv[1:] if arguments is None else arguments)
    # Typer has no option whose value may be left out.
    for index, (word, following) in enumerate(zip(words, [*words[1:], "-"], strict=False)):
        if word == "--listen" and following.startswith("-"):
            words[index] = "--listen=0.0.0.0"
    app(words, prog_name="deploykit")
