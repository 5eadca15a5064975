"""Compiles the C through which the VM runs a static plan."""

from pathlib import Path

from deploykit.profile.schema import Profile
from deploykit.runtime.helpers import build_helpers, compile_c
from deploykit.runtime.units import NATIVE, native_hashes
from deploykit.support.cache import cache_path, content_key, ensure_cached
from deploykit.support.packages import package_folder, version


def build_plan_entry(profile: Profile) -> Path:
    def make(scratch: Path) -> Path:
        tvm, ffi = package_folder("tvm"), package_folder("tvm_ffi")
        includes = [tvm / "include", ffi / "include", ffi / "3rdparty/dlpack/include"]
        compile_c(profile, NATIVE / "plan/vm_entry.c", scratch / "vm_entry.o", includes)
        return scratch / "vm_entry.o"

    # The helpers are compiled in the same way, so their key stands for the compiler and its flags.
    compiler = build_helpers(profile).parent.name
    key = content_key(compiler, version("apache-tvm-ffi"), native_hashes("plan/*"))
    return ensure_cached(cache_path("objects", key, "vm_entry.o"), make)
