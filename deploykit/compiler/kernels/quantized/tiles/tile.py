"""What every tile can do."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Self

from deploykit.compiler.building.tensor import Tensor
from deploykit.compiler.building.values import Constant, Weight
from deploykit.compiler.microkernels.microkernel import MicroKernel
from deploykit.compiler.tir import dims
from deploykit.compiler.tir.code import Code
from deploykit.compiler.tir.stages import Buffer, Expr
from deploykit.frontend import transform

Sums = list[list[Expr]]
"""The vectors of each row."""


@dataclass(frozen=True)
class Operand:
    buffer: Buffer
    start: Expr
    stride: int = 0
    """From one row to the next."""
    zero: Expr | None = None
    """A 0 that LLVM cannot see to be one."""
    excess: "Operand | None" = None
    """Of a panel of weights, its list, if the tile packs one."""

    def hidden_from_llvm(self, code: Code, counter: Expr) -> "Operand":
        """The same, but with `zero`, LLVM shares no address or load between iterations."""
        if self.zero is None:
            return self
        return replace(self, start=code.let(self.start + counter * self.zero))


@dataclass(frozen=True)
class Packed:
    weights: Weight
    surplus: Weight | None = None
    """[panel, nr]: what `accumulate` adds to each column's sums beside its products."""
    excess: Weight | None = None
    """[panel, int32]: what a tile lists beside its weights, as `excess.py` does."""


@dataclass(frozen=True)
class Tile(ABC):
    microkernel: MicroKernel
    mr: int
    nr: int
    unroll: int = 0

    @property
    @abstractmethod
    def registers(self) -> int:
        """How many it needs."""

    @abstractmethod
    def instructions(self, depth: int) -> float:
        """An estimate, for the whole tile."""

    @abstractmethod
    def accumulate(self, code: Code, initial: Sums, lhs: Operand, rhs: Operand, depth: int) -> Sums:
        """Adds `depth` products to each sum."""

    def for_one_row(self) -> Self:
        """The lowest that reads the same packed weights."""
        return replace(self, mr=self.microkernel.mr)

    def packed(self, weights: Tensor, groups: int) -> Packed:
        """From [depth, column]. The panels are of equal size, and lie along the first axis."""
        return Packed(pack_dot_products(weights, self.nr, groups, self.microkernel.kr))

    def portable(self) -> Self:
        """Its twin, which reads the same packed weights on any CPU."""
        return replace(self, microkernel=self.microkernel.portable())


def panels_of(weights: Tensor, nr: int, groups: int) -> int:
    return int(groups * dims.ceil_div(weights.shape[1] // groups, nr))


def pack_dot_products(weights: Tensor, nr: int, groups: int, kr: int) -> Weight:
    assert isinstance(weights.value, Constant | Weight)
    shape = (panels_of(weights, nr, groups), dims.ceil_div(weights.shape[0], kr), nr, kr)
    return weights.context.emit.transform.own_step(
        transform.PACK_DOT_PRODUCTS,
        [weights.value],
        [(shape, weights.dtype)],
        width=nr,
        groups=groups,
        kr=kr,
    )[0]
