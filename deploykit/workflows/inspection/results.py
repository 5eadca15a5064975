"""What `inspect` returns."""

from dataclasses import dataclass, field
from typing import Literal

from deploykit.workflows.results.build import Tensor

Export = Literal["sdk", "aot"]


@dataclass(frozen=True)
class LayerCost:
    name: str
    operator: str
    macs: int
    weight_bytes: int


@dataclass(frozen=True)
class Footprint:
    """What a small program takes that runs the model by one kind of export."""

    export: Export
    flash_bytes: int
    ram_bytes: int
    """Its peak resident size, which includes what is mapped from flash."""
    mapped_bytes: int
    """The part that is code and read-only data, which Linux can drop and read again."""


@dataclass(frozen=True)
class LiveTensor:
    name: str
    bytes: int


@dataclass(frozen=True)
class Peak:
    """The moment at which most of the workspace of `--aot` is in use."""

    workspace_bytes: int
    nodes: tuple[str, ...]
    """Those of the kernel that runs then."""
    tensors: tuple[LiveTensor, ...]


@dataclass(frozen=True)
class InspectResult:
    model: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    operators: dict[str, int] = field(default_factory=dict)
    unsupported: tuple[str, ...] = ()
    parameters: int | None = None
    weight_bytes: int | None = None
    quantized: bool | None = None
    macs: int | None = None
    """Multiply-adds in one run. None if they could not be counted, and a note says why."""
    sizes: dict[str, int] = field(default_factory=dict)
    """Those of the symbolic dimensions at which it was measured."""
    layers: tuple[LayerCost, ...] = ()
    """The costliest first."""
    state: dict[str, str] = field(default_factory=dict)
    likely_state: dict[str, str] = field(default_factory=dict)
    likely_state_flags: str = ""
    """The options that would declare it."""
    variables: int = 0
    """Of a TFLite model. They are state by themselves."""
    draws_random_numbers: bool = False
    pipeline: str | None = None
    """The text of a pipeline file for the model, if its shapes or its metadata tell what it is."""
    profile: str | None = None
    footprints: tuple[Footprint, ...] = ()
    export: Export | None = None
    """The one that `flash_bytes`, `ram_bytes` and the limits are about."""
    flash_bytes: int | None = None
    ram_bytes: int | None = None
    peak: Peak | None = None
    max_flash: int | None = None
    max_ram: int | None = None
    passed: bool = True
    notes: tuple[str, ...] = ()
    data_dependence: tuple[str, ...] = ()
    """What generated inputs decided of the work, in a run that some figure comes from."""
    doubtful: tuple[Literal["macs", "ram_bytes"], ...] = ()
    """The figures that may therefore be far too low. No limit passes on one."""
