"""The helper functions that are linked into every model."""

from pathlib import Path

from deploykit.profile.schema import Profile
from deploykit.runtime.objects import OWN_CODE_WARNINGS
from deploykit.runtime.sources import NATIVE
from deploykit.support.cache import cache_path, content_key, ensure_cached
from deploykit.support.files import sha256
from deploykit.support.processes import run_commands
from deploykit.toolchain.zig import Zig, zig_command

_FLAGS = ["-O2", "-g0", "-fPIC", "-fvisibility=hidden", "-ffunction-sections", *OWN_CODE_WARNINGS]
_FLAGS += ["-fno-stack-protector", "-fno-unwind-tables", "-fno-asynchronous-unwind-tables"]


def build_helpers(profile: Profile) -> Path:
    """Always by zig, whose LLVM has the same calling conventions as TVM's."""
    zig, source = Zig(profile), NATIVE / "kernel/half.c"

    def make(scratch: Path) -> Path:
        arguments = ["cc", *zig.target_flags, *_FLAGS, "-c", str(source), "-o", str(scratch / "o")]
        run_commands([zig_command(f"compiling {source.name}", arguments)])
        return scratch / "o"

    key = content_key(zig.identity, _FLAGS, sha256(source))
    return ensure_cached(cache_path("objects", key, "half.o"), make)
