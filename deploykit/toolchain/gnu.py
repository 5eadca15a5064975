"""A vendor's GCC: found by its prefix or in its SDK, and tried before anything long is built."""

import os
import shlex
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from deploykit.errors import InputError, ToolError
from deploykit.profile.cpus import required_alignment
from deploykit.profile.schema import Profile
from deploykit.support.processes import Command, output_of
from deploykit.toolchain.base import CLEAN_ENVIRONMENT, LIBRARY_FLAGS, Arguments
from deploykit.toolchain.elf import expected_identity, read_identity

OLDEST_GCC = 9


@dataclass(frozen=True)
class Gnu:
    profile: Profile
    compiler: tuple[str, ...]
    """The program, and the flags that every call needs."""
    environment: Mapping[str, str | None]
    version: str = ""
    sysroot: Path | None = None

    @property
    def description(self) -> str:
        return f"{Path(self.compiler[0]).name} {self.version}"

    @property
    def identity(self) -> list[str]:
        return [*self.compiler, self.version, str(Path(self.compiler[0]).stat().st_mtime)]

    @property
    def is_static(self) -> bool:
        return "-static" in self.compiler

    @property
    def size_flags(self) -> list[str]:
        return ["-Os", "-Wno-psabi"]

    def cc(self, purpose: str, arguments: Arguments) -> Command:
        return Command(purpose, [*self.tools["cc"], *arguments], self.environment)

    def cxx(self, purpose: str, arguments: Arguments) -> Command:
        return Command(purpose, [*self.compiler, *arguments], self.environment)

    def link_program(self, purpose: str, arguments: Arguments) -> Command:
        return self.cxx(purpose, arguments)

    @property
    def tools(self) -> dict[str, list[str]]:
        program, *flags = self.compiler
        prefix = program.removesuffix("g++")
        archivers = {name: [f"{prefix}{name}"] for name in ("ar", "ranlib")}
        return {"cc": [f"{prefix}gcc", *flags], "c++": [program, *flags], **archivers}

    def private_libraries(self, scratch: Path) -> list[Path]:
        archive = Path(_ask(self, "-print-file-name=libstdc++.a"))
        if not archive.is_absolute():
            raise ToolError(
                f"{self.description} has no libstdc++.a",
                "Add it to the SDK, or use 'toolchain: zig'.",
            )
        return [archive]

    def link_library(self, objects: Arguments, output: Path) -> Command:
        return self._link_shared("linking the model", ["-static-libgcc", *objects], output)

    def link_archive_as_shared(self, inputs: Arguments, output: Path) -> Command:
        whole: Arguments = ["-Wl,--whole-archive", *inputs, "-Wl,--no-whole-archive"]
        flags = [f"-Wl,-soname={output.name},-znodelete", "-pthread", "-ldl"]
        return self._link_shared(f"linking {output.name}", [*whole, *flags], output)

    def _link_shared(self, purpose: str, arguments: Arguments, output: Path) -> Command:
        dynamic = replace(self, compiler=tuple(a for a in self.compiler if a != "-static"))
        flags = ["-shared", ",".join(["-Wl", "--as-needed", "--build-id=none", *LIBRARY_FLAGS])]
        return dynamic.cxx(purpose, [*flags, *arguments, "-o", output])


def find_gnu(profile: Profile) -> Gnu | None:
    """None if the profile's prefix names no installed compiler."""
    section = profile.toolchain
    compiler, environment = _in_sdk(Path(section.sdk)) if section.sdk else (by_prefix(profile), {})
    program = shutil.which(compiler[0], path=environment.get("PATH"))
    if program is None:
        return None
    flags = [*compiler[1:], *section.flags]
    # Debian's folders of libraries are no sysroots to a compiler, which finds them by itself.
    if section.sysroot and Path(section.sysroot, "usr/include").is_dir():
        flags.append(f"--sysroot={section.sysroot}")
    if profile.architecture.be8_feature and not any(
        f.startswith(("-mcpu", "-march")) for f in flags
    ):
        # The CPU decides between BE8 and BE32.
        flags.append(f"-mcpu={profile.cpu}")
    alignment = required_alignment(profile)
    if alignment and alignment.gcc_flag:
        # The compiler's default CPU may be a later one than the profile's.
        flags.append(alignment.gcc_flag)
    found = Gnu(profile, (program, *flags), {**CLEAN_ENVIRONMENT, **environment, "LC_ALL": "C"})
    found = replace(found, version=_ask(found, "-dumpfullversion", "-dumpversion"))
    _try_out(found)
    return replace(found, sysroot=Path(section.sysroot) if section.sysroot else _own_sysroot(found))


def by_prefix(profile: Profile) -> list[str]:
    return [f"{(profile.toolchain.prefix or '').removesuffix('-')}-g++"]


def _in_sdk(sdk: Path) -> tuple[list[str], dict[str, str]]:
    """Yocto's SDKs have a script that sets CXX. Buildroot's may have only a bin folder."""
    scripts = [sdk] if sdk.is_file() else sorted(sdk.glob("environment-setup*"))
    if len(scripts) > 1:
        names = ", ".join(script.name for script in scripts)
        raise InputError(f"{sdk}: the SDK has several targets", f"Set 'sdk' to one of: {names}.")
    if scripts:
        source = ["bash", "-c", '. "$0" >&2; printf "%s\\0" "$CXX" "$PATH"', str(scripts[0])]
        # Yocto's script refuses to run while LD_LIBRARY_PATH is set.
        unset = dict.fromkeys(("CXX", "LD_LIBRARY_PATH"))
        cxx, path, _ = output_of(Command(f"reading {scripts[0]}", source, unset)).split("\0")
        if cxx.strip():
            return shlex.split(cxx), {"PATH": path}
    compilers = sorted(sdk.glob("bin/*-g++"), key=lambda path: -len(path.name))
    if not compilers:
        raise InputError(
            f"{sdk}: not an SDK: it has no environment-setup script that sets CXX, and no bin/*-g++"
        )
    return [str(compilers[0])], {}


def _try_out(gnu: Gnu) -> None:
    name, profile = gnu.compiler[0], gnu.profile
    if int(gnu.version.partition(".")[0] or 0) < OLDEST_GCC:
        raise ToolError(
            f"{name} is GCC {gnu.version}, and TVM's runtime needs {OLDEST_GCC} or later",
            "Use 'toolchain: zig', whose static agent runs on any Linux, or a newer compiler.",
        )
    with tempfile.TemporaryDirectory(prefix="deploykit-") as scratch:
        source, program = Path(scratch, "trial.cc"), Path(scratch, "trial")
        source.write_text("#include <cstddef>\nint main() { return int(std::byte{0}); }\n")
        output_of(gnu.cxx(f"trying {name}", ["-std=c++17", source, "-o", program]))
        found = read_identity(program)
    if found != expected_identity(profile):
        raise InputError(
            f"{name} compiles for {found}, but profile {profile.name} is "
            f"{expected_identity(profile)}",
            "Correct the profile's triple, or its toolchain's prefix or flags.",
        )


def _own_sysroot(gnu: Gnu) -> Path | None:
    stated = _ask(gnu, "-print-sysroot").rstrip("/")
    if stated:
        return Path(stated)
    libc = Path(os.path.normpath(_ask(gnu, "-print-file-name=libc.so.6")))
    folders = (folder.parent for folder in libc.parents if folder.name in ("lib", "lib64"))
    root = next(folders, None)
    return Path("/") if root == Path("/usr") else root


def _ask(gnu: Gnu, *flags: str) -> str:
    return output_of(gnu.cxx(f"running {gnu.compiler[0]}", flags)).strip()
