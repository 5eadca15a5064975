"""Finds installed packages without importing them, and tells which releases they are."""

import functools
import hashlib
import importlib.util
import os
from pathlib import Path

from deploykit.errors import ToolError

_SOURCE_SUFFIXES = (".py", ".c", ".cc", ".h", ".hpp", ".jinja")
_CODE_GENERATORS = ("deploykit", "apache-tvm", "ziglang")


@functools.cache
def version(name: str) -> str:
    """Of an installed distribution. Reading it takes milliseconds, and most cache keys hold one."""
    from importlib import metadata

    return metadata.version(name)


def package_folder(name: str) -> Path:
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        raise ToolError(f"the Python package '{name}' is not installed", "Reinstall deploykit.")
    return Path(spec.origin).parent


@functools.cache
def source_digest() -> str:
    """Of deploykit's own sources. Unlike a version number, nobody can forget to change it."""
    root, digest = Path(__file__).parents[1], hashlib.sha256()
    # Every command that opens a bundle waits for this, and rglob takes several times as long.
    for folder, _, names in sorted(os.walk(root)):
        for name in sorted(name for name in names if name.endswith(_SOURCE_SUFFIXES)):
            content = Path(folder, name).read_bytes()
            digest.update(f"{folder.removeprefix(str(root))}/{name}\0{len(content)}\0".encode())
            digest.update(content)
    return digest.hexdigest()


def generator_versions() -> dict[str, str]:
    """Of the packages that decide what code a model becomes."""
    return {package: version(package) for package in _CODE_GENERATORS}
