"""deploykit deploy"""

from pathlib import Path
from typing import Annotated, Any

import typer

import deploykit
from deploykit.cli import options
from deploykit.cli.console import command
from deploykit.report.shipping import deploy_text


@command(deploy_text, options.choosing_runner, options.bounding, options.connecting)
def deploy(
    to: Annotated[str, options.text("DIR", "The folder on the device.")],
    bundle: Annotated[
        Path | None, typer.Argument(metavar="[BUNDLE]", help="A rollback needs none.")
    ] = None,
    rollback: Annotated[bool, options.flag("--rollback", "Return to the release before.")] = False,
    device: options.Devices = None,
    keep: Annotated[int | None, options.text("N", "Earlier releases to keep. Default: 3.")] = None,
    change_interface: Annotated[
        bool, options.flag("--change-interface", "Switch even if inputs, outputs or layout differ.")
    ] = False,
    profile: options.OptionalProfile = None,
    rtol: options.Rtol = None,
    atol: options.Atol = None,
    **shared: Any,
) -> object:
    """Install a bundle on devices, test it, and switch to it."""
    return deploykit.deploy(
        bundle,
        to=to,
        rollback=rollback,
        keep=keep,
        change_interface=change_interface,
        profile=profile,
        rtol=rtol,
        atol=atol,
        **options.one_or_several(device),
        **shared,
    )
