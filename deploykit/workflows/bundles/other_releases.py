"""Lets a bundle of another release run or ship only once it has given its recorded outputs.

That release may have miscompiled it. A pass is remembered by the bundle's content.
"""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from deploykit.device.selection import DeviceRequest
from deploykit.errors import ToolError
from deploykit.package.bundle import folder
from deploykit.package.bundle.folder import Bundle
from deploykit.package.kept_libraries import cache_entry
from deploykit.package.release import is_of_this_release
from deploykit.package.static_library import made_once
from deploykit.support.cache import mark_used
from deploykit.support.files import sha256

if TYPE_CHECKING:
    from deploykit.workflows.judging.comparison import Tolerance


def check_if_of_another_release(
    bundle: Bundle, request: DeviceRequest, tolerance: "Tolerance | None" = None
) -> None:
    """Raises unless it passes on the requested device, as the code that `request` would run."""
    if is_of_this_release(bundle.manifest):
        return
    if (mark := _mark_of_pass(bundle, request.aot)).exists():
        mark_used(mark)
        return
    # Imported here, so that a bundle that has passed does not wait for ONNX.
    from deploykit.workflows.bundles.replaying import replay_recorded_cases

    replay_recorded_cases(bundle, request, tolerance)
    remember_pass(bundle, request.aot, tolerance)


def remember_pass(bundle: Bundle, aot: bool, tolerance: "Tolerance | None") -> None:
    """A tolerance that the user chose for one command vouches for no other."""

    def touch(scratch: Path) -> Path:
        (scratch / "passed").touch()
        return scratch / "passed"

    is_default = tolerance is None or (tolerance.rtol, tolerance.atol) == (None, None)
    if is_default and not is_of_this_release(bundle.manifest):
        with suppress(ToolError):
            made_once(_mark_of_pass(bundle, aot), touch)


def _mark_of_pass(bundle: Bundle, aot: bool) -> Path:
    # The manifest holds the hash of every other file. Without host/, fewer cases are recorded.
    content = sha256(bundle.path / folder.MANIFEST), bundle.has_host_part
    return cache_entry(bundle, "check", aot, *content) / "passed"
