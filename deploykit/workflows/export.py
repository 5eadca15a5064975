"""The export verb."""

import json
import re
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from deploykit.data.max_shapes import MaxShapes
from deploykit.errors import InputError
from deploykit.package import sdk
from deploykit.package.bounds import bounded_bundle
from deploykit.package.bundle.folder import Bundle, open_bundle
from deploykit.support.files import PathLike, check_replaceable, replacing
from deploykit.toolchain.base import Toolchain
from deploykit.toolchain.selection import select_toolchain
from deploykit.workflows.results.shipping import ExportResult

if TYPE_CHECKING:
    from deploykit.package.footprint import Footprint

_LISTING = ".deploykit-export"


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
    _check_replaceable(folder)
    toolchain, footprint = select_toolchain(profile), None
    with replacing(folder) as draft:
        draft.mkdir()
        if aot:
            name, footprint = _write_aot(bounded_bundle(opened, max_shapes), name, toolchain, draft)
        else:
            name = sdk.NAME
            sdk.write_sdk(opened, toolchain, draft)
        (draft / _LISTING).write_text(json.dumps(_entries(draft)))
        _check_replaceable(folder)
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
    )


def _write_aot(
    bundle: Bundle, name: str | None, toolchain: Toolchain, folder: Path
) -> tuple[str, "Footprint"]:
    # Imported here, so that the SDK does not wait for TVM's compiler.
    from deploykit.package.aot import StaticModel, write_library, write_package
    from deploykit.package.footprint import footprint_of

    model = StaticModel.of_bundle(bundle)
    with tempfile.TemporaryDirectory(prefix="deploykit-") as scratch:
        library = write_library(model, name or model.default_name, folder, Path(scratch))
        write_package(library, toolchain, folder)
        return library.name, footprint_of(library, toolchain, Path(scratch))


def _entries(folder: Path) -> list[str]:
    return sorted(
        str(path.relative_to(folder)) for path in folder.rglob("*") if path.name != _LISTING
    )


def _check_replaceable(folder: Path) -> None:
    """Only an earlier export may be replaced, and only if nobody has put other files in it."""
    listed = (folder / _LISTING).read_text() if (folder / _LISTING).is_file() else ""

    def is_ours(name: str) -> bool:
        return name == _LISTING or json.dumps(name) in listed

    check_replaceable(folder, is_ours, "exporting", "Choose another folder with -o.")
