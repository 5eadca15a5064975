"""What a micro-kernel is: an instruction or two that add products of bytes to sums of int32."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal

from deploykit.compiler.microkernels.arithmetic import Arithmetic
from deploykit.compiler.tir.code import convert, shuffle
from deploykit.compiler.tir.stages import Expr

Emit = Callable[[Expr, Expr, Expr], Expr]
"""Takes a register of accumulators, the activations and the weights. Gives the new accumulators."""


@dataclass(frozen=True)
class MicroKernel:
    """A register holds `mr` by `nr` sums, each of which gains a dot product of `kr` elements."""

    name: str
    architectures: tuple[str, ...]
    """Empty for all."""
    feature: str | None
    """As LLVM spells it."""
    nr: int
    kr: int
    operands: str
    """`emit` gets both sides widened to this type, or to its unsigned twin."""
    arithmetic: Arithmetic
    emit: Emit | None = field(default=None, repr=False)
    """None for plain arithmetic. With `mr` 1, the activations are repeated for each column."""
    mr: int = 1
    lhs: str | None = None
    """The type to which activations must be shifted: uint8 or int8. None if either will do."""
    rhs: str = "int8"
    depth: int = 0
    """How many activations of a row one load takes, if more than `kr`."""
    widens_as_it_loads: bool = False
    """Whether that is free for the activations, so that they need no wider copy."""
    registers: int = 0
    """How many a tile may use, if not as many as one of floats."""
    most_vectors: int = 0
    """In a row of a tile, if the usual number would spill."""
    unrolling: int = 0
    """Steps in one iteration, if not the usual number."""
    tile: Literal["broadcast", "dot", "pairs", "saturating"] = "broadcast"
    """How activations reach it. `kernels/quantized/tiles` has a class for each."""

    @property
    def features(self) -> set[str]:
        """All that a CPU must have."""
        return set(filter(None, (self.feature, self.arithmetic.feature)))

    def multiply_add(self, accumulators: Expr, lhs: Expr, rhs: Expr) -> Expr:
        return (self.emit or self._plainly)(accumulators, lhs, rhs)

    def portable(self) -> "MicroKernel":
        """Its twin, which takes the same packing and gives the same sums on any CPU."""
        plain = Arithmetic(self.arithmetic.lanes, self.arithmetic.registers_per_load)
        return replace(self, emit=None, arithmetic=plain)

    def _plainly(self, accumulators: Expr, lhs: Expr, rhs: Expr) -> Expr:
        """This is the kernel's definition."""
        places = [(row, column) for row in range(self.mr) for column in range(self.nr)]

        def term(k: int) -> Expr:
            left = shuffle([lhs], (row * self.kr + k for row, _ in places))
            right = shuffle([rhs], (column * self.kr + k for _, column in places))
            return convert(left, "int32") * convert(right, "int32")

        return functools.reduce(operator.add, map(term, range(self.kr)), accumulators)
