"""Multiplies transformed inputs by transformed filters: a tile of sums of int16, modulo 2**32.

The inputs are [chunk of channels, row, channel], the filters [step, column, `kr` channels], and the
sums [row, column].
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

from tvm import tirx

from deploykit.compiler.kernels.quantized.scalar.choice import relative_cost
from deploykit.compiler.kernels.quantized.winograd import neon_loops
from deploykit.compiler.microkernels import avx2, x86
from deploykit.compiler.microkernels.arithmetic import Arithmetic
from deploykit.compiler.microkernels.microkernel import MicroKernel
from deploykit.compiler.target import Cpu
from deploykit.compiler.tir.assembly import address, assembly
from deploykit.compiler.tir.code import (
    Code,
    Register,
    convert,
    intrinsic,
    lanes_of,
    load,
    shuffle,
    splat,
)
from deploykit.compiler.tir.stages import Buffer, Expr

Place = tuple[Buffer, Expr]
Emit = Callable[[Expr, Expr, Expr], Expr]
"""Takes a register of uint32 sums, the inputs and the filters. Gives the new sums."""
Loop = Callable[[int, int, int, bool], tuple[list[str], tuple[str, ...]]]
"""From the fields of a `Product`, its assembly and the registers which that changes."""


@dataclass(frozen=True)
class Costs:
    """In the time that it takes to update one register of sums."""

    input_load: float
    """For each row and step."""
    filter_load: float
    """For each register of a row, and step."""
    operation: float
    """An instruction of a transform."""
    direct: float
    """As many products of bytes, with their loads."""


_IN_ORDER = Costs(input_load=0.125, filter_load=0.5, operation=1, direct=1)
_OUT_OF_ORDER = Costs(input_load=0.05, filter_load=0.1, operation=0.7, direct=0.62)
_ARMV7 = Costs(input_load=0.2, filter_load=0.8, operation=1, direct=1.05)
_AVX2 = Costs(input_load=0.15, filter_load=0.15, operation=0.6, direct=0.85)
_X86 = Costs(input_load=0.2, filter_load=0.2, operation=0.6, direct=1.1)
_ARMV6 = Costs(input_load=1, filter_load=1, operation=2, direct=2)
_SCALAR = Costs(input_load=0.5, filter_load=0.5, operation=0.5, direct=0.9)
_WIDENING = Costs(input_load=1, filter_load=1, operation=1, direct=1.3)
_OUT_OF_ORDER_CORES = ("cortex-a57", "cortex-a72", "cortex-a73")


@dataclass(frozen=True)
class Multiplier:
    """How a CPU multiplies int16."""

    arithmetic: Arithmetic
    kr: int
    chunk: int
    """The int16 in a register."""
    shapes: tuple[tuple[int, int], ...]
    """For each number of registers in a row of the tile, the most rows."""
    costs: Costs
    emit: Emit | None = field(default=None, repr=False)
    loop: Loop | None = field(default=None, repr=False)

    def portable(self) -> Self:
        plain = Arithmetic(self.arithmetic.lanes, self.arithmetic.registers_per_load)
        return replace(self, arithmetic=plain, emit=None, loop=None)

    def multiply_add(self, sums: Expr, inputs: Expr, filters: Expr) -> Expr:
        if self.emit:
            return self.emit(sums, inputs, filters)
        for k in range(self.kr):
            lanes = range(k, self.arithmetic.lanes * self.kr, self.kr)
            left, right = (convert(shuffle([side], lanes), "int32") for side in (inputs, filters))
            sums += convert(left * right, "uint32")
        return sums


@functools.cache
def multiplier_for(cpu: Cpu, direct: MicroKernel) -> Multiplier | None:
    """None where the `direct` micro-kernel multiplies bytes too fast for any gain."""
    arithmetic, lanes = direct.arithmetic, direct.arithmetic.lanes
    registers = direct.registers or cpu.registers
    if direct.feature == "neon":
        loop = neon_loops.loop_for(cpu)
        costs = _ARMV7 if isinstance(loop, neon_loops.Armv7Loop) else _IN_ORDER
        if cpu.core in _OUT_OF_ORDER_CORES:
            costs = _OUT_OF_ORDER
        return Multiplier(arithmetic, 1, 8, loop.shapes, costs, loop=loop.text)
    if direct.feature == "avx2":
        shapes = _shapes(avx2.REGISTERS - 2)
        return Multiplier(arithmetic, 2, avx2.CHUNK, shapes, _AVX2, loop=_avx2_loop)
    if direct.emit is x86.pmaddwd:
        shapes = _shapes(cpu.registers - 2)
        return Multiplier(arithmetic, 2, min(16, 2 * lanes), shapes, _X86, emit=_pmaddwd)
    if direct.feature == "v6":
        return Multiplier(arithmetic, 2, 2, _shapes(registers), _ARMV6, emit=_smlad)
    if lanes == 1:
        # That cost is of the products alone, which are about half of such a method's time.
        costs = replace(_SCALAR, direct=_SCALAR.direct * min(1, 1.9 * relative_cost(cpu, direct)))
        return Multiplier(arithmetic, 1, 1, _shapes(registers), costs)
    if direct.kr == 1:
        return Multiplier(arithmetic, 1, lanes, _shapes(registers - 2), _WIDENING)
    return None


def _shapes(registers: int) -> tuple[tuple[int, int], ...]:
    """Beside the sums, registers hold a row of filters."""
    return tuple(
        (vectors, min(8, registers // vectors - 1))
        for vectors in range(1, min(4, registers // 2) + 1)
    )


def _avx2_loop(
    mr: int, nr: int, depth: int, accumulates: bool
) -> tuple[list[str], tuple[str, ...]]:
    return avx2.Avx2Loop(mr, nr, depth, mr if accumulates else 0).of_words(), avx2.CLOBBERS


def _pmaddwd(sums: Expr, inputs: Expr, filters: Expr) -> Expr:
    zeros = tirx.const(0, "int32")
    return sums + convert(x86.pmaddwd(splat(zeros, lanes_of(sums)), inputs, filters), "uint32")


def _smlad(total: Expr, inputs: Expr, filters: Expr) -> Expr:
    words = (tirx.reinterpret("int32", side) for side in (inputs, filters))
    return intrinsic("uint32", "arm.smlad", *words, total)


@dataclass(frozen=True)
class Product:
    multiplier: Multiplier
    mr: int
    nr: int
    depth: int
    """A whole number of chunks."""
    accumulates: bool
    """Whether it adds to the sums that are there."""

    @functools.cached_property
    def cost(self) -> float:
        each, vectors = self.multiplier, self.nr // self.multiplier.arithmetic.lanes
        loads = self.mr * each.costs.input_load + vectors * each.costs.filter_load
        # A few sums in flight hide the latency of each.
        step = max(self.mr * vectors, 4) + loads
        ends = 25 + self.mr * vectors * (0.5 + 2 * self.accumulates)
        return self.depth / each.kr * step + ends * each.costs.operation

    def write(self, code: Code, inputs: Place, filters: Place, sums: Place) -> None:
        loop = self.multiplier.loop
        if loop is None:
            self._write_plainly(code, inputs, filters, sums)
            return
        places = {"inputs": inputs, "filters": filters, "sums": sums}
        operands = {name: address(*place) for name, place in places.items()}
        lines, clobbers = loop(self.mr, self.nr, self.depth, self.accumulates)
        assembly(code, lines, {**operands, "count": 0}, clobbers)

    def _write_plainly(self, code: Code, inputs: Place, filters: Place, sums: Place) -> None:
        multiplier = self.multiplier
        lanes, kr, chunk = multiplier.arithmetic.lanes, multiplier.kr, multiplier.chunk
        starts = range(0, self.mr * self.nr, lanes)
        zeros = splat(tirx.const(0, "uint32"), lanes)
        tile = {
            start: Register(code, _load(sums, start, lanes) if self.accumulates else zeros)
            for start in starts
        }
        with code.loop(self.depth // chunk) as number, code.loop(chunk // kr) as step:
            first = (number * chunk + step * kr) * self.nr
            columns = {
                column: code.let(_load(filters, first + column * kr, lanes * kr))
                for column in range(0, self.nr, lanes)
            }
            for row in range(self.mr):
                values = _load(inputs, (number * self.mr + row) * chunk + step * kr, kr)
                if lanes > 1:
                    values = multiplier.arithmetic.repeated(code, values, 0, kr, lanes)
                values = code.let(values)
                for column, weights in columns.items():
                    register = tile[row * self.nr + column]
                    register.set(multiplier.multiply_add(register.value, values, weights))
        for start, register in tile.items():
            code.store(sums[0], sums[1] + start, register.value)


def _load(place: Place, offset: Expr, lanes: int) -> Expr:
    return load(place[0], place[1] + offset, lanes)
