"""Command lines for zig, which brings clang, lld and a libc for every target."""

import re
import time
from dataclasses import dataclass, replace
from pathlib import Path

from deploykit.errors import ToolError
from deploykit.profile.schema import Profile
from deploykit.support.cache import cache_folder, cache_path, content_key, mark_used
from deploykit.support.cache_entries import SCRATCH
from deploykit.support.packages import package_folder, version
from deploykit.support.processes import Command, output_of
from deploykit.toolchain.base import CLEAN_ENVIRONMENT, LIBRARY_FLAGS, Arguments
from deploykit.toolchain.baselines import own_cpu, program_cpu, runtime_cpu
from deploykit.toolchain.elf import uses_be8


@dataclass(frozen=True)
class Zig:
    profile: Profile
    glibc: str | None = None
    """Without one, executables are static and use musl, whatever libc the device has."""

    @property
    def description(self) -> str:
        return f"zig, for glibc {self.glibc} or later" if self.glibc else "zig, static"

    @property
    def identity(self) -> list[str]:
        return [version("ziglang"), *self.runtime_flags]

    @property
    def is_static(self) -> bool:
        return not self.glibc

    @property
    def sysroot(self) -> Path | None:
        sysroot = self.profile.toolchain.sysroot
        return Path(sysroot) if sysroot and self.glibc else None

    @property
    def size_flags(self) -> list[str]:
        # zig turns -Oz into -Os, so it goes straight to clang.
        return ["-Os", "-Xclang", "-Oz"]

    @property
    def target_flags(self) -> list[str]:
        """For a model's code."""
        return self._flags_for(own_cpu(self.profile))

    @property
    def runtime_flags(self) -> list[str]:
        """For the runtime and whatever links with libc, which other CPUs may then share."""
        return self._flags_for(runtime_cpu(self.profile))

    def _flags_for(self, cpu: str) -> list[str]:
        abi = self.profile.abi.zig
        libc = f"gnu{abi}.{self.glibc}" if self.glibc else f"musl{abi}"
        name = self.profile.architecture.zig_name or self.profile.architecture.name
        return ["-target", f"{name}-linux-{libc}", f"-mcpu={cpu}"]

    def cc(self, purpose: str, arguments: Arguments) -> Command:
        return zig_command(purpose, ["cc", *self.runtime_flags, *arguments])

    def cxx(self, purpose: str, arguments: Arguments) -> Command:
        return zig_command(purpose, ["c++", *self.runtime_flags, *arguments])

    def link_program(self, purpose: str, arguments: Arguments) -> Command:
        return self.cc(purpose, arguments)

    @property
    def tools(self) -> dict[str, list[str]]:
        # With -Os, zig links the libc that it has already built. A later -O wins.
        flags = [*self._flags_for(program_cpu(self.profile)), "-Os"]
        zig = str(zig_program())
        settings = [f"{name}={value}" for name, value in _clang_settings(flags).items()]
        launcher = ["env", *settings] if settings else []
        compilers = {name: [*launcher, zig, name, *flags] for name in ("cc", "c++")}
        return compilers | {name: [zig, name] for name in ("ar", "ranlib")}

    def private_libraries(self, scratch: Path) -> list[Path]:
        """zig builds its helpers into its cache, and names them only as it links.

        Those of a shared library are position-independent.
        """
        (source := scratch / "find.c").write_text(f"// {scratch} {time.time()}\nint found;\n")
        arguments: Arguments = ["-Os", "-s", "-shared", "-fPIC", source, "-o", scratch / "find.so"]
        command = self.link_program("building the compiler's helpers", arguments)
        command = replace(command, environment={**command.environment, "ZIG_VERBOSE_LINK": "1"})
        printed = output_of(command, 1800, with_errors=True)
        found = re.search(r"zig/(o/\w+/libcompiler_rt\.a)", printed)
        if not found:
            raise ToolError(f"zig did not name its library of helpers:\n{printed[-2000:]}")
        return [cache_folder("zig") / found[1]]

    def link_archive_as_shared(self, inputs: Arguments, output: Path) -> Command:
        whole: Arguments = ["--whole-archive", *inputs, "--no-whole-archive"]
        flags = [f"-soname={output.name}", "--eh-frame-hdr", "-znodelete"]
        if not self.glibc:
            # It names no libc, and so takes whichever the process has.
            return self._link_bare(f"linking {output.name}", [*flags, *whole], output)
        flags = ["-shared", "-Os", "-s", ",".join(["-Wl", "--gc-sections", *flags])]
        whole = ["-Wl,--whole-archive", *inputs, "-Wl,--no-whole-archive"]
        return self.link_program(f"linking {output.name}", [*flags, *whole, "-o", output])

    def link_library(self, objects: Arguments, output: Path) -> Command:
        if self.glibc:
            flags = ["-shared", "-Os", "-s", "-Wl,-Bsymbolic,-z,max-page-size=65536", "-lm"]
            return self.link_program("linking the model", [*flags, *objects, "-o", output])
        return self._link_bare("linking the model", objects, output)

    def _link_bare(self, purpose: str, arguments: Arguments, output: Path) -> Command:
        """Links to no other library: whoever loads it supplies what it needs."""
        flags = ["-shared", *LIBRARY_FLAGS, f"--hash-style={self.profile.architecture.hash_style}"]
        # On s390x, lld writes a broken dynamic section when it has to undo a relaxation.
        flags += ["--no-relax"]
        if uses_be8(self.profile):
            flags.append("--be8")
        return zig_command(purpose, ["ld.lld", *flags, *arguments, "-o", output])


def zig_program() -> Path:
    return package_folder("ziglang") / "zig"


def zig_command(purpose: str, arguments: Arguments) -> Command:
    libraries = cache_folder("zig")
    mark_used(libraries / "o")
    # zig keeps a copy of all that it compiles. Each day's are apart, so that they can be removed.
    copies = cache_path(SCRATCH, content_key(time.strftime("%F")), "zig")
    mark_used(copies)
    caches = {"ZIG_GLOBAL_CACHE_DIR": str(libraries), "ZIG_LOCAL_CACHE_DIR": str(copies)}
    words = [word.absolute() if isinstance(word, Path) else word for word in arguments]
    # Run from a folder above its own, as a project's is, zig keys its cache by relative paths, and
    # then builds libc again for the user's compiler.
    elsewhere = Path(__file__).parent
    environment = {**CLEAN_ENVIRONMENT, **caches, **_clang_settings(arguments)}
    return Command(purpose, [zig_program(), *words], environment, elsewhere)


def _clang_settings(arguments: Arguments) -> dict[str, str]:
    """zig takes the float ABI from the target's name, and has no name for a soft one on MIPS64.

    This variable reaches every run of clang, also those by which zig builds its libc.
    """
    is_soft = any(re.match(r"-mcpu=.*\+soft_float", str(word)) for word in arguments)
    if is_soft and any(str(word).startswith("mips64-linux-") for word in arguments):
        return {"CCC_OVERRIDE_OPTIONS": "# +-msoft-float"}
    return {}
