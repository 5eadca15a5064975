"""What a release is tested by on the device: the limits for its recorded case and its stream."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from deploykit.data.params import write_params
from deploykit.data.tensors import Array
from deploykit.errors import InputError
from deploykit.package.bundle import folder
from deploykit.package.bundle.folder import Bundle
from deploykit.workflows.deployment.releases import Limits, Release
from deploykit.workflows.judging.comparison import LARGEST_MARGIN, RMS_MARGIN, Tolerance
from deploykit.workflows.shared.cases import Case, recorded_case

_LIMITS = "test/limits.params"
_STREAM_LIMITS = "test/stream-limits.params"


def untested_release(bundle: Bundle, tolerance: Tolerance) -> Release:
    """With its limits, and no files yet."""
    case = recorded_case(bundle)
    if not any(
        array.size and not np.isnan(array.astype(float)).all() for array in case.reference.values()
    ):
        raise InputError(
            f"{bundle.path}: it records no outputs, so the device could not test it",
            "Build it again, with --inputs.",
        )
    steps = []
    if bundle.manifest.stream_steps:
        # Imported here, so that a bundle with no stream does not wait for ONNX.
        from deploykit.workflows.suites.stream_recording import recorded_stream

        steps = recorded_stream(bundle)
    return Release(
        files={},
        limits=_limits(case, bundle, tolerance),
        stream_limits=[_limits(step, bundle, tolerance) for step in steps],
    )


def _limits(case: Case, bundle: Bundle, tolerance: Tolerance) -> dict[str, Limits]:
    limits = {}
    for name, expected in case.reference.items():
        rtol, atol = tolerance.resolve(expected, bundle.manifest.precisions.get(name))
        limits[name] = limit = Limits(rtol=rtol, atol=atol)
        if tolerance == Tolerance() and (noise := case.noise.get(name)):
            limit.noise_rms = RMS_MARGIN * noise.rms
            limit.noise_largest = LARGEST_MARGIN * noise.largest
    return limits


def static_test_files(bundle: Bundle, release: Release, scratch: Path) -> dict[str, Path]:
    """For the runner of --aot, which reads no JSON, and so gets its limits as tensors."""
    files = {name: bundle.path / name for name in (folder.TEST_INPUTS, folder.TEST_OUTPUTS)}
    files[_LIMITS] = _written(scratch / "limits", release.limits)
    if release.stream_limits:
        files |= {
            name: bundle.path / name for name in (folder.STREAM_INPUTS, folder.STREAM_OUTPUTS)
        }
        by_step = {
            f"{step}/{name}": limit
            for step, limits in enumerate(release.stream_limits)
            for name, limit in limits.items()
        }
        files[_STREAM_LIMITS] = _written(scratch / "stream-limits", by_step)
    return files


def _written(path: Path, limits: Mapping[str, Limits]) -> Path:
    def row(limit: Limits) -> Array:
        return np.array([limit.rtol, limit.atol, limit.noise_rms, limit.noise_largest], np.float64)

    write_params(path, {name: row(limit) for name, limit in limits.items()})
    return path
