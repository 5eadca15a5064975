"""Rounds rows of floats to int8, with a scale for each block."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
from tvm import tirx

from deploykit.compiler.kernels.family import Routine, Work
from deploykit.compiler.target import Cpu
from deploykit.compiler.tir import dims, loops
from deploykit.compiler.tir.code import (
    Code,
    Register,
    convert,
    filled,
    index,
    joined,
    lanes_of,
    load,
    splat,
    split,
    vector_type,
)
from deploykit.compiler.tir.stages import Buffer, Expr
from deploykit.frontend.low_bit import LARGEST_STEP, LEAST_MAGNITUDE, ROUNDER

_OPERATIONS = 6
_ROWS_PER_TASK = 8


def _bits_of(number: float) -> int:
    return int(np.float32(number).view(np.int32))


BIAS = _bits_of(ROUNDER)
"""With a small integer added, these are the bits of ROUNDER plus that integer."""


@dataclass(frozen=True)
class BlockRounding(Routine):
    """From [row, depth] to the integers, and for each chunk its block's scale and its offset."""

    name: ClassVar[str] = "block rounding"
    block: int
    chunk: int
    middle: int
    """An offset is BIAS, less this times the sum of the chunk's integers."""

    def write(self, buffers: Sequence[Buffer], cpu: Cpu) -> loops.Stmt:
        rows, depth = map(dims.plain, buffers[0].shape)
        blocks, lanes = depth // self.block, cpu.lanes("float32")

        def task(place: list[Expr]) -> loops.Stmt:
            code = Code()
            first = code.let(index(place[0]) * _ROWS_PER_TASK)
            count = tirx.min(index(rows) - first, index(_ROWS_PER_TASK))
            with code.loop(code.let(count * blocks)) as number:
                self._block(code, buffers, code.let(first * blocks + number), lanes)
            return code.finish()

        tasks = dims.ceil_div(rows, _ROWS_PER_TASK)
        return loops.tasks([tasks], dims.plain(rows * depth * _OPERATIONS), task)

    def work(self, buffers: Sequence[Buffer]) -> Work:
        return _OPERATIONS, [dims.plain(extent) for extent in buffers[0].shape]

    def portable(self) -> Self:
        return self

    def _block(self, code: Code, buffers: Sequence[Buffer], number: Expr, lanes: int) -> None:
        source, integers, scales, offsets = buffers
        largest = self._largest_bits(code, source, number * self.block, lanes)
        magnitude = code.let(tirx.reinterpret("float32", largest) + LEAST_MAGNITUDE)
        steps = tirx.const(LARGEST_STEP, "float32")
        factor = code.let(splat(steps / magnitude, lanes))
        # Integers cannot hold a NaN or an infinity, so the scale passes it on.
        is_finite = largest < _bits_of(np.inf)
        scale = code.let(tirx.Select(is_finite, magnitude / steps, tirx.const(np.nan, "float32")))
        chunks, width = self.block // self.chunk, min(self.chunk, 4 * lanes if lanes > 1 else 1)
        with code.loop(chunks) as within:
            chunk = code.let(number * chunks + within)
            total = Register(code, splat(index(0), lanes))
            with code.loop(self.chunk // width) as part:
                start = chunk * self.chunk + part * width
                values = (load(source, start + k, lanes) for k in range(0, width, lanes))
                rounded = [code.let(_nearest(value * factor)) for value in values]
                total.set(functools.reduce(operator.add, rounded, total.value))
                whole = joined(rounded) if lanes > 1 else rounded[0]
                code.store(integers, start, convert(whole, str(integers.dtype)))
            code.store(scales, chunk, scale)
            offset = _across(code, operator.add, total.value) * -self.middle
            code.store(offsets, chunk, tirx.Select(is_finite, offset, index(0)) + BIAS)

    def _largest_bits(self, code: Code, source: Buffer, start: Expr, lanes: int) -> Expr:
        """Magnitudes compare as their bits do, which needs no FPU, and puts a NaN above all."""
        largest = Register(code, splat(index(0), lanes))
        with code.loop(self.block // lanes) as part:
            bits = _as_integers(load(source, start + part * lanes, lanes))
            largest.set(tirx.Max(largest.value, bits & filled(2**31 - 1, bits)))
        return _across(code, tirx.Max, largest.value)


def _as_integers(values: Expr) -> Expr:
    return tirx.reinterpret(vector_type("int32", lanes_of(values)), values)


def _nearest(products: Expr) -> Expr:
    """The bound keeps LLVM from fusing the multiply with the add, so all CPUs round alike."""
    bits = _as_integers(products)
    bounded = tirx.reinterpret(
        str(products.ty), tirx.Min(bits, filled(_bits_of(LARGEST_STEP), bits))
    )
    return _as_integers(bounded + filled(ROUNDER, bounded)) - filled(BIAS, bits)


def _across(code: Code, combine: Callable[[Expr, Expr], Expr], vector: Expr) -> Expr:
    while (lanes := lanes_of(vector)) > 1:
        vector = code.let(combine(*split(vector, lanes // 2)))
    return vector
