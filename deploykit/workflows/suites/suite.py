"""The cases that a model is verified with, and what is known about them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from deploykit.data.tensors import Tensors
from deploykit.workflows.judging.exactness import Float64Judge
from deploykit.workflows.shared.cases import Case


@dataclass(frozen=True)
class InnerValue:
    """Where a value of the ONNX graph can be read during a run."""

    name: str
    call: int
    """Which of the run's kernel calls makes it."""
    position: int
    """Among that call's arguments, from the end."""
    order: tuple[int, ...]
    """Of its axes in memory."""


@dataclass(frozen=True)
class Suite:
    cases: Sequence[Case]
    reference: str | None
    """What computed the expected values. None if nothing could."""
    generated: bool = False
    unexercised: Sequence[str] = ()
    unexercised_by_first: Sequence[str] | None = None
    notes: Sequence[str] = ()
    inner: Sequence[InnerValue] = ()
    hidden: Sequence[str] = ()
    """Values that the outputs say little of, and that never leave the kernel that makes them."""
    inner_precisions: Mapping[str, str] = field(default_factory=dict)
    forced: bool = False
    """Whether inner values are whole, and each replaces the device's own once it is compared."""
    failure: str | None = None
    """Why no reference ran."""
    judge: Float64Judge | None = None
    """None for a bundle, which records its answers instead."""
    mistranslated: str | None = None
    """The first value in which our translation of a model departs from its own runtime."""
    by_twin: Tensors = field(default_factory=dict)
    """The host twin's outputs for the first case, where a release is to be tested by those."""
