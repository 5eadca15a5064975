"""The SDK: TVM's runtime behind a C API, and the part of the bundle that goes to the device."""

import shutil
from pathlib import Path

from deploykit.package.build_files import render, write_build_files
from deploykit.package.bundle.folder import LIBRARY, MANIFEST, Bundle
from deploykit.package.bundle.loaded_image import loaded_sha256
from deploykit.package.bundle.manifest import write_manifest
from deploykit.package.examples import takes_only_frames, write_frame_example
from deploykit.runtime.sdk import HEADERS, build_library, build_shared_library
from deploykit.toolchain.base import Toolchain

NAME = "deploykit"


def write_sdk(bundle: Bundle, toolchain: Toolchain, folder: Path) -> None:
    library, shared_library = build_library(toolchain), build_shared_library(toolchain)
    copies = {f"include/{header.name}": header for header in HEADERS}
    # Apart, since -ldeploykit would prefer the shared one, and the program would then need it.
    for name in (shared_library.name, shared_library.stem):
        copies[f"lib/shared/{name}"] = shared_library
    copies[f"lib/{library.name}"] = library
    copies |= {f"bundle/{name}": bundle.path / name for name in bundle.device_files}
    for name, source in copies.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, folder / name)
    manifest = bundle.manifest
    if not manifest.loaded_sha256:
        # A bundle of an earlier release must survive strip too.
        known = manifest.model_copy(update={"loaded_sha256": loaded_sha256(bundle.path / LIBRARY)})
        write_manifest(folder / "bundle" / MANIFEST, known)
    # The library's own unwinder finds its tables through that header.
    flags = ["-pthread", "-lm", "-ldl", "-Wl,--gc-sections,--eh-frame-hdr"]
    write_build_files(folder, NAME, toolchain, flags, True)
    for example in ("example.c", "example.cc", "values.h"):
        render(example, folder / "example" / example)
    inputs = [name for name in manifest.input_names if name not in manifest.options.state]
    if takes_only_frames(manifest.steps, inputs):
        outputs = [n for n in manifest.output_names if n not in manifest.options.state.values()]
        write_frame_example("frame_example.c", folder, manifest, outputs)
