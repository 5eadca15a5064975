"""Tells whether this release of deploykit built a bundle."""

import functools
import hashlib
import os
from pathlib import Path

from deploykit.package.bundle.manifest import Manifest
from deploykit.support.packages import version

_SOURCE_SUFFIXES = (".py", ".c", ".cc", ".h", ".hpp", ".jinja")
_CODE_GENERATORS = ("deploykit", "apache-tvm", "ziglang")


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


def is_of_this_release(manifest: Manifest) -> bool:
    return (
        manifest.source_digest == source_digest()
        and generator_versions().items() <= manifest.versions.items()
    )
