"""deploykit serve"""

from typing import Annotated, Any

import deploykit
from deploykit.cli import options
from deploykit.cli.console import command
from deploykit.report.as_text import service_text


@command(service_text, *options.executing)
def serve(
    profile: options.OptionalProfile = None,
    port: Annotated[
        int | None, options.text("N", "The port to serve on. 0 takes a free one.")
    ] = None,
    key: Annotated[str | None, options.text("K", "The name that clients ask for.")] = None,
    listen: options.Listen = None,
    **shared: Any,
) -> object:
    """Put an SSH, local or QEMU device on a port, or into a pool."""
    return deploykit.serve(profile=profile, port=port, key=key, listen=listen, **shared)
