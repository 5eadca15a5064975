"""The export verb."""

from pathlib import Path

from deploykit.data.max_shapes import MaxShapes
from deploykit.errors import InputError
from deploykit.package import sdk
from deploykit.package.aot import write_package
from deploykit.package.bounds import bounded_bundle
from deploykit.package.build_files import model_licences
from deploykit.package.bundle.folder import Bundle, open_bundle
from deploykit.package.distributions.product import Product, build_time, version_of
from deploykit.package.distributions.table import writer_of
from deploykit.package.export_folder import exporting
from deploykit.package.footprint import footprint_of
from deploykit.package.kept_libraries import static_library_of
from deploykit.package.names import check_name
from deploykit.package.release import is_of_this_release
from deploykit.package.shared_library import shared_library_of
from deploykit.support.files import PathLike
from deploykit.toolchain.selection import select_toolchain
from deploykit.workflows.options import refuse_unused
from deploykit.workflows.results.shipping import ExportResult


def export(
    bundle: PathLike,
    *,
    output: PathLike,
    aot: bool = False,
    name: str | None = None,
    max_shapes: MaxShapes | None = None,
    package: str | None = None,
    package_version: str | None = None,
    architecture: str | None = None,
) -> ExportResult:
    """Writes what a C or C++ program needs to run a bundle: an SDK with the runtime as a library.

    With `aot`, it is one library that holds the model itself, and `name` starts its symbols.
    `max_shapes` then bounds the sizes that the bundle leaves free. `package` makes that library a
    wheel, deb, ipk, buildroot or yocto package, for which the last two override the defaults.
    """
    opened, folder = open_bundle(Path(bundle)), Path(output).absolute()
    if not package:
        refuse_unused(
            "goes with --package", package_version=package_version, architecture=architecture
        )
    aot = aot or bool(package)
    if not aot:
        refuse_unused("goes with --aot or --package", name=name)
    if name is not None:
        check_name(name)
    if max_shapes and not aot:
        raise InputError("--max-shape goes with --aot: the SDK takes tensors of any size")
    profile = opened.manifest.profile
    profile.require_own_runtime("export")
    opened = bounded_bundle(opened, max_shapes)
    toolchain, footprint, notes = select_toolchain(profile), None, list[str]()
    if package:
        return _export_package(opened, folder, name, package, package_version, architecture)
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


def _export_package(
    bundle: Bundle,
    folder: Path,
    name: str | None,
    kind: str,
    version: str | None,
    architecture: str | None,
) -> ExportResult:
    profile, time, notes = bundle.manifest.profile, build_time(), list[str]()
    write, version = writer_of(kind, architecture), version_of(version, time)
    with exporting(folder, notes) as draft:
        _check_bundle(bundle, aot=True)
        static = static_library_of(bundle, name)
        shared = shared_library_of(static, profile)
        product = Product(bundle, static, shared, model_licences(), version, time, architecture)
        package = folder / write(product, draft).name
    return ExportResult(
        profile.name,
        folder,
        static.name,
        Path(shared.name),
        Path(f"{static.name}.h"),
        shared.stat().st_size,
        static.plan.workspace_bytes,
        notes=tuple(notes),
        package=package,
    )


def _check_bundle(bundle: Bundle, aot: bool) -> None:
    if not is_of_this_release(bundle.manifest):
        # Imported here, so that other exports do not wait for the transports.
        from deploykit.device.selection import DeviceRequest
        from deploykit.workflows.bundles.other_releases import check_if_of_another_release

        check_if_of_another_release(bundle, DeviceRequest(aot=aot))
