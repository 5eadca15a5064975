"""What every way of multiplying a block of rows by a panel can do."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

from tvm import tirx

from deploykit.compiler.building.tensor import Tensor
from deploykit.compiler.building.values import Constant
from deploykit.compiler.kernels.quantized.tiles.tile import Operand, Packed, pack_dot_products
from deploykit.compiler.microkernels.microkernel import MicroKernel
from deploykit.compiler.tir import dims
from deploykit.compiler.tir.code import Code, Register, convert, index, load
from deploykit.compiler.tir.stages import Buffer, Expr

RowSums = Callable[[Expr, Expr], list[Expr]]
"""From a row of the block and a run of columns, each by its number, to those sums as uint32."""

_UNROLLING = 8


@dataclass(frozen=True)
class StoredSums:
    """`RowSums` from an array that is [row, column]."""

    buffer: Buffer
    nr: int
    run: int

    def __call__(self, row: Expr, number: Expr) -> list[Expr]:
        first = row * self.nr + number * self.run
        return [load(self.buffer, first + column) for column in range(self.run)]


@dataclass(frozen=True)
class Block:
    """Rows of activations. `depth` is a multiple of the method's `kr`."""

    rows: Operand
    count: Expr
    """At least 1."""
    most: int
    """The largest that `count` can be."""
    depth: int
    constants: tuple[Buffer, ...]
    """Those that the method asked for."""
    zero: Expr
    """A 0 that LLVM cannot see to be one."""

    def clear(self, code: Code, sums: Buffer, nr: int) -> None:
        """With a plain 0, LLVM would call a `memset` that may go byte by byte."""
        with code.loop(self.count) as row:
            for column in range(nr):
                code.store(sums, row * nr + column, convert(self.zero, "uint32"))

    def rolled(self, count: Expr) -> Expr:
        """For a loop that LLVM would unroll, since it takes assembly for one instruction."""
        return count if dims.is_value(count, 1) else count + self.zero


@dataclass(frozen=True)
class Method(ABC):
    """A panel is [step, `nr` columns, `kr`], in bytes."""

    microkernel: MicroKernel
    """With the method's own `kr`, `lhs` and `rhs`."""
    nr: int

    mr: ClassVar[int] = 1
    """It may read, and ignore, rows up to a multiple of this."""
    run: ClassVar[int] = 2
    """The columns whose sums are read together."""
    reads_words: ClassVar[bool] = False
    """If so, the rows must be aligned."""
    slack: ClassVar[int] = 0
    """Bytes that it may read, and ignore, past the last row."""
    arranged_type: ClassVar[str | None] = None
    """That of the copy which `arrange` makes, if it does not read the bytes themselves."""

    @abstractmethod
    def multiply(self, code: Code, block: Block, panel: Operand) -> RowSums: ...

    def packed(self, weights: Tensor, groups: int) -> Packed:
        """From [depth, column]."""
        return Packed(pack_dot_products(weights, self.nr, groups, self.microkernel.kr))

    def constants(self) -> list[Constant]:
        return []

    def arranged_length(self, depth: int) -> int:
        """The elements that a row takes in the copy."""
        return depth

    def arrange(self, code: Code, source: Operand, target: Buffer, row: Expr, depth: int) -> None:
        """Copies one row of bytes to its place in the block."""
        raise NotImplementedError

    def sum_of_row(self, code: Code, row: Operand, depth: int) -> Expr:
        total = Register(code, index(0))
        for k in unrolled(code, depth):
            total.set(total.value + convert(load(row.buffer, row.start + k), "int32"))
        return total.value

    def stored_sums(self, sums: Buffer) -> RowSums:
        return StoredSums(sums, self.nr, self.run)

    def portable(self) -> "Method":
        return Plain(self.microkernel.portable(), self.nr)


class Plain(Method):
    """The definition, and the twin of every other method."""

    run = 1

    def multiply(self, code: Code, block: Block, panel: Operand) -> RowSums:
        kr, rows = self.microkernel.kr, block.rows

        def sums_of(row: Expr, column: Expr) -> list[Expr]:
            total = Register(code, index(0))
            with code.loop(block.depth // kr) as step, code.loop(kr) as k:
                value = load(rows.buffer, rows.start + row * rows.stride + step * kr + k)
                weight = load(panel.buffer, panel.start + (step * self.nr + column) * kr + k)
                total.set(total.value + convert(value, "int32") * convert(weight, "int32"))
            return [convert(total.value, "uint32")]

        return sums_of


def with_operands(row: MicroKernel, kr: int, lhs: str | None, rhs: str) -> MicroKernel:
    return replace(row, kr=kr, lhs=lhs, rhs=rhs)


def unrolled(
    code: Code, length: int, factor: int = _UNROLLING, rolled: Callable[[int], Expr] = int
) -> Iterator[Expr]:
    """Each position up to `length`, most of them inside a loop."""
    if length >= factor:
        with code.loop(rolled(length // factor)) as iteration:
            for within in range(factor):
                yield iteration * factor + within
    yield from range(length - length % factor, length)


def unsigned(value: int, bits: int = 32) -> Expr:
    return tirx.const(value % 2**bits, f"uint{bits}")
