"""The usual tile: a few activations of each row are repeated for a register of columns."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from deploykit.compiler.kernels.quantized.tiles.tile import Operand, Sums, Tile
from deploykit.compiler.tir.code import Code, Register, convert, load, pieces, shuffle, split
from deploykit.compiler.tir.stages import Expr

# The loop's own instructions are spread over about this many multiply-adds.
_LEAST_STEP = 48
_MOST_UNROLLING = 8
_ROW_UNROLLING = 4


@dataclass(frozen=True)
class BroadcastTile(Tile):
    @property
    def _load_depth(self) -> int:
        return self.microkernel.depth or self.microkernel.kr

    @property
    def _load_columns(self) -> int:
        """Weights that need widening are loaded several registers at a time."""
        kernel = self.microkernel
        return max(kernel.nr, kernel.arithmetic.load_lanes // kernel.kr if kernel.kr == 1 else 0)

    @property
    def _products(self) -> int:
        return self.mr * self.nr // (self.microkernel.mr * self.microkernel.nr)

    @property
    def _usual_unrolling(self) -> int:
        if self.microkernel.unrolling:
            return self.microkernel.unrolling
        if self.microkernel.nr == 1:
            # LLVM would put off all additions to the last step, and spill the products.
            return 1
        per_chunk = self._products * self._load_depth // self.microkernel.kr
        return min(_MOST_UNROLLING, max(1, 1 << (_LEAST_STEP // per_chunk).bit_length() >> 1))

    @property
    def registers(self) -> int:
        """The sums, and whichever side is held while the other passes through one register."""
        kernel, vectors = self.microkernel, self.nr // self.microkernel.nr
        if kernel.depth:
            per_row = kernel.depth * np.dtype(kernel.operands).itemsize / 16
            return self._products + int(np.ceil(self.mr * per_row)) + min(vectors, 4)
        return self._products + min(self.mr, vectors) + 1 + (kernel.kr != 4)

    def for_one_row(self) -> Self:
        """Its steps are short, so it takes more of them at a time."""
        lowest = super().for_one_row()
        return replace(lowest, unroll=self.unroll or max(_ROW_UNROLLING, lowest._usual_unrolling))

    def instructions(self, depth: int) -> float:
        """Never too few to hide their latency."""
        kernel = self.microkernel
        weight_loads = len(pieces(self.nr, self._load_columns))
        is_widened = kernel.operands != "int8" and kernel.nr > 1
        widenings = self.nr // kernel.nr / 2 if is_widened else 0
        lhs_loads = self.mr * kernel.kr / self._load_depth
        if kernel.nr == 1:
            # Rows lie too far apart to share an address.
            lhs_loads += self.mr - 1
        each = max(self._products, 8 if kernel.nr > 1 else 1) + weight_loads + widenings + lhs_loads
        return depth / kernel.kr * (each + (3 if kernel.nr == 1 else 0.5))

    def accumulate(self, code: Code, initial: Sums, lhs: Operand, rhs: Operand, depth: int) -> Sums:
        chunk = self._load_depth
        sums = [[Register(code, v) for v in block] for block in self._as_blocks(initial)]
        stride = chunk * (self.unroll or self._usual_unrolling)
        if depth >= stride:
            with code.loop(depth // stride) as iteration:
                # LLVM writes a short loop out, and its offsets then outgrow a load of two vectors.
                is_short = depth // stride <= _ROW_UNROLLING
                apart = rhs.hidden_from_llvm(code, iteration) if is_short else rhs
                for k in range(0, stride, chunk):
                    self._multiply(code, sums, lhs, apart, iteration * stride + k, chunk)
        for k in range(depth - depth % stride, depth, chunk):
            self._multiply(code, sums, lhs, rhs, k, min(chunk, depth - k))
        return self._as_rows([[code.let(each.value) for each in block] for block in sums])

    def _multiply(
        self, code: Code, sums: list[list[Register]], lhs: Operand, rhs: Operand, k: Expr, n: int
    ) -> None:
        """`n` steps from `k` on, for which each row's activations are loaded once."""
        kernel = self.microkernel
        places = [lhs.start + row * lhs.stride + k for row in range(self.mr)]
        rows = [code.let(self._widened(load(lhs.buffer, place, n))) for place in places]
        for step in range(0, n, kernel.kr):
            operands = [code.let(self._lhs(code, rows, block, step)) for block in range(len(sums))]
            for start, width in pieces(self.nr, self._load_columns):
                place = rhs.start + (k + step) * self.nr + start * kernel.kr
                loaded = code.let(self._widened(load(rhs.buffer, place, width * kernel.kr)))
                for number, weights in enumerate(split(loaded, kernel.nr * kernel.kr)):
                    for block, operand in zip(sums, operands, strict=True):
                        register = block[start // kernel.nr + number]
                        register.set(kernel.multiply_add(register.value, operand, weights))

    def _widened(self, values: Expr) -> Expr:
        operands = self.microkernel.operands
        return values if operands == "int8" else convert(values, operands)

    def _lhs(self, code: Code, rows: list[Expr], block: int, step: int) -> Expr:
        kernel = self.microkernel
        if kernel.mr == 1:
            return kernel.arithmetic.repeated(code, rows[block], step, kernel.kr, kernel.nr)
        parts = [shuffle([row], range(step, step + kernel.kr)) for row in rows]
        return shuffle(parts[2 * block : 2 * block + 2], range(2 * kernel.kr))

    def _as_blocks(self, rows: Sums) -> Sums:
        """Where a register is 2 by 2, it takes half a vector from each of two rows."""
        if self.microkernel.mr == 1:
            return rows
        return [
            [
                shuffle(pair, (first, first + 1, first + 4, first + 5))
                for pair in zip(rows[row], rows[row + 1], strict=True)
                for first in (0, 2)
            ]
            for row in range(0, self.mr, 2)
        ]

    def _as_rows(self, blocks: Sums) -> Sums:
        if self.microkernel.mr == 1:
            return blocks
        return [
            [
                shuffle(block[i : i + 2], (first, first + 1, first + 4, first + 5))
                for i in range(0, len(block), 2)
            ]
            for block in blocks
            for first in (0, 2)
        ]
