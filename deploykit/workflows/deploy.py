"""The deploy verb."""

import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Unpack, overload

from deploykit.data.max_shapes import MaxShapes
from deploykit.device.files import RemoteFiles
from deploykit.device.link import LinkError
from deploykit.device.selection import DeviceRequest, reached
from deploykit.device.transports.base import Device
from deploykit.errors import DeploykitError, InputError
from deploykit.package.bounds import bounded_bundle
from deploykit.package.bundle.folder import Bundle
from deploykit.package.kept_libraries import static_library_of
from deploykit.package.runners import runner_of
from deploykit.profile.schema import Profile
from deploykit.runtime.sdk import build_runner
from deploykit.support.files import PathLike
from deploykit.toolchain.base import Toolchain
from deploykit.workflows.bundles.other_releases import check_if_of_another_release
from deploykit.workflows.bundles.subjects import open_bundle_for, profile_for
from deploykit.workflows.deployment.interfaces import interface_of
from deploykit.workflows.deployment.release_tests import static_test_files, untested_release
from deploykit.workflows.deployment.releases import RUNNER, UNTOUCHED, Release, Releases
from deploykit.workflows.deployment.switching import install, roll_back
from deploykit.workflows.judging.comparison import Tolerance
from deploykit.workflows.options import DeviceOptions, named_devices, refuse_unused
from deploykit.workflows.results.shipping import DeployResult, DeployTable

_DEFAULT_KEEP = 3


@overload
def deploy(
    bundle: PathLike | None = None,
    *,
    to: str,
    devices: None = None,
    rollback: bool = False,
    keep: int | None = None,
    change_interface: bool = False,
    profile: PathLike | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    max_shapes: MaxShapes | None = None,
    **options: Unpack[DeviceOptions],
) -> DeployResult: ...


@overload
def deploy(
    bundle: PathLike | None = None,
    *,
    to: str,
    devices: Sequence[str],
    rollback: bool = False,
    keep: int | None = None,
    change_interface: bool = False,
    profile: PathLike | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    max_shapes: MaxShapes | None = None,
    **options: Unpack[DeviceOptions],
) -> DeployTable: ...


def deploy(
    bundle: PathLike | None = None,
    *,
    to: str,
    devices: Sequence[str] | None = None,
    rollback: bool = False,
    keep: int | None = None,
    change_interface: bool = False,
    profile: PathLike | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    max_shapes: MaxShapes | None = None,
    **options: Unpack[DeviceOptions],
) -> DeployResult | DeployTable:
    """Installs a bundle as a release in the device's folder `to`, tests it, and switches to it.

    `keep` earlier releases stay, 3 by default. `rollback` returns to the one before, and needs no
    bundle if the device's profile is known. A release that fails its test gives `passed` false,
    and one with other inputs or outputs is refused, unless `change_interface`. With `aot`, the
    release is one program that holds the model, whose sizes `max_shapes` may bound.

    It returns a `DeployResult` or, given `devices`, a `DeployTable`. Those take their turns, and
    the failure of one does not stop the rest.
    """
    requests, tolerance = _requests(devices, options), Tolerance(rtol, atol)
    root, aot = PurePosixPath(re.sub(r"^~(/|$)", "./", str(to))), requests[0].aot
    if (keep or 0) < 0 or not str(to) or "\0" in str(to):
        raise InputError("--to must name a folder, and --keep cannot be negative")
    if bundle is None and not rollback:
        raise InputError("deploy needs a bundle, or --rollback")
    if rollback:
        why = "does not go with --rollback, which takes the earlier release as it is"
        refuse_unused(why, rtol=rtol, atol=atol, max_shapes=max_shapes)
    if not aot:
        refuse_unused("goes with --aot", max_shapes=max_shapes)
    opened = None if bundle is None else open_bundle_for(Path(bundle), profile)
    targets = [opened.manifest.profile if opened else profile_for(profile, r) for r in requests]
    for target in targets:
        target.require_own_runtime("deploy")
    new = None
    if opened and not rollback:
        release, bounded = untested_release(opened, tolerance), bounded_bundle(opened, max_shapes)
        release.interface = interface_of(bounded, aot)
        new = _NewRelease(bounded, release, tolerance)
        keep = _DEFAULT_KEEP if keep is None else keep
    deployments = [
        _Deployment(request, target, root, new, keep, change_interface)
        for request, target in zip(requests, targets, strict=True)
    ]
    return deployments[0].run() if devices is None else _run_each(deployments)


