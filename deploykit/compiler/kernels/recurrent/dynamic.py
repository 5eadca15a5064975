"""An LSTM whose weights are bytes, and which quantizes its state to bytes at each step.

With h and w the bytes, and zh and zw their zero points:
sum((h - zh) * (w - zw)) = sum(h * w) - zh * sum(w - zw) - zw * sum(h).
"""

import functools
from dataclasses import dataclass, replace
from typing import Self

from tvm import tirx

from deploykit.compiler.kernels.quantized.tiles.broadcast import BroadcastTile
from deploykit.compiler.kernels.quantized.tiles.tile import Operand
from deploykit.compiler.kernels.recurrent.cell import Step
from deploykit.compiler.kernels.recurrent.layer import Buffers, RecurrentLayer
from deploykit.compiler.microkernels.microkernel import MicroKernel
from deploykit.compiler.microkernels.table import MICROKERNELS
from deploykit.compiler.target import Cpu
from deploykit.compiler.tir import dims, loops, scalars
from deploykit.compiler.tir.code import Code, splat
from deploykit.compiler.tir.loops import load, sequence, store
from deploykit.compiler.tir.stages import Buffer, Expr

_VECTORS = 4


def tile_for_one_row(microkernels: list[MicroKernel]) -> BroadcastTile:
    """Of the best micro-kernel that takes one row, and weights with nothing listed beside them."""
    rows = [*microkernels, MICROKERNELS[-1]]
    kernel = next(row for row in rows if row.mr == 1 and row.tile != "saturating")
    if kernel.tile == "pairs":
        # Its loop exists only as a whole layer's assembly. SMLAL takes the bytes widened.
        widening = kernel.arithmetic.multiply_add
        kernel = replace(kernel, kr=1, operands="int16", emit=widening, tile="broadcast")
    return BroadcastTile(kernel, 1, _VECTORS * kernel.nr).for_one_row()


