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
        Path | None, typer.Argument(metavar="[BUNDLE]", help="--rollback and --status need none.")
    ] = None,
    rollback: Annotated[bool, options.flag("--rollback", "Return to the release before.")] = False,
    release: Annotated[
        str | None, options.text("NAME", "With --rollback: a name, its digest, or a label.")
    ] = None,
    status: Annotated[bool, options.flag("--status", "Only list the releases.")] = False,
    label: Annotated[str | None, options.text("TEXT", "Your own name for the release.")] = None,
    with_files: Annotated[
        list[Path] | None, options.text("FILE", "Put it in the release. Repeatable.", "--with")
    ] = None,
    then: Annotated[
        str | None, options.text("COMMAND", "Run it there after the switch. Undo that if it fails.")
    ] = None,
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
    # Imported here, so that --help does not wait for it.
    from deploykit.device.destinations import members_of

    is_group = bool(device and members_of(device[0]))
    return deploykit.deploy(
        bundle,
        to=to,
        rollback=rollback,
        release=release,
        status=status,
        label=label,
        with_files=with_files,
        then=then,
        keep=keep,
        change_interface=change_interface,
        profile=profile,
        rtol=rtol,
        atol=atol,
        **({"devices": device} if is_group else options.one_or_several(device)),
        **shared,
    )
