"""NEON's tiles, which `microkernels/neon/` writes as assembly. Their twins are here too."""

from dataclasses import dataclass

import numpy as np
from tvm import tirx

from deploykit.compiler.building.tensor import Tensor
from deploykit.compiler.building.values import Constant, Weight
from deploykit.compiler.kernels.quantized.tiles.broadcast import BroadcastTile
from deploykit.compiler.kernels.quantized.tiles.tile import Operand, Packed, Sums, Tile, panels_of
from deploykit.compiler.microkernels.neon.product import least_registers
from deploykit.compiler.tir import dims
from deploykit.compiler.tir.code import Code, Register, convert, joined, load, pieces, shuffle
from deploykit.compiler.tir.stages import Expr
from deploykit.frontend import transform
from deploykit.frontend.quantized_weights import pair_lanes

# Each takes one of ARMv7's few general registers.
_MOST_ROWS_IN_32_BITS = 4


@dataclass(frozen=True)
class ScheduledTile(Tile):
    """`accumulate` is only its twin's."""

    @property
    def has_dot(self) -> bool:
        return isinstance(self, DotTile)

    @property
    def vectors(self) -> int:
        return self.nr // 4

    @property
    def _waits(self) -> int:
        """In each turn, if there is no room to load far ahead."""
        return 2 if self.registers + self.mr + 2 > self.microkernel.registers else 0

    @property
    def registers(self) -> int:
        if self.microkernel.registers < 32 and self.mr > _MOST_ROWS_IN_32_BITS:
            return 2 * self.microkernel.registers
        return least_registers(self.has_dot, self.mr, self.vectors)


@dataclass(frozen=True)
class DotTile(ScheduledTile, BroadcastTile):
    def instructions(self, depth: int) -> float:
        """Each SDOT can pair with one of the three that load a register of weights."""
        products, loads = self.mr * self.vectors, 3 * self.vectors + self.mr / 2 + 1
        return depth / 4 * (max(products, loads, 4) + loads / 8 + self._waits / 2)


@dataclass(frozen=True)
class PairsTile(ScheduledTile):
    """Without dot products: multiplies eight bytes, and adds neighbours pairwise.

    Each of a register's four columns takes two activations, which then change places.

    Two products are joined in 16 bits before they are widened. Their sum could overflow, at -128
    times -128, but their difference cannot. So the second is subtracted, with its activation
    inverted. As ~a is -a - 1, that adds the product and also its weight, which the bias takes back.
    """

    def instructions(self, depth: int) -> float:
        each = 4 * self.mr * self.vectors + self.mr + self.vectors
        return depth / 4 * (each + self._waits)

    def packed(self, weights: Tensor, groups: int) -> Packed:
        assert isinstance(weights.value, Constant | Weight)
        depth, columns = weights.shape
        shape = panels_of(weights, self.nr, groups), dims.ceil_div(depth, 4) * 4 * self.nr
        packed, surplus = weights.context.emit.transform.own_step(
            transform.PACK_PAIRS,
            [weights.value],
            [(shape, "int8"), ((columns,), "int32")],
            width=self.nr,
            groups=groups,
        )
        return Packed(packed, surplus)

    def accumulate(self, code: Code, initial: Sums, lhs: Operand, rhs: Operand, depth: int) -> Sums:
        sums = [[Register(code, vector) for vector in row] for row in initial]
        if depth >= 16:
            with code.loop(depth // 16) as chunk:
                self._multiply(code, sums, lhs, rhs, chunk * 16, 16)
        for start, size in pieces(depth % 16, 8):
            self._multiply(code, sums, lhs, rhs, depth - depth % 16 + start, size)
        return [[code.let(register.value) for register in row] for row in sums]

    def _multiply(
        self, code: Code, sums: list[list[Register]], lhs: Operand, rhs: Operand, k: Expr, size: int
    ) -> None:
        """From `k` on, `size` steps."""
        inverting = joined([tirx.const(byte, "int8") for byte in np.repeat([0, -1], 8).tolist()])
        for row, registers in enumerate(sums):
            chunk = code.let(load(lhs.buffer, lhs.start + row * lhs.stride + k, size))
            for turn, lanes in enumerate(pair_lanes(size).tolist()):
                activations = code.let(convert(shuffle([chunk], lanes) ^ inverting, "int32"))
                for vector, register in enumerate(registers):
                    place = rhs.start + (k + 4 * turn) * self.nr + 16 * vector
                    products = code.let(activations * convert(load(rhs.buffer, place, 16), "int32"))
                    a, b, c, d = (shuffle([products], range(n, n + 8, 2)) for n in (0, 1, 8, 9))
                    register.set(register.value + a + b - c - d)
