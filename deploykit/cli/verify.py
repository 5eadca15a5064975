"""deploykit verify"""

from typing import Annotated, Any

import deploykit
from deploykit.cli import options
from deploykit.cli.console import command
from deploykit.report.as_text import verify_text


@command(verify_text, options.compiling, options.executing)
def verify(
    source: options.Source,
    profile: options.OptionalProfile = None,
    inputs: options.Inputs = None,
    rtol: Annotated[
        float | None, options.text("R", "Relative tolerance. Default: by dtype.")
    ] = None,
    atol: Annotated[
        float | None, options.text("A", "Absolute tolerance. Default: by scale.")
    ] = None,
    threads: options.Threads = None,
    instructions: Annotated[
        bool, options.flag("--instructions", "Also count instructions under QEMU.")
    ] = False,
    **shared: Any,
) -> object:
    """Compare the device with TVM on the host and with ONNX Runtime."""
    return deploykit.verify(
        source,
        profile=profile,
        inputs=inputs,
        rtol=rtol,
        atol=atol,
        threads=threads,
        instructions=instructions,
        **shared,
    )
