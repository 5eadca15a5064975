"""deploykit export"""

from pathlib import Path
from typing import Annotated, Any

import deploykit
from deploykit.cli import options
from deploykit.cli.console import command
from deploykit.report.shipping import export_text


@command(export_text, options.bounding)
def export(
    bundle: options.Bundle,
    output: Annotated[Path, options.text("DIR", "The folder to write.", "--output", "-o")],
    aot: Annotated[
        bool, options.flag("--aot", "The model as one static library, with no runtime.")
    ] = False,
    name: Annotated[
        str | None, options.text("NAME", "With --aot or --package: names the library.", "--name")
    ] = None,
    package: Annotated[
        str | None, options.text("KIND", "That library as a wheel, deb, ipk, buildroot or yocto.")
    ] = None,
    package_version: Annotated[
        str | None, options.text("1.2.3", "Default: from the date and time.")
    ] = None,
    architecture: Annotated[
        str | None, options.text("NAME", "As the board's installer calls it. Default: by profile.")
    ] = None,
    **shared: Any,
) -> object:
    """Write a library and an example for your program, or a package."""
    return deploykit.export(
        bundle,
        output=output,
        aot=aot,
        name=name,
        package=package,
        package_version=package_version,
        architecture=architecture,
        **shared,
    )
