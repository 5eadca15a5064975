"""What both of the kernel's paths work on, and the register tile that they multiply with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from deploykit.compiler.kernels.attention.heads import Heads, scratch
from deploykit.compiler.kernels.attention.softmax import Softmax, number
from deploykit.compiler.tir import dims
from deploykit.compiler.tir.code import Code, lanes_of, load, splat
from deploykit.compiler.tir.stages import Buffer, Expr


@dataclass(frozen=True)
class Problem:
    queries: Heads
    keys: Heads
    values: Heads
    results: Heads
    softmax: Softmax
    lanes: int
    """It divides the width of every head."""

    @property
    def group(self) -> int:
        """How many heads of queries share their keys."""
        return int(self.queries.shape[1] // self.keys.shape[1])

    @property
    def multiply_adds(self) -> dims.Dim:
        return dims.product(self.factors_of_work)

    @property
    def factors_of_work(self) -> list[dims.Dim]:
        widths = self.keys.extent(3) + self.values.extent(3)
        return [*map(self.queries.extent, range(3)), self.keys.extent(2), widths]


def add_products(code: Code, sums: Buffer, column: Sequence[Expr], row: Sequence[Expr]) -> None:
    """Of each vector of the one with each of the other. The fewer stay in registers meanwhile."""
    lanes, holds_column = lanes_of(row[0]), len(column) < len(row)
    held = [code.let(vector) for vector in (column if holds_column else row)]
    for outer, vector in enumerate(row if holds_column else column):
        passing = code.let(vector)
        for inner, other in enumerate(held):
            total = inner * len(row) + outer if holds_column else outer * len(row) + inner
            code.store(sums, total * lanes, passing * other + load(sums, total * lanes, lanes))


def outer_products(
    code: Code,
    steps: Expr,
    lanes: int,
    column: Callable[[Expr], Sequence[Expr]],
    row: Callable[[Expr], Sequence[Expr]],
    prefetch: Callable[[Expr], None] = lambda _: None,
) -> list[Expr]:
    """Over the steps, the sum of each number of `column` times each vector of `row`."""
    count = len(column(0)) * len(row(0))
    sums = scratch(code, count * lanes)
    for total in range(count):
        code.store(sums, total * lanes, splat(number(0), lanes))
    with code.loop(steps) as step:
        prefetch(step)
        add_products(code, sums, [splat(factor, lanes) for factor in column(step)], row(step))
    return [load(sums, total * lanes, lanes) for total in range(count)]
