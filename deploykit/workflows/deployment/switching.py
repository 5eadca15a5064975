"""Readies a new release on one device, or an earlier one, and then makes it current."""

import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from deploykit.device.link import LinkError
from deploykit.errors import DeviceError, InputError
from deploykit.workflows.deployment.interfaces import Interface, changes
from deploykit.workflows.deployment.releases import Release, Releases

_CHANGE_HINT = "If the program on the device is ready for that, add --change-interface."


@dataclass(frozen=True)
class Outcome:
    passed: bool
    summary: str


@dataclass(frozen=True)
class Candidate:
    """A release that is on the device and has been tested there, and is not current yet."""

    name: str
    outcome: Outcome
    """What there is to say once it is current, or why it must not be."""
    is_draft: bool = False
    sent: tuple[str, ...] = ()


def stage(
    releases: Releases, sources: Mapping[str, Path], release: Release, change_interface: bool
) -> Candidate:
    current = release.previous = releases.current
    old = releases.record(current)
    if current and old and old.has_same_contents(release):
        is_relabelled = release.label not in (None, old.label)
        if releases.fault_of(current, old):
            release.previous = old.previous
        elif not is_relabelled:
            summary = f"{current} is this bundle already, and passes its test."
            return Candidate(current, Outcome(True, summary))
    elif not change_interface:
        _check_interface(releases, release.interface, "this bundle")
    try:
        with tempfile.TemporaryDirectory(prefix="deploykit-") as scratch:
            sent = tuple(releases.stage(release, sources, Path(scratch)))
        fault = releases.fault_of(None, release)
    except LinkError:
        raise
    except DeviceError as error:
        with suppress(DeviceError):
            releases.discard_draft()
        raise DeviceError(error.message, f"{error.hint or ''} {releases.state}".strip()) from error
    name = releases.next_name(release)
    summary = f"{name} passed its test on the device, and is current."
    if fault:
        summary = f"The release failed its test on the device, and nothing changed: {fault}"
    return Candidate(name, Outcome(not fault, summary), is_draft=True, sent=sent)


def find_earlier(releases: Releases, wanted: str | None, change_interface: bool) -> Candidate:
    """The release that `wanted` names, or else the one before the current one."""
    current = releases.current
    name = _previous(releases) if wanted is None else _named(releases, wanted)
    if not name or not (earlier := releases.record(name)):
        raise InputError("there is no earlier release to roll back to")
    if fault := releases.fault_of(name, earlier):
        summary = f"The earlier release, {name}, fails its test, and nothing changed: {fault}"
        return Candidate(name, Outcome(False, summary))
    if name == current:
        return Candidate(name, Outcome(True, f"{name} is current already, and passes its test."))
    if not change_interface:
        _check_interface(releases, releases.interface(name), name)
    summary = f"Rolled back from {current} to {name}, which passes its test."
    return Candidate(name, Outcome(True, summary))


def switch(releases: Releases, candidate: Candidate, command: str | None) -> Outcome:
    """Then it runs the user's command, and switches back if that fails."""
    before = releases.current
    is_change = candidate.name != before
    if is_change:
        # So that a deploy that is cut off and repeated still knows where to go back to.
        releases.set_fallback(before if command else None)
    if candidate.is_draft:
        releases.commit(candidate.name)
    if is_change:
        releases.switch_to(candidate.name)
    if command is None:
        return candidate.outcome
    outcome = candidate.outcome
    if fault := releases.run_command(command):
        outcome = Outcome(False, f"--then {fault}\n{_fall_back(releases, command)}")
    releases.set_fallback(None)
    return outcome


def _fall_back(releases: Releases, command: str) -> str:
    current, fallback = releases.current, releases.fallback
    if fallback in (None, current) or fallback not in releases.names:
        return f"This command replaced no release, so {current} stays current."
    releases.switch_to(fallback)
    if fault := releases.run_command(command):
        return f"{fallback} is current again, and with it too the command {fault}"
    return f"{fallback} is current again, and with it the command succeeded."


def _previous(releases: Releases) -> str | None:
    current = releases.current
    if record := releases.record(current):
        return record.previous
    return next((other for other in reversed(releases.names) if current and other < current), None)


def _named(releases: Releases, wanted: str) -> str:
    """By its name, the digest in that, or its label. Numbers differ from board to board."""
    records = {name: record for name in releases.names if (record := releases.record(name))}
    found = [
        name
        for name, record in records.items()
        if wanted in (name, name.partition("-")[2], record.label)
    ]
    if not found:
        kept = ", ".join(records) or "none"
        raise InputError(f"there is no release '{wanted}'", f"The device has {kept}.")
    if len({name.partition("-")[2] for name in found}) > 1:
        raise InputError(f"'{wanted}' is the label of {' and '.join(found)}", "Name one of them.")
    current = releases.current
    return current if current and current in found else found[-1]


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
