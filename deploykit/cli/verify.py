"""deploykit verify"""

from pathlib import Path
from typing import Annotated, Any

import deploykit
from deploykit.cli import options
from deploykit.cli.console import command
from deploykit.report.as_files import write_html
from deploykit.report.as_text import verify_text


@command(verify_text, options.compiling, options.choosing_runner, *options.executing)
def verify(
    source: options.Source,
    profile: options.OptionalProfile = None,
    inputs: options.Inputs = None,
    dataset: options.Dataset = None,
    rtol: options.Rtol = None,
    atol: options.Atol = None,
    threads: options.Threads = None,
    instructions: Annotated[
        bool, options.flag("--instructions", "Also count instructions and estimate cycles.")
    ] = False,
    dump: Annotated[
        Path | None, options.text("DIR", "Save the IR and each kernel's results.")
    ] = None,
    html: options.Html = None,
    **shared: Any,
) -> object:
    """Compare the device with TVM on the host and with ONNX Runtime or LiteRT."""
    result = deploykit.verify(
        source,
        profile=profile,
        inputs=inputs,
        dataset=dataset,
        rtol=rtol,
        atol=atol,
        threads=threads,
        instructions=instructions,
        dump=dump,
        **shared,
    )
    if html:
        write_html("verify", result, html)
    return result
