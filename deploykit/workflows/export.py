"""The export verb."""

import re
from pathlib import Path

from deploykit.data.max_shapes import MaxShapes
from deploykit.errors import InputError
from deploykit.package import sdk
from deploykit.package.aot import write_package
from deploykit.package.bounds import bounded_bundle
from deploykit.package.bundle.folder import Bundle, open_bundle
from deploykit.package.export_folder import exporting
from deploykit.package.footprint import footprint_of
from deploykit.package.kept_libraries import static_library_of
from deploykit.package.release import is_of_this_release
from deploykit.support.files import PathLike
from deploykit.toolchain.selection import select_toolchain
from deploykit.workflows.results.shipping import ExportResult


def export(
    bundle: PathLike,
    *,
    output: PathLike,
    aot: bool = False,
    name: str | None = None,
    max_shapes: MaxShapes | None = None,
) -> ExportResult:
    """Writes what a C or C++ program needs to run a bundle: an SDK with the runtime as a library.

    With `aot`, it is one library that holds the model itself, and `name` starts its symbols.
    `max_shapes` then bounds the sizes that the bundle leaves free.
    """
    opened, folder = open_bundle(Path(bundle)), Path(output).absolute()
    if name is not None and not (aot and re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", name)):
        raise InputError(
            "--name goes with --aot, and must be a C identifier that starts with a letter"
        )
    if max_shapes and not aot:
        raise InputError("--max-shape goes with --aot: the SDK takes tensors of any size")
    profile = opened.manifest.profile
    profile.require_own_runtime("export")
    opened = bounded_bundle(opened, max_shapes)
    toolchain, footprint, notes = select_toolchain(profile), None, list[str]()
    with exporting(folder, notes) as draft:
        _check_bundle(opened, aot)
        if aot:
            static = static_library_of(opened, name)
            write_package(static, opened.manifest, toolchain, draft)
            name, footprint = static.name, footprint_of(static, toolchain)
        else:
            name = sdk.NAME
            sdk.write_sdk(opened, toolchain, draft)
    library = folder / f"lib/lib{name}.a"
    return ExportResult(
        profile.name,
        folder,
        name,
        library,
        folder / f"include/{name}.h",
        library.stat().st_size,
        workspace_bytes=footprint.workspace_bytes if footprint else None,
        flash_bytes=footprint.flash_bytes if footprint else None,
        ram_bytes=footprint.ram_bytes if footprint else None,
        notes=tuple(notes),
    )


def _check_bundle(bundle: Bundle, aot: bool) -> None:
    if not is_of_this_release(bundle.manifest):
        # Imported here, so that other exports do not wait for the transports.
        from deploykit.device.selection import DeviceRequest
        from deploykit.workflows.bundles.other_releases import check_if_of_another_release

        check_if_of_another_release(bundle, DeviceRequest(aot=aot))