@dataclass(frozen=True)
class DynamicLayer(RecurrentLayer):
    """One direction. The sequences advance together, because their states share a scale.

    `weights` are int8, as [panel, size / kr, nr, kr]. For each column there are also `scales`,
    `zero_points`, and `weight_sums`: those of the weights less their zero point.
    """

    tile: BroadcastTile

    def portable(self) -> Self:
        return replace(self, tile=self.tile.portable())

    def loops_over(self, buffers: Buffers, cpu: Cpu) -> loops.Stmt:
        (cell,), lasts = self.cells, buffers.last_states
        declaration, span = loops.scratch(2, "float32")

        def begin(index: list[Expr]) -> loops.Stmt:
            return sequence(
                store(last, [0, *index], buffers.initial(number, 0, *index))
                for number, last in enumerate(lasts)
            )

        def measure(i: Expr, row: Expr) -> loops.Stmt:
            def widen(j: Expr) -> loops.Stmt:
                value = load(lasts[0], 0, row, j)
                low = store(span, [0], scalars.minimum(load(span, 0), value))
                return sequence([low, store(span, [1], scalars.maximum(load(span, 1), value))])

            # A sequence counts until the step after its last.
            return loops.when(i <= buffers.length(row), loops.loop(cell.size, widen))

        def one_step(i: Expr) -> loops.Stmt:
            return sequence(
                [
                    *(store(span, [end], _number(0)) for end in (0, 1)),
                    loops.loop(buffers.batch, lambda row: measure(i, row)),
                    loops.loop(buffers.batch, lambda row: self._advance(buffers, span, i, row)),
                ]
            )

        starts = loops.nest([buffers.batch, cell.size], begin)
        return sequence([declaration, starts, loops.loop(buffers.steps, one_step)])

    def _advance(self, buffers: Buffers, span: Buffer, i: Expr, row: Expr) -> loops.Stmt:
        """`span` has the least and the largest element of all states, with 0 between them."""
        (cell,), inputs, length = self.cells, buffers.inputs, buffers.length(row)
        time = length - 1 - i if cell.is_backwards else i
        declarations, (shares, *states) = zip(
            *(loops.scratch(n, "float32") for n in (cell.width, cell.size, cell.size)), strict=True
        )
        peepholes = inputs.get("peepholes")
        step = Step(
            cell,
            rows=1,
            lanes=self.lanes,
            states=states,
            multiply=lambda _, source: self._product(buffers, source, span, shares),
            given=lambda _, column: load(inputs["given"], time, row, column),
            recalled=lambda _, column: load(shares, column),
            peephole=None if peepholes is None else functools.partial(load, peepholes, 0),
        )

        def copy_in(state: Buffer, last: Buffer) -> loops.Stmt:
            return step.fill(state, lambda _, j: load(last, 0, row, j))

        def copy_out(state: Buffer, target: Buffer, *outer: Expr) -> loops.Stmt:
            return step.each(lambda _, j: store(target, [*outer, 0, row, j], load(state, j)))

        work = [
            *declarations,
            *map(copy_in, states, buffers.last_states),
            step.advance(),
            *map(copy_out, states, buffers.last_states),
            copy_out(states[0], buffers.outputs, time),
        ]
        blank = step.each(lambda _, j: store(buffers.outputs, [i, 0, row, j], _number(0)))
        return loops.when(i < length, sequence(work), blank)

    def _product(self, buffers: Buffers, state: Buffer, span: Buffer, shares: Buffer) -> loops.Stmt:
        """Quantizes the state, and puts its product with the weights into `shares`, as floats."""
        (cell,), inputs, tile, code = self.cells, buffers.inputs, self.tile, Code()
        kernel, (panels, groups, *_) = tile.microkernel, map(dims.plain, inputs["weights"].shape)
        depth = groups * kernel.kr
        dtype = (kernel.lhs or "int8") if kernel.operands == "int8" else kernel.operands
        shift = 128 if dtype == "int8" else 0

        low, high = load(span, 0), load(span, 1)
        is_flat = scalars.equal(high, low)
        scale = code.let(tirx.Select(is_flat, _number(1), (high - low) / _number(255)))
        zero = code.let(tirx.nearbyint(_within_byte(scalars.negative(low) / scale)))
        codes, total = code.array(depth, dtype), code.array(1, "int32")

        def quantize(j: Expr, _: Expr) -> loops.Stmt:
            steps = _within_byte(tirx.nearbyint(load(state, j) / scale) + zero)
            return store(codes, [j], (steps.astype("int32") - shift).astype(dtype))

        code.add(loops.in_vectors(cell.size, self.lanes, quantize))
        for padding in range(cell.size, depth):
            code.store(codes, padding, tirx.const(0, dtype))
        code.store(total, 0, tirx.const(0, "int32"))
        with code.loop(cell.size) as j:
            code.store(total, 0, load(total, 0) + load(codes, j).astype("int32"))

        sums = code.array(panels * tile.nr, "int32")
        with code.loop(panels) as panel:
            zeros = [splat(tirx.const(0, "int32"), kernel.nr)] * (tile.nr // kernel.nr)
            weights = Operand(inputs["weights"], panel * (depth * tile.nr))
            (vectors,) = tile.accumulate(code, [zeros], Operand(codes, 0), weights, depth)
            for number, vector in enumerate(vectors):
                code.store(sums, panel * tile.nr + number * kernel.nr, vector)

        def rescale(j: Expr, _: Expr) -> loops.Stmt:
            centred = load(sums, j) - load(inputs["zero_points"], j) * load(total, 0)
            centred -= (zero.astype("int32") - shift) * load(inputs["weight_sums"], j)
            return store(
                shares, [j], centred.astype("float32") * (scale * load(inputs["scales"], j))
            )

        code.add(loops.in_vectors(cell.width, self.lanes, rescale))
        return code.finish()


def _number(value: float) -> Expr:
    return tirx.const(value, "float32")


def _within_byte(x: Expr) -> Expr:
    return scalars.minimum(scalars.maximum(x, _number(0)), _number(255))
