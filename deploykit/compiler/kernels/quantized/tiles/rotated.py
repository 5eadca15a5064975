"""A tile for NEON without dot products, which multiplies eight bytes and adds neighbours pairwise.

Each of a register's four columns takes two of eight activations, which are then rotated by two.

Two products are joined in 16 bits before they are widened. Their sum could overflow, at -128 times
-128, but their difference cannot. So the second is subtracted, with its activation complemented.
As ~a is -a - 1, that adds the product and also its weight, which the bias takes back.
"""

from dataclasses import dataclass

from tvm import tirx

from deploykit.compiler.building.tensor import Tensor
from deploykit.compiler.building.values import Constant, Weight
from deploykit.compiler.kernels.quantized.tiles.tile import Operand, Packed, Sums, Tile, panels_of
from deploykit.compiler.tir import dims
from deploykit.compiler.tir.code import (
    Code,
    Register,
    filled,
    joined,
    lanes_of,
    load,
    shuffle,
    split,
)
from deploykit.compiler.tir.stages import Buffer, Expr
from deploykit.frontend import transform

_BYTES, _TURNS = 8, 4
_ROTATION = (*range(2, _BYTES), 0, 1)


@dataclass(frozen=True)
class RotatedTile(Tile):
    @property
    def _vectors(self) -> int:
        return self.nr // self.microkernel.nr

    @property
    def registers(self) -> int:
        """LLVM starts many products before it adds any, and spills a larger tile."""
        return 4 * self.mr * self._vectors

    def instructions(self, depth: int) -> float:
        return depth / 16 * (12 * self.mr * self._vectors + 9 * self.mr + 4 * self._vectors + 3)

    def packed(self, weights: Tensor, groups: int) -> Packed:
        assert isinstance(weights.value, Constant | Weight)
        depth, columns = weights.shape
        shape = panels_of(weights, self.nr, groups), dims.ceil_div(depth, _BYTES) * _BYTES * self.nr
        packed, surplus = weights.context.emit.transform.own_step(
            transform.PACK_ROTATED,
            [weights.value],
            [(shape, "int8"), ((columns,), "int32")],
            width=self.nr,
            groups=groups,
        )
        return Packed(packed, surplus)

    def accumulate(self, code: Code, initial: Sums, lhs: Operand, rhs: Operand, depth: int) -> Sums:
        sums = [[Register(code, vector) for vector in row] for row in initial]
        chunks, rest = divmod(depth, 2 * _BYTES)
        if chunks:
            with code.loop(chunks) as chunk:
                self._multiply(code, sums, lhs, rhs, chunk * (2 * _BYTES), 2)
        if rest:
            self._multiply(code, sums, lhs, rhs, depth - rest, 1)
        return [[code.let(register.value) for register in row] for row in sums]

    def _multiply(
        self,
        code: Code,
        sums: list[list[Register]],
        lhs: Operand,
        rhs: Operand,
        k: Expr,
        count: int,
    ) -> None:
        """From `k` on, `count` times eight steps."""
        arithmetic = self.microkernel.arithmetic
        starts = [lhs.start + row * lhs.stride + k for row in range(self.mr)]
        rows = [self._activations(code, lhs.buffer, start, count) for start in starts]
        for turn in range(_TURNS):
            if turn:
                rows = [[code.let(self._rotated(x)) for x in row] for row in rows]
            for vector in range(self._vectors):
                place = rhs.start + k * self.nr + (turn * self._vectors + vector) * count * _BYTES
                weights = self._weights(code, rhs.buffer, place, count)
                for registers, row in zip(sums, rows, strict=True):
                    activations = [eight for x in row for eight in split(x, _BYTES)]
                    first, *second = map(arithmetic.byte_products, activations, weights)
                    terms = first - second[0] if second else first
                    registers[vector].set(arithmetic.add_pairs(registers[vector].value, terms))

    def _activations(self, code: Code, buffer: Buffer, start: Expr, count: int) -> list[Expr]:
        """The registers of one row, with any second eight complemented."""
        first, *second = (load(buffer, start + i * _BYTES, _BYTES) for i in range(count))
        return [code.let(first), *(code.let(x ^ filled(-1, x)) for x in second)]

    def _rotated(self, register: Expr) -> Expr:
        return shuffle([register], _ROTATION)

    def _weights(self, code: Code, buffer: Buffer, place: Expr, count: int) -> list[Expr]:
        return self.microkernel.arithmetic.byte_vectors(code, buffer, place, count)


@dataclass(frozen=True)
class WideRotatedTile(RotatedTile):
    """Holds both eights in one register, as big-endian AArch64's vector loads take no offset."""

    def _activations(self, code: Code, buffer: Buffer, start: Expr, count: int) -> list[Expr]:
        if count == 1:
            return super()._activations(code, buffer, start, count)
        upper_half = joined([tirx.const(byte, "int8") for byte in [0] * _BYTES + [-1] * _BYTES])
        return [code.let(load(buffer, start, 2 * _BYTES) ^ upper_half)]

    def _rotated(self, register: Expr) -> Expr:
        if lanes_of(register) == _BYTES:
            return super()._rotated(register)
        lanes = [half + lane for half in (0, _BYTES) for lane in _ROTATION]
        return self.microkernel.arithmetic.permuted(register, lanes)

    def _weights(self, code: Code, buffer: Buffer, place: Expr, count: int) -> list[Expr]:
        return split(code.let(load(buffer, place, count * _BYTES)), _BYTES)
