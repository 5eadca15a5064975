"""deploykit doctor"""

from typing import Any

import deploykit
from deploykit.cli import options
from deploykit.cli.console import command
from deploykit.errors import ToolError
from deploykit.report.as_text import doctor_text


@command(doctor_text, *options.executing, failure=ToolError.exit_status)
def doctor(profile: options.OptionalProfile = None, **shared: Any) -> object:
    """Check that the tools, the emulator and the agent work."""
    return deploykit.doctor(profile=profile, **shared)
