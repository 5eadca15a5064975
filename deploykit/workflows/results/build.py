"""What `build` returns."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    shape: tuple[int | str, ...]


@dataclass(frozen=True)
class Kernel:
    name: str
    nodes: tuple[str, ...]
    """The ONNX nodes that it computes."""
    schedule: str
    """winograd, tiled, window, generic, plain (TVM's own loops), or view (no code at all)."""
    tuned: bool = False


@dataclass(frozen=True)
class BuildResult:
    profile: str
    toolchain: str
    agent: Path | None
    """None if a bundle was built, and for a GPU profile, whose board runs TVM's own server."""
    bundle: Path | None = None
    inputs: tuple[Tensor, ...] = ()
    outputs: tuple[Tensor, ...] = ()
    kernels: tuple[Kernel, ...] = ()
    reference: str | None = None
    """What computed the bundle's recorded outputs."""
    notes: tuple[str, ...] = ()
