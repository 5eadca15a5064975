"""deploykit inspect"""

from typing import Annotated, Any

import deploykit
from deploykit.cli import options
from deploykit.cli.console import command
from deploykit.report.as_files import write_html
from deploykit.report.inspection import inspect_text
from deploykit.support.defaults import DEFAULT_TIMEOUT


@command(inspect_text, options.compiling)
def inspect(
    source: options.Source,
    profile: options.OptionalProfile = None,
    inputs: options.Inputs = None,
    max_ram: Annotated[str | None, options.text("SIZE", "Fail above this, such as 64M.")] = None,
    max_flash: Annotated[str | None, options.text("SIZE", "Fail above this, such as 512K.")] = None,
    aot: Annotated[
        bool | None, options.flag("--aot/--sdk", "Measure only that export. Default: both.")
    ] = None,
    timeout: Annotated[
        float | None,
        options.text("SECONDS", f"Longest wait for the SDK's runs. Default: {DEFAULT_TIMEOUT:g}."),
    ] = None,
    html: options.Html = None,
    **shared: Any,
) -> object:
    """Describe a model and, for a profile, the flash and RAM that it takes."""
    result = deploykit.inspect(
        source,
        profile=profile,
        inputs=inputs,
        max_ram=max_ram,
        max_flash=max_flash,
        aot=aot,
        timeout=timeout,
        **shared,
    )
    if html:
        write_html("inspect", result, html)
    return result
