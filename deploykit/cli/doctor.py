"""deploykit doctor"""

import typer

import deploykit
from deploykit.cli import options
from deploykit.cli.console import execute
from deploykit.errors import ToolError
from deploykit.report.as_text import doctor_text


def doctor(
    profile: options.OptionalProfile = None,
    device: options.Device = None,
    json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Check that the tools, the emulator and the agent work."""
    result = execute(
        lambda: deploykit.doctor(profile=profile, device=device), doctor_text, json, debug
    )
    raise typer.Exit(0 if result.passed else ToolError.exit_status)
