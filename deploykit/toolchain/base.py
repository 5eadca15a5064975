"""What every toolchain offers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from deploykit.profile.schema import Profile
from deploykit.support.processes import Command

Arguments = Sequence[str | Path]

# These would put the host's headers and libraries into a cross-build.
CLEAN_ENVIRONMENT = dict.fromkeys(("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH"))
# Segments 64 KiB apart never share a page, whatever the device's page size.
LIBRARY_FLAGS = ["-Bsymbolic", "--strip-all", "--gc-sections", "-zmax-page-size=65536"]
LIBRARY_FLAGS += ["-znoexecstack"]


class Toolchain(Protocol):
    @property
    def profile(self) -> Profile: ...

    @property
    def description(self) -> str: ...

    @property
    def identity(self) -> list[str]:
        """All that decides what it makes, for the cache."""

    @property
    def is_static(self) -> bool:
        """Whether its executables need no library on the device."""

    @property
    def sysroot(self) -> Path | None:
        """A folder with the device's libraries."""

    @property
    def size_flags(self) -> list[str]: ...

    def cc(self, purpose: str, arguments: Arguments) -> Command: ...

    def cxx(self, purpose: str, arguments: Arguments) -> Command: ...

    def link_program(self, purpose: str, arguments: Arguments) -> Command:
        """Links C++ objects. zig adds no C++ library: the caller gives the parts that it needs."""

    def link_library(self, objects: Arguments, output: Path) -> Command: ...

    def link_archive_as_shared(self, inputs: Arguments, output: Path) -> Command:
        """Makes a shared library of all that a sealed archive holds, and of objects beside it."""

    def private_libraries(self, scratch: Path) -> list[Path]:
        """Its archives that a sealed library takes inside: GCC's C++ library, or zig's helpers."""

    @property
    def tools(self) -> dict[str, list[str]]:
        """The commands for cc, c++, ar and ranlib, for a user's own build."""
