"""NEON's tiles, which `microkernels/neon/` writes as assembly. Their twins are here too."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from tvm import tirx

from deploykit.compiler.building.tensor import Tensor
from deploykit.compiler.building.values import Constant, Weight
from deploykit.compiler.kernels.quantized.tiles.broadcast import BroadcastTile
from deploykit.compiler.kernels.quantized.tiles.excess import Bound, with_excess
from deploykit.compiler.kernels.quantized.tiles.tile import Operand, Packed, Sums, Tile, panels_of
from deploykit.compiler.microkernels.neon import narrow_sums
from deploykit.compiler.microkernels.neon.product import (
    Dots,
    Pairs,
    ProductTemplate,
    least_registers,
)
from deploykit.compiler.target import Cpu
from deploykit.compiler.tir import dims
from deploykit.compiler.tir.code import Code, Register, convert, joined, load, pieces, shuffle
from deploykit.compiler.tir.stages import Expr
from deploykit.frontend import transform
from deploykit.frontend.quantized_weights import pair_lanes

# Each takes one of ARMv7's few general registers.
_MOST_ROWS_IN_32_BITS = 4
# With less, adding the excess costs what is saved, and few rows do not repay its flash.
_LEAST_NARROW_DEPTH, _LEAST_NARROW_ROWS = 32, 8


@dataclass(frozen=True)
class ScheduledTile(Tile):
    """`accumulate` is only its twin's."""

    template: ClassVar[type[ProductTemplate]]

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
        return least_registers(self.template is Dots, self.mr, self.vectors)


@dataclass(frozen=True)
class DotTile(ScheduledTile, BroadcastTile):
    template = Dots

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

    template: ClassVar[type[ProductTemplate]] = Pairs
    turns_together: ClassVar[int] = 1

    def instructions(self, depth: int) -> float:
        each = 4 * self.mr * self.vectors + self.mr + self.vectors
        return depth / 4 * (each + self._waits)

    def packed(self, weights: Tensor, groups: int) -> Packed:
        assert isinstance(weights.value, Constant | Weight)
        panels, depth = panels_of(weights, self.nr, groups), dims.ceil_div(weights.shape[0], 4) * 4
        packed, surplus = weights.context.emit.transform.own_step(
            transform.PACK_PAIRS,
            [weights.value],
            [((panels, depth * self.nr), "int8"), ((panels, self.nr), "int32")],
            width=self.nr,
            groups=groups,
            together=self.turns_together,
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
        together = self.turns_together if size == 16 else 1
        for row, registers in enumerate(sums):
            chunk = code.let(load(lhs.buffer, lhs.start + row * lhs.stride + k, size))
            for turn, lanes in enumerate(pair_lanes(size).tolist()):
                activations = code.let(convert(shuffle([chunk], lanes) ^ inverting, "int32"))
                within = turn % together
                for vector, register in enumerate(registers):
                    place = rhs.start + (k + 4 * (turn - within)) * self.nr
                    place += 16 * (vector * together + within)
                    products = code.let(activations * convert(load(rhs.buffer, place, 16), "int32"))
                    a, b, c, d = (shuffle([products], range(n, n + 8, 2)) for n in (0, 1, 8, 9))
                    register.set(register.value + a + b - c - d)


@dataclass(frozen=True)
class NarrowSumsTile(PairsTile):
    """Joins two turns as well, and so four products, whose weights are bounded for that."""

    template = narrow_sums.NarrowSums
    turns_together = 2

    @staticmethod
    def suits(cpu: Cpu, rows: int, depth: int) -> bool:
        """Other cores have no idle slots for the excess, or widen at no cost."""
        is_a53 = cpu.core == "cortex-a53" and cpu.architecture.startswith("aarch64")
        return is_a53 and depth >= _LEAST_NARROW_DEPTH and rows >= _LEAST_NARROW_ROWS

    @property
    def registers(self) -> int:
        if self.mr > narrow_sums.MOST_ROWS or self.vectors > 4:
            return 2 * self.microkernel.registers
        return narrow_sums.registers_for(self.mr, self.vectors)

    def instructions(self, depth: int) -> float:
        products = self.mr * self.vectors
        listed = narrow_sums.room_for(4 * 4, self.nr) / 4 * (5 + 4 * self.mr)
        # A turn has as many spare slots as cycles, less two for each register that it loads.
        each = max(3 * products + self.mr + self.vectors, listed + self.vectors + self.mr / 4)
        return depth / 4 * each + 2 * products

    def packed(self, weights: Tensor, groups: int) -> Packed:
        room = narrow_sums.room_for(dims.ceil_div(weights.shape[0], 4) * 4, self.nr)
        bounded, lists = Bound(count=4, spacing=4, limit=255).applied(
            weights, self.nr, groups, room
        )
        weights.context.emit.transform.record_growth(lists, None, "NarrowSums")
        return replace(super().packed(bounded, 1), excess=lists)

    def accumulate(self, code: Code, initial: Sums, lhs: Operand, rhs: Operand, depth: int) -> Sums:
        assert rhs.excess is not None
        return super().accumulate(
            code, with_excess(code, initial, lhs, rhs.excess), lhs, rhs, depth
        )
