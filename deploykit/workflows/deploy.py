"""The deploy verb."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any, Unpack, overload

from deploykit.data.max_shapes import MaxShapes
from deploykit.device.destinations import members_of
from deploykit.device.selection import DeviceRequest, share_ssh_options
from deploykit.errors import InputError
from deploykit.support.files import PathLike
from deploykit.workflows.bundles.subjects import open_bundle_for, profile_for
from deploykit.workflows.deployment.contents import Contents
from deploykit.workflows.deployment.device import Deployment, Order
from deploykit.workflows.deployment.fleet import run_all, run_one
from deploykit.workflows.judging.comparison import Tolerance
from deploykit.workflows.options import DeviceOptions, named_devices, refuse_unused
from deploykit.workflows.results.shipping import DeployResult, DeployTable

_DEFAULT_KEEP = 3


class DeployOptions(DeviceOptions, total=False):
    rollback: bool
    release: str | None
    status: bool
    label: str | None
    with_files: Sequence[PathLike] | None
    then: str | None
    keep: int | None
    change_interface: bool
    profile: PathLike | None
    rtol: float | None
    atol: float | None
    max_shapes: MaxShapes | None


@overload
def deploy(
    bundle: PathLike | None = None,
    *,
    to: str,
    devices: None = None,
    **options: Unpack[DeployOptions],
) -> DeployResult: ...


@overload
def deploy(
    bundle: PathLike | None = None,
    *,
    to: str,
    devices: Sequence[str],
    **options: Unpack[DeployOptions],
) -> DeployTable: ...


def deploy(
    bundle: PathLike | None = None,
    *,
    to: str,
    devices: Sequence[str] | None = None,
    **options: Unpack[DeployOptions],
) -> DeployResult | DeployTable:
    """Installs a bundle as a release in the device's folder `to`, tests it, and switches to it.

    A release that fails its test gives `passed` false, and one with other inputs or outputs is
    refused, unless `change_interface`. It holds `with_files` too. With `aot` it is one program,
    whose sizes `max_shapes` may bound. `then` is a shell command to run there after the switch,
    which is undone if that fails. `keep` earlier releases stay, 3 by default.

    `rollback` returns to the `release` of that name, digest or `label`, or else to the one before.
    `status` only lists the releases. Neither needs a bundle if the device's profile is known.

    It returns a `DeployResult` or, given `devices`, a `DeployTable`. Those may be groups of the
    project file. All are tested at once, and none switches unless all have passed.
    """
    if unknown := options.keys() - DeployOptions.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument '{min(unknown)}'")
    if (options.get("keep") or 0) < 0 or not str(to) or "\0" in str(to):
        raise InputError("--to must name a folder, and --keep cannot be negative")
    _check_combination(bundle, options)
    requests, profile = _requests(devices, options), options.get("profile")
    opened = None if bundle is None else open_bundle_for(Path(bundle), profile)
    targets = [opened.manifest.profile if opened else profile_for(profile, r) for r in requests]
    for target in targets:
        target.require_own_runtime("deploy")
    contents, keep, status = None, options.get("keep"), bool(options.get("status"))
    if opened and not options.get("rollback") and not status:
        contents = Contents(
            opened,
            Tolerance(options.get("rtol"), options.get("atol")),
            aot=requests[0].aot,
            max_shapes=options.get("max_shapes"),
            label=options.get("label"),
            user_files=[Path(path) for path in options.get("with_files") or ()],
        )
        keep = _DEFAULT_KEEP if keep is None else keep
    order = Order(
        PurePosixPath(re.sub(r"^~(/|$)", "./", str(to))),
        contents,
        options.get("release"),
        keep,
        bool(options.get("change_interface")),
        options.get("then"),
    )
    deployments = [Deployment(*each, order) for each in zip(requests, targets, strict=True)]
    if devices is None:
        return run_one(deployments[0], status)
    return run_all(deployments, status, is_undo=not contents and not order.release)


def _check_combination(bundle: PathLike | None, options: DeployOptions) -> None:
    def refuse(why: str, *names: str) -> None:
        refuse_unused(why, None, **{name: options.get(name) for name in names})

    for_new = "rtol", "atol", "max_shapes", "label", "with_files"
    if options.get("status"):
        changes = "rollback", "then", "keep", "change_interface"
        refuse("does not go with --status, which changes nothing", *for_new, *changes)
    elif options.get("rollback"):
        refuse("does not go with --rollback, which takes the earlier release as it is", *for_new)
    elif bundle is None:
        raise InputError("deploy needs a bundle, --rollback or --status")
    if not options.get("rollback"):
        refuse("goes with --rollback", "release")
    if not options.get("aot"):
        refuse("goes with --aot", "max_shapes")
    if "\0" in (options.get("then") or ""):
        raise InputError("--then cannot hold a NUL character")
    if isinstance(options.get("with_files"), str | Path):
        raise InputError("'with_files' must be a list of files")


def _requests(devices: Sequence[str] | None, options: DeployOptions) -> list[DeviceRequest]:
    names = named_devices(options.get("device"), devices)
    if devices is not None:
        names = _without_groups(devices)
    keys = DeviceOptions.__annotations__.keys() - {"device", "ssh"}
    shared: dict[str, Any] = {key: value for key, value in options.items() if key in keys}
    by_address: dict[str, DeviceRequest] = {}
    logins = share_ssh_options(names, options.get("ssh"))
    for device in names:
        request = DeviceRequest(device, ssh=logins[device], **shared)
        if request.destination is None or request.traits is None or request.traits.is_pooled:
            raise InputError("deploy needs a particular device", "Add --device ssh://USER@HOST.")
        # It would wait for its own lock.
        if earlier := by_address.get(request.destination.address):
            raise InputError(f"--device: '{earlier.device}' and '{device}' are the same device")
        by_address[request.destination.address] = request
    return list(by_address.values())


def _without_groups(devices: Sequence[str]) -> list[str]:
    """A device that a group brings is taken once, whoever else names it."""
    names: list[str] = []
    grouped: set[str] = set()
    for name in devices:
        if members := members_of(name):
            names += [member for member in members if member not in names]
            grouped.update(members)
        elif name not in grouped:
            names.append(name)
    return names
