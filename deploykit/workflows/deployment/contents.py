"""The files of a new release, and its record."""

import os
import platform
import shutil
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from deploykit.data.max_shapes import MaxShapes
from deploykit.errors import InputError
from deploykit.package.bounds import bounded_bundle
from deploykit.package.bundle.folder import Bundle
from deploykit.package.kept_libraries import static_library_of
from deploykit.package.runners import runner_of
from deploykit.runtime.sdk import build_runner
from deploykit.support.cache import content_key
from deploykit.support.files import check_readable, sha256
from deploykit.toolchain.base import Toolchain
from deploykit.toolchain.elf import read_identity
from deploykit.workflows.deployment.interfaces import interface_of
from deploykit.workflows.deployment.release_tests import static_test_files, untested_release
from deploykit.workflows.deployment.releases import RECORD, RUNNER, Release
from deploykit.workflows.judging.comparison import Tolerance

MAX_LABEL_LENGTH = 200
MAX_FILE_BYTES = 2**31


class Contents:
    """The same for every device, but for the runner, which suits its toolchain."""

    def __init__(
        self,
        bundle: Bundle,
        tolerance: Tolerance,
        *,
        aot: bool,
        max_shapes: MaxShapes | None,
        label: str | None,
        user_files: Sequence[Path],
    ) -> None:
        if label is not None and (len(label) > MAX_LABEL_LENGTH or not label.isprintable()):
            raise InputError(f"--label must be one line of at most {MAX_LABEL_LENGTH} characters")
        self._release = untested_release(bundle, tolerance)
        self.bundle, self.tolerance = bounded_bundle(bundle, max_shapes), tolerance
        self._aot = aot
        self._user_files = _by_name(user_files, bundle)
        self._by_toolchain: dict[str, tuple[Release, dict[str, Path]]] = {}
        self._release.interface = interface_of(self.bundle, aot)
        self._release.model, self._release.label = bundle.manifest.model, label
        # A board's own clock is often wrong.
        self._release.date = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        self._release.programs = sorted(
            name for name, path in self._user_files.items() if os.access(path, os.X_OK)
        )

    def built_with(self, toolchain: Toolchain, scratch: Path) -> tuple[Release, dict[str, Path]]:
        """A record of the device's own, and the files by their paths in the release."""
        key = content_key(toolchain.identity)
        if key not in self._by_toolchain:
            (scratch / key).mkdir()
            sources = {**self._own_files(toolchain, scratch / key), **self._user_files}
            files = {name: sha256(path) for name, path in sources.items()}
            self._by_toolchain[key] = self._release.model_copy(update={"files": files}), sources
        release, sources = self._by_toolchain[key]
        return release.model_copy(), sources

    def _own_files(self, toolchain: Toolchain, scratch: Path) -> dict[str, Path]:
        if not self._aot:
            sources = {name: self.bundle.path / name for name in self.bundle.device_files}
            return {**sources, RUNNER: build_runner(toolchain)}
        runner = runner_of(static_library_of(self.bundle), toolchain)
        sources = static_test_files(self.bundle, self._release, scratch)
        return {**sources, RUNNER: shutil.copyfile(runner.path, scratch / RUNNER)}


def _by_name(paths: Sequence[Path], bundle: Bundle) -> dict[str, Path]:
    taken = {RUNNER, RECORD, *(name.partition("/")[0] for name in bundle.device_files)}
    profile, files = bundle.manifest.profile, {}
    is_foreign = profile.architecture.name != platform.machine()
    for path in paths:
        check_readable(path, "file of --with", MAX_FILE_BYTES)
        if path.name in taken:
            raise InputError(f"--with {path}: the release has a '{path.name}' already")
        identity = read_identity(path)
        if identity and is_foreign and (identity.machine, identity.bits) == ("x86_64", 64):
            raise InputError(
                f"--with {path}: it is built for x86-64, not {profile.describe_target()}",
                "Build it with the bin/cc or the toolchain.cmake of 'deploykit export'.",
            )
        taken.add(path.name)
        files[path.name] = path
    return files
