"""The `deploykit` command."""

import io
import sys
from typing import Annotated

import typer

from deploykit.cli import bench, build, doctor, profiles, run, verify

# Plain help: rendering it with rich would double the time that --help takes.
app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for command in (build.build, verify.verify, run.run, bench.bench, profiles.profiles, doctor.doctor):
    app.command()(command)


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
    """Put an ONNX model on an odd Linux device, and prove that it computes the same there."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the terminal's encoding lacks must not cost the result.
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="deploykit")
