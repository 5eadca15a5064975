"""Makes a new release current on one device, or an earlier one."""

import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from deploykit.device.link import LinkError
from deploykit.errors import DeviceError, InputError
from deploykit.support.files import sha256
from deploykit.workflows.deployment.interfaces import Interface, changes
from deploykit.workflows.deployment.releases import Release, Releases

_CHANGE_HINT = "If the program on the device is ready for that, add --change-interface."


@dataclass(frozen=True)
class Outcome:
    passed: bool
    summary: str
    sent: tuple[str, ...] = ()


def install(
    releases: Releases, sources: Mapping[str, Path], release: Release, change_interface: bool
) -> Outcome:
    current = releases.current
    release.files = {name: sha256(path) for name, path in sources.items()}
    release.previous = current
    old = releases.record(current)
    if old and old.has_same_contents(release):
        if not releases.fault_of(current, old):
            return Outcome(True, f"{current} is this bundle already, and passes its test.")
        release.previous = old.previous
    elif not change_interface:
        _check_interface(releases, release.interface, "this bundle")
    try:
        with tempfile.TemporaryDirectory(prefix="deploykit-") as scratch:
            sent = tuple(releases.stage(release, sources, Path(scratch)))
        if fault := releases.fault_of(None, release):
            releases.discard_draft()
            summary = f"The release failed its test on the device, and nothing changed: {fault}"
            return Outcome(False, summary, sent)
    except LinkError:
        raise
    except DeviceError as error:
        with suppress(DeviceError):
            releases.discard_draft()
        raise DeviceError(error.message, f"{error.hint or ''} {releases.state}".strip()) from error
    name = releases.commit(release)
    return Outcome(True, f"{name} passed its test on the device, and is current.", sent)


def roll_back(releases: Releases, change_interface: bool) -> Outcome:
    current = releases.current
    if record := releases.record(current):
        name = record.previous
    else:
        name = next(
            (other for other in reversed(releases.names) if current and other < current), None
        )
    if not name or not (earlier := releases.record(name)):
        raise InputError("there is no earlier release to roll back to")
    if fault := releases.fault_of(name, earlier):
        summary = f"The earlier release, {name}, fails its test, and nothing changed: {fault}"
        return Outcome(False, summary)
    if not change_interface:
        _check_interface(releases, releases.interface(name), name)
    releases.switch_to(name)
    return Outcome(True, f"Rolled back from {current} to {name}, which passes its test.")


def _check_interface(releases: Releases, new: Interface | None, name: str) -> None:
    current = releases.current
    if current is None or current not in releases.names:
        return
    old = releases.interface(current)
    if old is None or new is None:
        raise InputError(
            f"the inputs and outputs of {current if old is None else name} cannot be read, so "
            "they may not be those that the program on the device uses",
            f"{releases.state} {_CHANGE_HINT}",
        )
    if found := list(changes(old, new)):
        listing = "".join(f"\n  {change}" for change in found)
        raise InputError(
            f"{name} would break a program that uses {current}:{listing}",
            f"{releases.state} {_CHANGE_HINT}",
        )
