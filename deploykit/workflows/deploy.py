"""The deploy verb."""

import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Unpack

from deploykit.data.max_shapes import MaxShapes
from deploykit.device.files import RemoteFiles
from deploykit.device.link import LinkError
from deploykit.device.selection import DeviceRequest, reached
from deploykit.device.transports.base import Device
from deploykit.errors import DeviceError, InputError
from deploykit.package.bounds import bounded_bundle
from deploykit.package.bundle.folder import Bundle
from deploykit.package.runners import runner_of_bundle
from deploykit.runtime.sdk import build_runner
from deploykit.support.files import PathLike, sha256
from deploykit.toolchain.base import Toolchain
from deploykit.workflows.deployment.release_tests import static_test_files, untested_release
from deploykit.workflows.deployment.releases import RUNNER, Release, Releases
from deploykit.workflows.options import DeviceOptions
from deploykit.workflows.results.shipping import DeployResult
from deploykit.workflows.shared.subjects import open_bundle_for, profile_for
from deploykit.workflows.verification.comparison import Tolerance

Outcome = tuple[bool, str, list[str]]
"""Whether it passed, a summary, and the files sent."""


def deploy(
    bundle: PathLike | None = None,
    *,
    to: str,
    rollback: bool = False,
    keep: int = 3,
    profile: PathLike | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    max_shapes: MaxShapes | None = None,
    **options: Unpack[DeviceOptions],
) -> DeployResult:
    """Installs a bundle as a release in the device's folder `to`, tests it, and switches to it.

    `keep` earlier releases stay. `rollback` returns to the one before, and needs no bundle if
    the device's profile is known. A release that fails its test gives `passed` false. With
    `aot`, the release is one program that holds the model, whose sizes `max_shapes` may bound.
    """
    request, tolerance = DeviceRequest(**options), Tolerance(rtol, atol)
    root = PurePosixPath(re.sub(r"^~(/|$)", "./", str(to)))
    if request.traits is None or request.traits.is_pooled:
        raise InputError("deploy needs one particular device", "Add --device ssh://USER@HOST.")
    if keep < 0 or not str(to) or "\0" in str(to):
        raise InputError("--to must name a folder, and --keep cannot be negative")
    if bundle is None and not rollback:
        raise InputError("deploy needs a bundle, or --rollback")
    opened = None if bundle is None else open_bundle_for(Path(bundle), profile)
    target = opened.manifest.profile if opened else profile_for(profile, request)
    target.require_own_runtime("deploy")
    if max_shapes and not request.aot:
        raise InputError("--max-shape goes with --aot")
    release = untested_release(opened, tolerance) if opened and not rollback else None
    with (
        reached(target, request) as device,
        tempfile.TemporaryDirectory(prefix="deploykit-") as scratch,
    ):
        sources = {}
        if opened and release:
            bounded, toolchain = bounded_bundle(opened, max_shapes), device.toolchain_for(target)
            sources = _sources(bounded, release, toolchain, request.aot, Path(scratch))
        with _releases_on(device, root) as releases:
            releases.lock(request.timeout)
            before = releases.current
            passed, summary, sent = (
                _install(releases, sources, release, keep) if release else _roll_back(releases)
            )
            return DeployResult(
                passed,
                summary,
                device.name,
                str(root),
                releases.current,
                before,
                tuple(releases.names),
                tuple(sent),
                sum(sources[name].stat().st_size for name in sent),
            )


@contextmanager
def _releases_on(device: Device, root: PurePosixPath) -> Iterator[Releases]:
    """If the link fails or the user interrupts, it says what state they are left in."""
    releases = None
    try:
        with device.open() as session:
            launcher = device.launcher or session.facts.emulator.split()
            yield (releases := Releases(RemoteFiles(session), root, launcher))
    except (LinkError, KeyboardInterrupt) as error:
        if releases is None:
            raise
        state = f"{releases.state} The next deploy clears what this one left."
        if isinstance(error, LinkError):
            raise type(error)(error.message, f"{error.hint or ''} {state}".strip()) from error
        error.add_note(state)
        raise


def _sources(
    bundle: Bundle, release: Release, toolchain: Toolchain, aot: bool, scratch: Path
) -> dict[str, Path]:
    """The release's files, by their paths in it."""
    if not aot:
        sources = {name: bundle.path / name for name in bundle.device_files}
        return {**sources, RUNNER: build_runner(toolchain)}
    runner = runner_of_bundle(bundle, toolchain)
    sources = static_test_files(bundle, release, scratch)
    return {**sources, RUNNER: shutil.copyfile(runner.path, scratch / RUNNER)}


def _install(
    releases: Releases, sources: Mapping[str, Path], release: Release, keep: int
) -> Outcome:
    current = releases.current
    release.files = {name: sha256(path) for name, path in sources.items()}
    release.previous = current
    old = releases.record(current)
    if old and old.model_copy(update={"previous": current}) == release:
        if not releases.fault_of(current, old):
            releases.prune(keep)
            return True, f"{current} is this bundle already, and passes its test.", []
        release.previous = old.previous
    try:
        with tempfile.TemporaryDirectory(prefix="deploykit-") as scratch:
            sent = releases.stage(release, sources, Path(scratch))
        if fault := releases.fault_of(None, release):
            releases.discard_draft()
            return (
                False,
                f"The release failed its test on the device, and nothing changed: {fault}",
                sent,
            )
    except LinkError:
        raise
    except DeviceError as error:
        with suppress(DeviceError):
            releases.discard_draft()
        raise DeviceError(error.message, f"{error.hint or ''} {releases.state}".strip()) from error
    name = releases.commit(release)
    releases.prune(keep)
    return True, f"{name} passed its test on the device, and is current.", sent


def _roll_back(releases: Releases) -> Outcome:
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
        return (
            False,
            f"The earlier release, {name}, fails its test, and nothing changed: {fault}",
            [],
        )
    releases.switch_to(name)
    return True, f"Rolled back from {current} to {name}, which passes its test.", []