def _requests(devices: Sequence[str] | None, options: DeviceOptions) -> list[DeviceRequest]:
    by_address: dict[str, DeviceRequest] = {}
    for device in named_devices(options.get("device"), devices):
        own: DeviceOptions = {**options, "device": device}
        request = DeviceRequest(**own)
        if request.destination is None or request.traits is None or request.traits.is_pooled:
            raise InputError("deploy needs a particular device", "Add --device ssh://USER@HOST.")
        # A second rollback would go back a second release.
        if earlier := by_address.get(request.destination.address):
            raise InputError(f"--device: '{earlier.device}' and '{device}' are the same device")
        by_address[request.destination.address] = request
    return list(by_address.values())


@dataclass(frozen=True)
class _NewRelease:
    bundle: Bundle
    release: Release
    tolerance: Tolerance


@dataclass
class _Deployment:
    """To one device. With nothing `new`, it is a rollback."""

    request: DeviceRequest
    profile: Profile
    root: PurePosixPath
    new: _NewRelease | None
    keep: int | None
    """None keeps all."""
    change_interface: bool
    releases: Releases | None = None
    """Once the device is reached."""

    def run(self) -> DeployResult:
        new, sources = self.new, {}
        if new:
            check_if_of_another_release(new.bundle, self.request, new.tolerance)
        with (
            reached(self.profile, self.request) as device,
            tempfile.TemporaryDirectory(prefix="deploykit-") as scratch,
        ):
            if new:
                toolchain, aot = device.toolchain_for(self.profile), self.request.aot
                sources = _sources(new.bundle, new.release, toolchain, aot, Path(scratch))
            with self._releases_on(device) as releases:
                releases.lock(self.request.timeout)
                before = releases.current
                if new:
                    release = new.release.model_copy()
                    outcome = install(releases, sources, release, self.change_interface)
                else:
                    outcome = roll_back(releases, self.change_interface)
                if outcome.passed and self.keep is not None:
                    releases.prune(self.keep)
                return DeployResult(
                    outcome.passed,
                    outcome.summary,
                    device.name,
                    str(self.root),
                    releases.current,
                    before,
                    tuple(releases.names),
                    outcome.sent,
                    sum(sources[name].stat().st_size for name in outcome.sent),
                )

    def stopped_by(self, error: DeploykitError) -> DeployResult:
        state = self.releases.state if self.releases else UNTOUCHED
        return DeployResult(
            passed=False,
            summary=str(error) if state in str(error) else f"{error}\n{state}",
            device=str(self.request.device),
            folder=str(self.root),
            current=self.releases.last_known if self.releases else None,
            before=None,
            releases=(),
            sent=(),
            sent_bytes=0,
            error_status=error.exit_status,
        )

    @contextmanager
    def _releases_on(self, device: Device) -> Iterator[Releases]:
        """If the link fails or the user interrupts, it says what state they are left in."""
        try:
            with device.open() as session:
                launcher = device.launcher or session.facts.emulator.split()
                self.releases = Releases(RemoteFiles(session), self.root, launcher)
                yield self.releases
        except (LinkError, KeyboardInterrupt) as error:
            if self.releases is None:
                raise
            state = f"{self.releases.state} The next deploy clears what this one left."
            if isinstance(error, LinkError):
                raise type(error)(error.message, f"{error.hint or ''} {state}".strip()) from error
            error.add_note(state)
            raise


def _run_each(deployments: Sequence[_Deployment]) -> DeployTable:
    results: list[DeployResult] = []
    for deployment in deployments:
        try:
            results.append(deployment.run())
        except DeploykitError as error:
            results.append(deployment.stopped_by(error))
        except BaseException as error:
            error.add_note(f"It stopped at {deployment.request.device}.")
            for result in results:
                error.add_note(f"{result.device}: {result.summary}")
            for waiting in deployments[len(results) + 1 :]:
                error.add_note(f"{waiting.request.device}: {UNTOUCHED}")
            raise
    return DeployTable(tuple(results), all(result.passed for result in results))


def _sources(
    bundle: Bundle, release: Release, toolchain: Toolchain, aot: bool, scratch: Path
) -> dict[str, Path]:
    """The release's files, by their paths in it."""
    if not aot:
        sources = {name: bundle.path / name for name in bundle.device_files}
        return {**sources, RUNNER: build_runner(toolchain)}
    runner = runner_of(static_library_of(bundle), toolchain)
    sources = static_test_files(bundle, release, scratch)
    return {**sources, RUNNER: shutil.copyfile(runner.path, scratch / RUNNER)}
