"""The finished artefacts of --aot: a model's static library, and the runner around it."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from deploykit.compiler.backends.aot.frame import Frame
from deploykit.compiler.backends.aot.plan import Plan
from deploykit.compiler.calls import KernelCall
from deploykit.support.cache import cache_root, ensure_cached


@dataclass(frozen=True)
class StaticLibrary:
    name: str
    folder: Path
    """Holds its archive, and keeps whatever is made from that."""
    header: str
    frame: Frame
    data_bytes: int
    """Of its weights and constants."""
    output_names: tuple[str, ...]
    kernels: tuple[KernelCall, ...]

    @property
    def archive(self) -> Path:
        return self.folder / f"lib{self.name}.a"

    @property
    def plan(self) -> Plan:
        return self.frame.plan

    def write_header(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{self.name}.h").write_text(self.header, encoding="utf-8")


@dataclass(frozen=True, eq=False)
class StaticRunner:
    """A program that holds a model's exported library."""

    path: Path
    frame: Frame
    weight_bytes: int


def made_once(path: Path, make: Callable[[Path], Path]) -> Path:
    """As `ensure_cached`, but `path` may also lie in a temporary folder of this command's."""
    if path.is_relative_to(cache_root()):
        return ensure_cached(path, make)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            make(Path(scratch)).replace(path)
    return path
