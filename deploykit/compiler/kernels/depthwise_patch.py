"""A patch of a depthwise convolution's outputs, for one vector of channels, in assembly.

Its sums stay in registers while each input under it is read once.
"""

import functools
import heapq
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tvm import tirx

from deploykit.compiler.kernels.gemm.instructions import VECTOR_BYTES, Instructions, Load
from deploykit.compiler.kernels.gemm.interleaving import interleaved
from deploykit.compiler.tir import loops
from deploykit.compiler.tir.assembly import assembly
from deploykit.compiler.tir.code import Code
from deploykit.compiler.tir.stages import Buffer, Expr

_WEIGHTS_AHEAD = 512
_INPUTS, _WEIGHTS = "%[inputs]", "%[weights]"

_Operand = tuple[Literal["input", "weight"], int, int]


class Taps(NamedTuple):
    """Along one axis of a patch."""

    outputs: int
    kernel: int
    stride: int
    dilation: int

    @property
    def inputs(self) -> dict[int, list[tuple[int, int]]]:
        """For each input, by its offset from the first: the outputs and taps that use it."""
        found: dict[int, list[tuple[int, int]]] = {}
        for tap, output in itertools.product(range(self.kernel), range(self.outputs)):
            found.setdefault(output * self.stride + tap * self.dilation, []).append((output, tap))
        return dict(sorted(found.items()))


@dataclass(frozen=True)
class Patch:
    instructions: Instructions
    down: Taps
    across: Taps

    @functools.cached_property
    def products(self) -> list[tuple[int, _Operand, _Operand]]:
        """Each with the register of its sum."""
        rows, columns = self.down.inputs, self.across.inputs
        return [
            (y * self.across.outputs + x, ("input", row, column), ("weight", i, j))
            for row, column in itertools.product(rows, columns)
            for (y, i), (x, j) in itertools.product(rows[row], columns[column])
        ]

    @property
    def size(self) -> int:
        return self.down.outputs * self.across.outputs

    @functools.cached_property
    def loads(self) -> dict[_Operand, Load] | None:
        """Each operand takes the register that has been free longest. None if there are too few."""
        uses: dict[_Operand, list[int]] = {}
        for time, (_, *operands) in enumerate(self.products):
            for operand in operands:
                uses.setdefault(operand, []).append(time)
        free = [(0, register) for register in range(self.size, self.instructions.registers)]
        loads = {}
        for operand, times in uses.items():
            if not free or free[0][0] > times[0]:
                return None
            earliest, register = heapq.heappop(free)
            heapq.heappush(free, (times[-1] + 1, register))
            latest = max(earliest, times[0] - self.instructions.lead)
            loads[operand] = Load(register, [_WEIGHTS], VECTOR_BYTES, earliest, latest)
        return loads


@dataclass(frozen=True)
class PlacedPatch:
    """Distances are in bytes."""

    patch: Patch
    rows: tuple[int, ...]
    columns: tuple[int, ...]
    """The offsets of the inputs that are no padding."""
    row_bytes: int
    column_bytes: int
    prefetched: tuple[int, ...]
    """The columns whose loads prefetch what lies `ahead` of them."""
    ahead: int

    def sum_into(self, sums: Buffer, first: Expr, weights: Expr) -> loops.Stmt:
        """`first` is the load of the first input that is no padding."""
        instructions, code = self.patch.instructions, Code()
        operands = {"inputs": tirx.address_of(first), "weights": tirx.address_of(weights)}
        for step in sorted(set(self._steps.values())):
            operands[f"by{step}"] = tirx.const(step, instructions.word)
        names = [instructions.name(register) for register in range(instructions.registers)]
        lanes = VECTOR_BYTES // instructions.itemsize
        outputs = dict.fromkeys(names[: self.patch.size], f"{instructions.dtype}x{lanes}")
        clobbers = [instructions.temporary, *names]
        totals = assembly(code, self._lines(), operands, clobbers, outputs=outputs)
        for number, total in enumerate(totals):
            code.store(sums, number * lanes, total)
        return code.finish()

    @functools.cached_property
    def _steps(self) -> dict[_Operand, int]:
        """From each input that is read to the next."""
        places = list(itertools.product(self.rows, self.columns))
        offsets = [row * self.row_bytes + column * self.column_bytes for row, column in places]
        steps = [after - before for before, after in itertools.pairwise(offsets)]
        steps.append(self.column_bytes)
        return {("input", *place): step for place, step in zip(places, steps, strict=True)}

    def _lines(self) -> list[str]:
        instructions, loads = self.patch.instructions, self.patch.loads
        assert loads
        products, started = [], set()
        for total, value, weight in self.patch.products:
            registers = loads[value].register, loads[weight].register
            products.append(instructions.lanewise(total, *registers, adds=total in started))
            started.add(total)
        # Only the first patch of an image misses its weights, but a small image has few others.
        is_first = self.rows[0] > 0 or self.columns[0] > 0
        taps = self.patch.down.kernel * self.patch.across.kernel
        reach = range(0, is_first * taps * VECTOR_BYTES, instructions.line_bytes)
        spare = [instructions.prefetch(_WEIGHTS, _WEIGHTS_AHEAD + offset) for offset in reach]
        slots = instructions.slots(list(self._loads(loads)))
        (lines,) = interleaved(products, slots, len(products), spare)
        return lines

    def _loads(self, loads: dict[_Operand, Load]) -> Iterator[Load]:
        furthest = self.patch.instructions.furthest_prefetch // 8 * 8
        for operand, load in loads.items():
            if operand[0] == "weight":
                yield load
            elif operand in self._steps:
                ahead = min(self.ahead, furthest) if operand[2] in self.prefetched else 0
                step = f"%[by{self._steps[operand]}]"
                yield load._replace(pointers=[_INPUTS], step=step, ahead=ahead)
            else:
                yield load._replace(pointers=[])
