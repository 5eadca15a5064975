"""A tile for AVX2, whose PMADDUBSW multiplies bytes but saturates the sum of each pair.

`frontend/paired_weights.py` packs each panel so that it cannot, or else for PMADDWD, which takes a
third longer. The kernel reads which as it runs.
"""

from dataclasses import dataclass, replace
from typing import Self

from tvm import tirx

from deploykit.compiler.building.tensor import Tensor
from deploykit.compiler.building.values import Constant, Weight
from deploykit.compiler.kernels.quantized.tiles.broadcast import BroadcastTile
from deploykit.compiler.kernels.quantized.tiles.tile import Operand, Packed, Sums, Tile, panels_of
from deploykit.compiler.microkernels import avx2
from deploykit.compiler.tir import dims, loops
from deploykit.compiler.tir.assembly import address, assembly
from deploykit.compiler.tir.code import Code, convert, index, load, splat
from deploykit.compiler.tir.stages import Buffer, Expr
from deploykit.frontend import transform
from deploykit.frontend.paired_weights import ALIGNMENT, CHUNK, ENTRY, UNPAIRED

# With more entries in the list, they take longer than the faster instruction saves.
_WEIGHTS_PER_ENTRY = 192


@dataclass(frozen=True)
class SaturatingTile(Tile):
    is_twin: bool = False

    def portable(self) -> Self:
        return replace(super().portable(), is_twin=True)

    @property
    def registers(self) -> int:
        return avx2.registers(self.mr, self.nr // avx2.LANES)

    def instructions(self, depth: int) -> float:
        vectors = self.nr // avx2.LANES
        return depth / 2 * (self.mr * vectors + 0.6 * vectors + 0.35 * self.mr + 0.5)

    def packed(self, weights: Tensor, groups: int) -> Packed:
        assert isinstance(weights.value, Constant | Weight)
        panels, depth = panels_of(weights, self.nr, groups), dims.ceil_div(weights.shape[0], 4) * 4
        room = depth * self.nr // _WEIGHTS_PER_ENTRY
        length = depth * self.nr + dims.ceil_div(depth, ALIGNMENT) * ALIGNMENT
        packed, lists = weights.context.emit.transform.own_step(
            transform.PACK_UNSATURATED,
            [weights.value],
            [((panels, length), "int8"), ((panels, 1 + ENTRY * room), "int32")],
            width=self.nr,
            groups=groups,
            room=room,
        )
        return Packed(packed, excess=lists)

    def accumulate(self, code: Code, initial: Sums, lhs: Operand, rhs: Operand, depth: int) -> Sums:
        assert rhs.excess is not None
        entries = code.let(load(rhs.excess.buffer, rhs.excess.start))
        multiply = self._multiply_plainly if self.is_twin else self._multiply
        sums = multiply(code, initial, lhs, rhs, depth, entries > UNPAIRED)
        with code.loop(entries) as number:
            self._add_entry(
                code, sums, lhs, rhs.excess.buffer, rhs.excess.start + 1 + number * ENTRY
            )
        starts = (range(row * self.nr, (row + 1) * self.nr, avx2.LANES) for row in range(self.mr))
        return [[code.let(load(sums, start, avx2.LANES)) for start in row] for row in starts]

    def _add_entry(
        self, code: Code, sums: Buffer, lhs: Operand, lists: Buffer, first: Expr
    ) -> None:
        """To whole vectors, since a load of one would wait long for a store to one of its lanes."""
        k, column, weight = (code.let(load(lists, first + number)) for number in range(ENTRY))
        lanes, lane = avx2.LANES, column & (avx2.LANES - 1)
        is_own = tirx.EQ(tirx.Ramp(index(0), index(1), lanes), splat(lane, lanes))
        weights = code.let(tirx.Select(is_own, splat(weight, lanes), splat(index(0), lanes)))
        for row in range(self.mr):
            value = convert(load(lhs.buffer, lhs.start + row * lhs.stride + k), "int32")
            place = row * self.nr + column - lane
            code.store(sums, place, load(sums, place, lanes) + weights * splat(value, lanes))

    def _multiply(
        self, code: Code, initial: Sums, lhs: Operand, rhs: Operand, depth: int, is_paired: Expr
    ) -> Buffer:
        sums = _aligned(code, self.mr * self.nr, "int32")
        start_alike = all(row is initial[0] for row in initial)
        _store(code, sums, initial[:1] if start_alike else initial)
        operands = {
            "inputs": address(lhs.buffer, lhs.start),
            "filters": address(rhs.buffer, rhs.start),
            "order": address(rhs.buffer, rhs.start + depth * self.nr),
            "sums": address(sums, 0),
            "scratch": address(_aligned(code, avx2.scratch_bytes(self.mr), "int8"), 0),
            "count": 0,
        }
        loop = avx2.Avx2Loop(self.mr, self.nr, depth, starting_rows=1 if start_alike else self.mr)
        with code.when(is_paired):
            assembly(code, loop.of_paired_bytes(lhs.stride), operands, avx2.CLOBBERS)
        with code.otherwise():
            assembly(code, loop.of_widened_bytes(lhs.stride), operands, avx2.CLOBBERS)
        return sums

    def _multiply_plainly(
        self, code: Code, initial: Sums, lhs: Operand, rhs: Operand, depth: int, is_paired: Expr
    ) -> Buffer:
        sums = code.array(self.mr * self.nr, "int32")

        def multiply(rows: Operand, kr: int) -> None:
            plain = BroadcastTile(replace(self.microkernel, kr=kr), self.mr, self.nr, unroll=1)
            _store(code, sums, plain.accumulate(code, initial, rows, rhs, depth))

        with code.when(is_paired):
            ordered = code.array(self.mr * depth, "uint8")
            with code.loop(self.mr) as row, code.loop(depth) as k:
                within = convert(load(rhs.buffer, rhs.start + depth * self.nr + k), "int32")
                place = lhs.start + row * lhs.stride + index(k) // CHUNK * CHUNK + within
                code.store(ordered, row * depth + k, load(lhs.buffer, place))
            multiply(Operand(ordered, 0, depth), kr=4)
        with code.otherwise():
            multiply(lhs, kr=2)
        return sums


def _aligned(code: Code, length: int, dtype: str) -> Buffer:
    """So that no vector of it spans two lines of the cache."""
    declaration, buffer = loops.scratch(length, dtype, on_stack=True, alignment=ALIGNMENT)
    code.add(declaration)
    return buffer


def _store(code: Code, buffer: Buffer, sums: Sums) -> None:
    for number, vector in enumerate(vector for row in sums for vector in row):
        code.store(buffer, number * avx2.LANES, vector)
