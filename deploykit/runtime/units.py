"""A unit: several source files that are compiled as one, to read their shared headers once."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from deploykit.support.files import sha256

NATIVE = Path(__file__).with_name("native")
C_DIALECT = ["-std=gnu11", "-D_GNU_SOURCE", "-D_FILE_OFFSET_BITS=64"]
OWN_CODE_WARNINGS = ["-Wall", "-Wextra", "-Werror"]


@dataclass(frozen=True)
class Unit:
    file_name: str
    text: str
    flags: Sequence[str]
    inputs: Sequence[object] = ()
    """What else decides its object, besides the toolchain and the versions of TVM."""


def including(files: Sequence[str]) -> str:
    return "".join(f"#include <{file}>\n" for file in files)


@functools.cache
def native_hashes(*patterns: str) -> dict[str, str]:
    """The hash of each file in native/ that one of the patterns matches."""
    paths = (path for pattern in patterns for path in NATIVE.glob(pattern))
    return {str(path.relative_to(NATIVE)): sha256(path) for path in paths}
