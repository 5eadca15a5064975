"""What a kernel family is, and how a kernel keeps its family through TVM's fusion."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import tvm
from tvm import tirx

from deploykit.compiler.calls import Term
from deploykit.compiler.target import Cpu
from deploykit.compiler.tir import dims, loops
from deploykit.compiler.tir.stages import Buffer, Stage, find, is_call, loads
from deploykit.compiler.tuning.choices import Choices

_NOTE = "deploykit.tag"
_ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.Max, tirx.Min, tirx.Select, tvm.ir.Call)
_FREE_CALLS = ("if_then_else", "reinterpret")

Work = tuple[int, list[dims.Dim]]
"""So many operations, times each of the sizes."""


@dataclass(frozen=True)
class FusedKernel:
    stages: list[Stage]
    outputs: frozenset[Buffer]
    anchor: Stage
    """The stage that the family defined."""


class Family(ABC):
    """What a kernel's definition tells its schedule. Each subclass is a frozen dataclass."""

    name: ClassVar[str]
    """Of the schedule, in manifests."""

    @abstractmethod
    def schedule(self, kernel: FusedKernel, cpu: Cpu) -> loops.Stmt:
        """The loops of the whole kernel, with whatever was fused into it."""

    def work(self, kernel: FusedKernel) -> Work:
        """The arithmetic that the anchor asks for, whatever the schedule does."""
        return _arithmetic_of(kernel.anchor)

    def portable(self) -> Self:
        """The same layout and tile, with no instruction named, so that any CPU can run it."""
        return self


class Routine(ABC):
    """A family into which nothing is fused, and which so needs no definition by stages."""

    name: ClassVar[str]
    has_functions: ClassVar[bool] = False
    """Whether it calls exp or the like, which are then approximated."""

    @abstractmethod
    def write(self, buffers: Sequence[Buffer], cpu: Cpu) -> loops.Stmt:
        """The loops, over the inputs' buffers and then the output's."""

    @abstractmethod
    def work(self, buffers: Sequence[Buffer]) -> Work: ...

    @abstractmethod
    def portable(self) -> Self: ...

    @staticmethod
    def unscheduled(*_: Buffer) -> loops.Stmt:
        """The kernel's body, until the back end has written it."""
        return loops.require(tirx.const(False), "RuntimeError", "a kernel was never scheduled")


@dataclass(frozen=True)
class Tag:
    family: Family | Routine | None
    """None for a definition that needs no schedule of its own."""
    choices: Choices


# TVM keeps only plain values on a stage, so the stage gets a key into this table.
_TAGS: dict[str, Tag] = {}


def tagged(family: Family | Routine | None, choices: Choices) -> dict[str, str]:
    """The notes for an anchor. Equal tags have equal keys, so that equal layers share a kernel."""
    tag = Tag(family, {name: value for name, value in sorted(choices.items()) if value})
    _TAGS[repr(tag)] = tag
    return {_NOTE: repr(tag)}


def find_anchor(stages: Sequence[Stage]) -> tuple[Stage | None, Tag]:
    anchors = [stage for stage in stages if _NOTE in stage.notes]
    if len(anchors) > 1:
        raise ValueError("two kernels that each need their own schedule were fused")
    return (anchors[0], _TAGS[str(anchors[0].notes[_NOTE])]) if anchors else (None, Tag(None, {}))


def routine_tag(function: tirx.PrimFunc) -> Tag:
    key = function.attrs.get(_NOTE)
    return Tag(None, {}) if key is None else _TAGS[str(key)]


def tensors_of(function: tirx.PrimFunc) -> list[Buffer]:
    return [param for param in function.params if not tvm.ir.is_prim_expr(param)]


def count_operations(function: tirx.PrimFunc, stages: list[Stage]) -> tuple[Term, ...]:
    tensors = tensors_of(function)
    anchor, tag = find_anchor(stages)

    def work_of(stage: Stage) -> Work:
        if stage is anchor and isinstance(tag.family, Family):
            return tag.family.work(FusedKernel(stages, frozenset(tensors), stage))
        return _arithmetic_of(stage)

    return as_terms([work_of(stage) for stage in stages], tensors)


def as_terms(works: Sequence[Work], tensors: Sequence[Buffer]) -> tuple[Term, ...]:
    """Empty if a size is neither fixed nor that of an argument."""
    terms = []
    for each, extents in works:
        symbolic = [_place_of(extent, tensors) for extent in extents if not dims.is_static(extent)]
        if each and None in symbolic:
            return ()
        if each:
            factor = each * dims.product(filter(dims.is_static, extents))
            terms.append(Term(factor=factor, sizes=tuple(filter(None, symbolic))))
    return tuple(terms)


def multiplied_dtype(anchor: Stage) -> str | None:
    """That of the tensors which it multiplies. None for a pool, which has no two such."""
    for product in find(anchor.value, tirx.Mul):
        left, right = loads(product.a), loads(product.b)
        if left and right:
            return str(left[0].source.dtype)
    return None


def _arithmetic_of(stage: Stage) -> Work:
    count = sum(
        "float" in str(found.ty) and not any(is_call(found, name) for name in _FREE_CALLS)
        for found in find(stage.value, _ARITHMETIC)
    )
    if stage.steps:
        count += 1
    return count, [axis.extent for axis in stage.axes + stage.steps]


def _place_of(extent: dims.Dim, tensors: Sequence[tirx.Var]) -> tuple[int, int] | None:
    for index, tensor in enumerate(tensors):
        for axis, size in enumerate(tensor.shape):
            if dims.same(dims.plain(size), extent):
                return index, axis
    return None
