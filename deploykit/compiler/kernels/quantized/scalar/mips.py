"""Loops for MIPS32, whose MADD adds a product to a 64-bit accumulator in every cycle.

They are assembly because LLVM moves an accumulator out and in again between its uses.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from deploykit.compiler.kernels.quantized.scalar.fields import Chunk, Fields
from deploykit.compiler.kernels.quantized.scalar.method import (
    Block,
    Method,
    RowSums,
)
from deploykit.compiler.kernels.quantized.tiles.tile import Operand
from deploykit.compiler.tir import dims
from deploykit.compiler.tir.assembly import address, assembly
from deploykit.compiler.tir.code import Code, index
from deploykit.compiler.tir.stages import Buffer, Expr

# The arguments, and two temporaries. The first of those starts as one more argument.
_LHS, _SUMS, _END, _T0, _T1 = "$4", "$5", "$6", "$7", "$2"
_FRAME = "$30"
FREE = ("$3", *(f"${number}" for number in range(8, 26)), "$31", "$1", _FRAME)
_LINE_BYTES = 32
# Far enough to outlast a miss, at a byte in every two cycles.
_PREFETCH_BYTES = 128
_DSP_STEPS = 8
_UNROLLED_COLUMNS = 4


def _run(code: Code, lines: Sequence[str], arguments: Sequence[Expr], used: int) -> None:
    """`used` is how many of the free registers the lines take. They fill their own delay slots."""
    clobbers = [_T1, *FREE[:used], "hi", "lo"]
    if _FRAME in clobbers:
        # LLVM does not save a frame pointer that it is told is changed.
        clobbers.remove(_FRAME)
        saving = ["addiu $sp, $sp, -8", f"sw {_FRAME}, 0($sp)"]
        lines = [*saving, *lines, f"lw {_FRAME}, 0($sp)", "addiu $sp, $sp, 8"]
    inputs = dict(zip((_LHS, _SUMS, _END, _T0), arguments, strict=True))
    assembly(code, [".set noreorder", ".set noat", *lines], {}, clobbers, inputs)


def _step(register: str, distance: int, spare: str) -> list[str]:
    if -(2**15) <= distance < 2**15:
        return [f"addiu {register}, {register}, {distance}"]
    return [f"li {spare}, {distance}", f"addu {register}, {register}, {spare}"]


@dataclass(frozen=True)
class InAccumulator(Fields):
    """Two columns. The upper weight and its sign must fit 32 bits."""

    is_big_endian: bool

    fields, bits = 2, 23

    @classmethod
    def instructions(cls, words: int, steps: int) -> float:
        return 2 * steps + 11

    def add_chunk(self, code: Code, block: Block, chunk: Chunk, packed: Buffer) -> None:
        rows, held, temporaries = chunk.rows, FREE[: chunk.steps], (_T0, _T1)
        low, high = (4, 0) if self.is_big_endian else (0, 4)
        byte = "lb" if str(rows.buffer.dtype) == "int8" else "lbu"
        ahead = range(2 * chunk.steps, 4 * chunk.steps + _LINE_BYTES, _LINE_BYTES)
        lines = [f"pref 0, {distance}({_T0})" for distance in ahead]
        for k, weights in enumerate(held):
            lines += [f"lb {weights}, {2 * k + 1}({_T0})", f"lb {_T1}, {2 * k}({_T0})"]
            lines += [f"sll {weights}, {weights}, {self.bits}", f"addu {weights}, {weights}, {_T1}"]
        spare = FREE[chunk.steps : chunk.steps + 2]
        if chunk.offset is None:
            lines.append("1:")
            lines += [f"lw {_T0}, {low}({_SUMS})", f"lw {_T1}, {high}({_SUMS})"]
            lines += [f"mtlo {_T0}", f"mthi {_T1}"]
        elif len(spare) == 2:
            lines += [f"li {spare[0]}, {chunk.offset}", f"li {spare[1]}, 1"]
            lines += ["1:", f"mult {spare[0]}, {spare[1]}"]
        else:
            lines += ["1:", f"li {_T0}, {chunk.offset}", f"mtlo {_T0}", "mthi $0"]
        # Each load is one step ahead of its use.
        lines.append(f"{byte} {_T0}, 0({_LHS})")
        for k, weights in enumerate(held):
            if k + 1 < chunk.steps:
                lines.append(f"{byte} {temporaries[(k + 1) % 2]}, {k + 1}({_LHS})")
            lines.append(f"madd {temporaries[k % 2]}, {weights}")
        lines += [*_step(_LHS, rows.stride, _T0), f"mflo {_T0}", f"mfhi {_T1}"]
        lines += [f"addiu {_SUMS}, {_SUMS}, 8", f"sw {_T0}, {low - 8}({_SUMS})"]
        lines += [f"bne {_SUMS}, {_END}, 1b", f"sw {_T1}, {high - 8}({_SUMS})"]
        arguments = [
            address(rows.buffer, rows.start),
            address(packed, 0),
            address(packed, block.count),
            address(chunk.weights.buffer, chunk.weights.start),
        ]
        _run(code, lines, arguments, chunk.steps + 2)


class DotsInAccumulator(Method):
    """For few rows: a step's activations stay in registers while the columns pass by.

    The outer bytes of a word of weights, times those of a word of activations in the other order,
    have the sum of two products at bit 24. A rotation brings the inner bytes there.
    """

    reads_words = True

    def multiply(self, code: Code, block: Block, panel: Operand) -> RowSums:
        kr, rows = self.microkernel.kr, block.rows
        sums = code.array(block.most * self.nr, "uint32")

        def add(row: Expr, step: Expr, is_first: bool) -> None:
            arguments = [
                address(panel.buffer, panel.start + step * (kr * self.nr)),
                address(sums, row * self.nr),
                address(sums, (row + 1) * self.nr),
                address(rows.buffer, rows.start + row * rows.stride + step * kr),
            ]
            _run(code, self._lines(is_first), arguments, kr // 2 + 2)

        with code.loop(block.rolled(block.count)) as row:
            add(row, 0, is_first=True)
            if block.depth > kr:
                with code.loop(block.rolled(block.depth // kr - 1)) as step:
                    add(row, step + 1, is_first=False)
        return self.stored_sums(sums)

    def _lines(self, is_first: bool) -> list[str]:
        kr, weights = self.microkernel.kr, _LHS
        mask, inner, *held = FREE
        words = [(4 * i, held[2 * i], held[2 * i + 1]) for i in range(kr // 4)]
        lines = [f"li {mask}, 0xff0000ff"]
        for place, outers, inners in words:
            lines += [f"lw {_T1}, {place}({_T0})", f"wsbh {inners}, {_T1}"]
            lines += [f"rotr {outers}, {inners}, 16", f"and {inners}, {inners}, {mask}"]
            lines += [f"and {outers}, {outers}, {mask}"]
        lines.append("1:")
        columns = math.gcd(self.nr, _UNROLLED_COLUMNS)
        for column in range(columns):
            first = column * kr
            lines.append(f"lw {_T0}, {first}({weights})")
            ahead = range(_PREFETCH_BYTES + first, _PREFETCH_BYTES + first + kr, _LINE_BYTES)
            lines += [f"pref 0, {distance}({weights})" for distance in ahead]
            for place, outers, inners in words:
                lines += [f"rotr {inner}, {_T0}, 16", f"and {_T1}, {_T0}, {mask}"]
                if place + 4 < kr:
                    lines.append(f"lw {_T0}, {first + place + 4}({weights})")
                lines += [f"{'maddu' if place else 'multu'} {_T1}, {outers}"]
                lines += [f"and {inner}, {inner}, {mask}", f"maddu {inner}, {inners}"]
            total = f"{4 * column}({_SUMS})"
            lines += [f"mflo {_T1}", f"mfhi {inner}", f"srl {_T1}, {_T1}, 24"]
            if is_first:
                lines.append(f"ins {_T1}, {inner}, 8, 16")
            else:
                lines += [f"lw {_T0}, {total}", f"ins {_T1}, {inner}, 8, 16"]
                lines.append(f"addu {_T1}, {_T1}, {_T0}")
            lines.append(f"sw {_T1}, {total}")
        lines += [f"addiu {_SUMS}, {_SUMS}, {4 * columns}", f"bne {_SUMS}, {_END}, 1b"]
        return [*lines, f"addiu {weights}, {weights}, {columns * kr}"]


class DspDots(Method):
    """The DSP extension's DPAU adds two products of unsigned bytes to one of four accumulators.

    LLVM is not told of the extension, so it uses only the first of those.
    """

    reads_words = True

    def multiply(self, code: Code, block: Block, panel: Operand) -> RowSums:
        rows = block.rows
        sums = code.array(block.most * self.nr, "uint32")
        tiles = (block.count + (self.mr - 1)) // self.mr
        arguments = [
            address(rows.buffer, rows.start),
            address(sums, 0),
            address(sums, tiles * (self.mr * self.nr)),
            address(panel.buffer, panel.start),
        ]
        lines = self._lines(block.depth // 4, rows.stride)
        _run(code, [".set dsp", *lines], arguments, 3 + self.mr + self.nr)
        return self.stored_sums(sums)

    def _lines(self, steps: int, stride: int) -> list[str]:
        weights, second, last, *operands = FREE
        loaded = operands[: self.mr + self.nr]
        pairs = [(row, self.mr + column) for row in range(self.mr) for column in range(self.nr)]
        # The second row has a pointer of its own only if an offset cannot reach it.
        is_far = self.mr > 1 and stride + 4 * _DSP_STEPS * 2 >= 2**15
        rows = [(_LHS, 0), (second, 0) if is_far else (_LHS, stride)][: self.mr]

        def multiply(count: int) -> list[str]:
            ahead = range(0, 4 * self.nr * count, _LINE_BYTES)
            text = [f"pref 0, {_PREFETCH_BYTES * self.nr // 2 + i}({weights})" for i in ahead]
            for step in range(count):
                places = [(base, offset + 4 * step) for base, offset in rows]
                places += [(weights, 4 * (step * self.nr + column)) for column in range(self.nr)]
                for register, (base, offset) in zip(loaded, places, strict=True):
                    text.append(f"lw {register}, {offset}({base})")
                for side in "lr":
                    for number, (row, column) in enumerate(pairs):
                        text.append(f"dpau.h.qb{side} $ac{number}, {loaded[row]}, {loaded[column]}")
            return text

        iterations = steps // _DSP_STEPS if steps > 2 * _DSP_STEPS else 0
        covered = 4 * _DSP_STEPS * iterations
        lines = ["1:", f"move {weights}, {_T0}", *(f"mtlo $0, $ac{n}" for n in range(len(pairs)))]
        if is_far:
            lines += [f"li {second}, {stride}", f"addu {second}, {second}, {_LHS}"]
        if iterations:
            lines += [f"li {last}, {covered}", f"addu {last}, {last}, {_LHS}"]
            lines += ["2:", *multiply(_DSP_STEPS)]
            lines += [f"addiu {base}, {base}, {4 * _DSP_STEPS}" for base in dict(rows)]
            lines += [f"bne {_LHS}, {last}, 2b"]
            lines += [f"addiu {weights}, {weights}, {4 * self.nr * _DSP_STEPS}"]
        lines += multiply(steps - iterations * _DSP_STEPS)
        results = operands[: len(pairs)]
        lines += [f"mflo {register}, $ac{number}" for number, register in enumerate(results)]
        lines += [*_step(_LHS, self.mr * stride - covered, _T1), f"addiu {_SUMS}, {_SUMS}, 16"]
        *stores, delayed = (f"sw {each}, {4 * i - 16}({_SUMS})" for i, each in enumerate(results))
        return [*lines, *stores, f"bne {_SUMS}, {_END}, 1b", delayed]

    def sum_of_row(self, code: Code, row: Operand, depth: int) -> Expr:
        """What pads the row to whole words is zero."""
        words = dims.ceil_div(depth, 4)
        count = next(n for n in (4, 3, 2, 1) if words % n == 0)
        loaded = FREE[1 : 1 + count]
        lines = [".set noreorder", ".set dsp", "1:"]
        lines += [f"lw {register}, {4 * i}(%[row])" for i, register in enumerate(loaded)]
        lines += [f"addiu %[row], %[row], {4 * count}"]
        lines += [f"raddu.w.qb {register}, {register}" for register in loaded]
        *additions, delayed = (f"addu {_T1}, {_T1}, {register}" for register in loaded)
        lines += [*additions, "bne %[row], %[end], 1b", delayed]
        bounds = {
            "row": address(row.buffer, row.start),
            "end": address(row.buffer, row.start + 4 * words),
        }
        return assembly(code, lines, bounds, loaded, {_T1: index(0)}, {_T1: "int32"})[0]


class DspDotsOfTwoRows(DspDots):
    mr = 2
