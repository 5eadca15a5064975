"""Copies weights from one method's packing to another's.

Few rows and many want different packings. Where the rows are free, the weights are stored once, for
few. A run with many first copies them to scratch, which those rows repay.
"""

import math

from deploykit.compiler.kernels.quantized.panels import Packing
from deploykit.compiler.kernels.quantized.staging import as_type
from deploykit.compiler.tir import dims, loops
from deploykit.compiler.tir.code import Code, index, load, smaller
from deploykit.compiler.tir.stages import Buffer, Expr

_UNROLLED_STEPS = 4
_OPERATIONS_PER_WEIGHT = 4


def repacked(
    top: Code, stored: Buffer, old: Packing, new: Packing, groups: int, wanted: dims.Dim
) -> Buffer:
    """It takes neither time nor memory in a run where `wanted` is 0, and not 1."""
    if old == new:
        return stored
    # So the stored padding covers the copy's.
    assert old.kr % new.kr == 0
    length, run = new.start(groups, 0), math.lcm(old.kr, _UNROLLED_STEPS)
    declaration, copy = loops.scratch(dims.plain(wanted * length), new.dtype)

    def task(place: list[Expr]) -> loops.Stmt:
        code = Code()
        panel, group = (code.let(index(each)) for each in place)
        with code.loop(new.nr) as lane:
            column = code.let(index(smaller(new.first_column(panel) + lane, new.per_group - 1)))
            old_panel = code.let(column // old.nr)
            old_lane = column - old.first_column(old_panel)
            source = code.let(old.start(group, old_panel) + old_lane * old.kr)
            target = code.let(new.start(group, panel) + lane * new.kr)

            def copy_steps(first: Expr, count: int) -> None:
                start, place = code.let(source + first * old.nr), code.let(target + first * new.nr)
                for k in range(count):
                    weight = as_type(load(stored, start + old.offset(k)), new.dtype)
                    code.store(copy, place + new.offset(k), weight)

            runs, rest = divmod(new.depth, run)
            if runs:
                with code.loop(runs) as number:
                    copy_steps(number * run, run)
            copy_steps(runs * run, rest)
        return code.finish()

    top.add(declaration)
    grid = [dims.plain(wanted * new.panels), groups]
    top.add(loops.tasks(grid, length * _OPERATIONS_PER_WEIGHT, task))
    return copy
