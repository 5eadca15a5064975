"""Cross-builds the runtime as a library with a C API, and the runner of deployed releases."""

import json
import re
from importlib.metadata import version
from pathlib import Path

from deploykit.runtime.objects import Unit, build_objects, build_program, own_files, product_path
from deploykit.runtime.patches import PATCHES
from deploykit.runtime.sources import NATIVE, TVM_UNITS
from deploykit.support.cache import cache_path, content_key, ensure_cached
from deploykit.support.files import sha256
from deploykit.toolchain import archives
from deploykit.toolchain.base import Toolchain

HEADERS = (NATIVE / "sdk/deploykit.h", NATIVE / "sdk/deploykit.hpp")
LIBRARY_NAME = "libdeploykit.a"


def build_library(toolchain: Toolchain) -> Path:
    """With its own C++ library inside, and no symbol but the C API's."""

    def link(scratch: Path) -> Path:
        objects = build_objects(toolchain, units, PATCHES, scratch)
        api = re.findall(r"^\w.* \*?(deploykit_\w+)\(", HEADERS[0].read_text(), re.M)
        libraries = toolchain.private_libraries(scratch)
        archives.write_sealed_archive(
            [*objects, *libraries], api, scratch / LIBRARY_NAME, scratch, throws=True
        )
        return scratch / LIBRARY_NAME

    units = _units(toolchain)
    return ensure_cached(
        product_path(toolchain, units, PATCHES, LIBRARY_NAME, sha256(Path(archives.__file__))), link
    )


def build_runner(toolchain: Toolchain) -> Path:
    return build_program(toolchain, [*_units(toolchain), *own_files("runner")], PATCHES, "run")


def _units(toolchain: Toolchain) -> list[Unit]:
    tvm = [unit for unit in TVM_UNITS if unit != "rpc"]
    return [*tvm, *own_files("sdk", "formats", "loader"), _target_source(toolchain)]


def _target_source(toolchain: Toolchain) -> Path:
    profile = toolchain.profile
    target = " ".join([profile.triple, profile.cpu, *profile.features])
    text = "".join(
        f'extern "C" const char deploykit_own_{name}[] = {json.dumps(value)};\n'
        for name, value in (("target", target), ("runtime", f"TVM {version('apache-tvm')}"))
    )

    def write(scratch: Path) -> Path:
        (scratch / "target.cc").write_text(text)
        return scratch / "target.cc"

    return ensure_cached(cache_path("objects", content_key(text), "target.cc"), write)
