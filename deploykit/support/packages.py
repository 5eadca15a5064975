"""Finds installed packages without importing them."""

import functools
import importlib.util
from pathlib import Path

from deploykit.errors import ToolError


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
