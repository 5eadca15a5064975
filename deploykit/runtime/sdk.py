"""Cross-builds the runtime as a library with a C API, and the runner of deployed releases."""

import json
import re
from dataclasses import replace
from pathlib import Path

from deploykit.runtime.helpers import MEMORY_FLAGS
from deploykit.runtime.objects import build_objects, build_program, product_path
from deploykit.runtime.patches import PATCHES
from deploykit.runtime.sources import c_unit, core_unit, own_unit, runtime_units
from deploykit.runtime.units import NATIVE, OWN_CODE_WARNINGS, Unit
from deploykit.support.cache import cache_path, content_key, ensure_cached
from deploykit.support.files import sha256
from deploykit.support.packages import version
from deploykit.support.processes import run_commands
from deploykit.toolchain import archives, powerpc_calls
from deploykit.toolchain.base import Toolchain
from deploykit.toolchain.checks import check_artefact
from deploykit.toolchain.zig import Zig

HEADERS = (NATIVE / "sdk/deploykit.h", NATIVE / "sdk/deploykit.hpp")
LIBRARY_NAME = "libdeploykit.a"
SHARED_LIBRARY_NAME = "libdeploykit.so.1"
"""Its soname. Raise the number when a program built with the old deploykit.h would break."""
_ATFORK = NATIVE / "sdk/shared_atfork.c"


def build_library(toolchain: Toolchain) -> Path:
    """With its own C++ library inside, and no symbol but the C API's."""

    def link(scratch: Path) -> Path:
        objects = build_objects(toolchain, units, PATCHES, scratch, "the SDK's library")
        api = re.findall(r"^\w.* \*?(deploykit_\w+)\(", HEADERS[0].read_text(), re.M)
        libraries = toolchain.private_libraries(scratch)
        archives.write_sealed_archive(
            [*objects, *libraries], api, scratch / LIBRARY_NAME, scratch, throws=True
        )
        return scratch / LIBRARY_NAME

    units = _units(toolchain)
    if _is_for_any_libc(toolchain) and toolchain.profile.architecture.bits == 32:
        units.append(c_unit("any_libc.c", ["sdk/any_libc.c"]))
    if isinstance(toolchain, Zig):
        # Otherwise the library would have those of zig's helpers, and copy each input bytewise.
        copying = c_unit("memory.c", ["kernel/memory.c"])
        units.append(replace(copying, flags=[*copying.flags, "-O2", *MEMORY_FLAGS]))
    sealing = [sha256(Path(str(module.__file__))) for module in (archives, powerpc_calls)]
    return ensure_cached(product_path(toolchain, units, LIBRARY_NAME, sealing), link)


def build_shared_library(toolchain: Toolchain) -> Path:
    def link(scratch: Path) -> Path:
        library, inputs = scratch / SHARED_LIBRARY_NAME, [archive]
        if _is_for_any_libc(toolchain):
            inputs.append(scratch / "atfork.o")
            flags = ["-Os", "-fPIC", "-fvisibility=hidden", "-c", *OWN_CODE_WARNINGS]
            run_commands(
                [toolchain.cc(f"compiling {_ATFORK.name}", [*flags, _ATFORK, "-o", inputs[1]])]
            )
        run_commands([toolchain.link_archive_as_shared(inputs, library)])
        check_artefact(library, toolchain)
        return library

    archive = build_library(toolchain)
    key = content_key(archive.parent.name, sha256(_ATFORK))
    return ensure_cached(cache_path("products", key, SHARED_LIBRARY_NAME), link)


def build_runner(toolchain: Toolchain) -> Path:
    units = [*_units(toolchain), own_unit("runner", "sdk"), core_unit("release", "comparison")]
    return build_program(toolchain, units, PATCHES, "run", "the release's runner")


def _is_for_any_libc(toolchain: Toolchain) -> bool:
    """It compiles against musl's headers, whatever libc the user's program has."""
    return isinstance(toolchain, Zig) and toolchain.is_static


def _units(toolchain: Toolchain) -> list[Unit]:
    return [
        *runtime_units(PATCHES, toolchain.is_static),
        own_unit("sdk", "plan"),
        _target_unit(toolchain),
    ]


def _target_unit(toolchain: Toolchain) -> Unit:
    profile = toolchain.profile
    target = " ".join([profile.triple, profile.cpu, *profile.features])
    text = "".join(
        f'extern "C" const char deploykit_own_{name}[] = {json.dumps(value)};\n'
        for name, value in (("target", target), ("runtime", f"TVM {version('apache-tvm')}"))
    )
    return Unit("target.cc", text, flags=[])
