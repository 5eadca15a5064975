"""Command lines for zig, which brings clang, lld and a libc for every target."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from deploykit.profile.cpus import enabled_features
from deploykit.profile.schema import Profile
from deploykit.support.cache import cache_root
from deploykit.support.packages import package_folder
from deploykit.support.processes import Command


@dataclass(frozen=True)
class Zig:
    profile: Profile

    @property
    def target_flags(self) -> list[str]:
        """Flags for static executables. They always use musl, whatever libc the device has."""
        target = self.profile.target
        features = "".join(f[0] + _zig_spelling(f[1:]) for f in self.profile.features)
        cpu = target.architecture.agent_cpu or _zig_spelling(self.profile.cpu) + features
        return ["-target", f"{target.architecture.name}-linux-musl{target.abi}", f"-mcpu={cpu}"]

    def cxx(self, purpose: str, arguments: Sequence[str | Path]) -> Command:
        return _zig(purpose, ["c++", *self.target_flags, *arguments])

    def link_library(self, objects: Sequence[Path], output: Path) -> Command:
        """Links kernels to no other library: whoever loads them supplies libm and the helpers."""
        flags = ["-shared", "-Bsymbolic", "--strip-all", "--gc-sections", "--hash-style=both"]
        # Segments 64 KiB apart never share a page, whatever the device's page size.
        flags += ["-z", "max-page-size=65536", "-z", "noexecstack"]
        if uses_be8(self.profile):
            flags.append("--be8")
        return _zig("linking the model", ["ld.lld", *flags, *objects, "-o", output])


def uses_be8(profile: Profile) -> bool:
    return profile.architecture.be8_feature in enabled_features(profile)


def zig_program() -> Path:
    return package_folder("ziglang") / "zig"


def _zig_spelling(llvm_name: str) -> str:
    return llvm_name.replace("-", "_").replace(".", "_")


def _zig(purpose: str, arguments: Sequence[str | Path]) -> Command:
    cache = str(cache_root() / "zig")
    environment = {"ZIG_GLOBAL_CACHE_DIR": cache, "ZIG_LOCAL_CACHE_DIR": cache}
    # These would put the host's headers and libraries into a cross-build.
    environment |= dict.fromkeys(("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH"), "")
    return Command(purpose, [zig_program(), *arguments], environment)
