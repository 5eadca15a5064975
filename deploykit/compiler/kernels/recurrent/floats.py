"""A recurrent layer of floats. Each step's product is a row of the GEMM's register tiles."""

import functools
from dataclasses import dataclass, replace
from typing import Self

from tvm import tirx

from deploykit.compiler.kernels.gemm.instructions import instructions_for
from deploykit.compiler.kernels.gemm.pipelined import PipelinedLoop
from deploykit.compiler.kernels.gemm.register_tile import RegisterTile
from deploykit.compiler.kernels.recurrent.cell import Step
from deploykit.compiler.kernels.recurrent.layer import Buffers, RecurrentLayer
from deploykit.compiler.target import Cpu
from deploykit.compiler.tir import dims, loops
from deploykit.compiler.tir.loops import load, sequence, store
from deploykit.compiler.tir.stages import Buffer, Expr

WEIGHTS = ("weights", "late_weights")
"""The operand for each of a cell's products: [panel, size, nr], one direction after the other."""


@dataclass(frozen=True)
class FloatLayer(RecurrentLayer):
    mr: int
    """How many sequences advance together. With `lengths`, it is 1."""
    in_assembly: bool

    def portable(self) -> Self:
        return replace(self, in_assembly=False)

    def loops_over(self, buffers: Buffers, cpu: Cpu) -> loops.Stmt:
        def task(index: list[Expr]) -> loops.Stmt:
            way, tile = index
            first = tile * self.mr
            if not dims.is_value(dims.plain(buffers.batch % self.mr), 0):
                # The last tile overlaps its neighbour, and stores the same values again.
                first = tirx.min(first, buffers.batch - self.mr)
            ways = [self._sequences(buffers, cpu, n, first) for n in range(len(self.cells))]
            return loops.when(way < 1, *ways) if ways[1:] else ways[0]

        cell, tiles = self.cells[0], dims.ceil_div(buffers.batch, self.mr)
        work = dims.product([buffers.steps, buffers.batch, cell.width, cell.size])
        if len(self.cells) == 1 and dims.is_value(tiles, 1):
            work = 0
        return loops.tasks([len(self.cells), tiles], work, task)

    def _sequences(self, buffers: Buffers, cpu: Cpu, way: int, first: Expr) -> loops.Stmt:
        """All the steps of `mr` sequences, in one direction."""
        cell, inputs, dtype = self.cells[way], buffers.inputs, buffers.outputs.dtype
        # A product's last register may run past its columns.
        stride = cell.width + self.lanes
        sizes = [stride] + [cell.size] * cell.state_count
        declarations, (sums, *states) = zip(
            *(loops.scratch(self.mr * size, dtype) for size in sizes), strict=True
        )

        def multiply(number: int, source: Buffer) -> loops.Stmt:
            weights = inputs[WEIGHTS[number]]
            return self._product(cpu, source, weights, way, cell.products[number], sums, stride)

        def recalled(row: Expr, column: Expr) -> Expr:
            total = load(sums, row * stride + column)
            return total + load(inputs["bias"], way, column) if "bias" in inputs else total

        def step_at(time: Expr) -> Step:
            def given(row: Expr, column: Expr) -> Expr:
                return load(inputs["given"], time, first + row, way * cell.width + column)

            peepholes = inputs.get("peepholes")
            peephole = None if peepholes is None else functools.partial(load, peepholes, way)
            return Step(cell, self.mr, self.lanes, states, multiply, given, recalled, peephole)

        step, length = step_at(0), buffers.length(first)

        def copy_out(state: Buffer, target: Buffer, *outer: Expr) -> loops.Stmt:
            held = step.read(state)
            return step.each(lambda r, j: store(target, [*outer, way, first + r, j], held(r, j)))

        def copy_in(number: int) -> loops.Stmt:
            return step.fill(
                states[number], lambda row, j: buffers.initial(number, way, first + row, j)
            )

        def advance(i: Expr) -> loops.Stmt:
            time = length - 1 - i if cell.is_backwards else i
            return sequence([step_at(time).advance(), copy_out(states[0], buffers.outputs, time)])

        def blank(i: Expr) -> loops.Stmt:
            zero = tirx.const(0, dtype)
            return step.each(lambda _, j: store(buffers.outputs, [length + i, way, first, j], zero))

        body = [*declarations, *map(copy_in, range(len(states))), loops.loop(length, advance)]
        if "lengths" in inputs:
            body.append(loops.loop(buffers.steps - length, blank))
        return sequence([*body, *map(copy_out, states, buffers.last_states)])

    def _product(
        self,
        cpu: Cpu,
        source: Buffer,
        weights: Buffer,
        way: int,
        columns: range,
        sums: Buffer,
        stride: int,
    ) -> loops.Stmt:
        """Puts `source @ weights` into those columns of `sums`."""
        all_panels, size, nr = map(dims.plain, weights.shape)
        dtype, first_panel = str(sums.dtype), way * all_panels // len(self.cells)
        instructions = instructions_for(cpu, dtype) if self.in_assembly else None

        def panel(number: Expr, width: int) -> loops.Stmt:
            tile = RegisterTile(self.mr, width, self.lanes, dtype, cpu.unrolling, cpu.word_bits)
            weight = functools.partial(load, weights, first_panel + number)

            def add(registers: Buffer, k: Expr) -> loops.Stmt:
                held = tile.read(registers)
                return tile.fill(
                    registers, lambda r, j: held(r, j) + load(source, r * size + k) * weight(k, j)
                )

            def sum_into(registers: Buffer) -> loops.Stmt:
                vectors = width // self.lanes
                if not (instructions and instructions.fits(self.mr, vectors)):
                    zero = tirx.const(0, dtype)
                    return tile.accumulate(registers, zero, [size], lambda k: add(registers, *k))
                streams = 4 * size * len(columns) > cpu.l1_bytes // 2
                loop = PipelinedLoop(instructions, self.mr, vectors, nr, size, (), streams)
                rows = [load(source, row * size) for row in range(self.mr)]
                return loop.sum_into(registers, rows, weight(0, 0), dims.as_expr(0))

            def end(registers: Buffer) -> loops.Stmt:
                def copy(row: int, column: int) -> loops.Stmt:
                    place = row * stride + columns.start + number * nr + column
                    held = tile.read(registers)
                    return loops.vector(
                        self.lanes, lambda j: store(sums, [place + j], held(row, column + j))
                    )

                return sequence(copy(*slot) for slot in tile.slots)

            return tile.held(sum_into, end)

        whole, rest = divmod(len(columns), nr)
        parts = [loops.loop(whole, lambda number: panel(number, nr))] if whole else []
        if rest:
            parts.append(panel(dims.as_expr(whole), dims.ceil_div(rest, self.lanes) * self.lanes))
        return sequence(parts)
