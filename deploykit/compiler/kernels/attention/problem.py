"""What both of the kernel's paths work on, and the register tile that they multiply with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from deploykit.compiler.kernels.attention.heads import Heads, scratch
from deploykit.compiler.kernels.attention.softmax import Softmax, number
from deploykit.compiler.tir import dims
from deploykit.compiler.tir.code import Code, load, splat
from deploykit.compiler.tir.stages import Expr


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


def outer_products(
    code: Code,
    steps: Expr,
    lanes: int,
    column: Callable[[Expr], Sequence[Expr]],
    row: Callable[[Expr], Sequence[Expr]],
) -> list[Expr]:
    """Over the steps, the sum of each number of `column` times each vector of `row`."""
    count = len(column(0)) * len(row(0))
    sums = scratch(code, count * lanes)
    for total in range(count):
        code.store(sums, total * lanes, splat(number(0), lanes))
    with code.loop(steps) as step:
        vectors = [code.let(vector) for vector in row(step)]
        products = (splat(factor, lanes) * each for factor in column(step) for each in vectors)
        for total, product in enumerate(products):
            code.store(sums, total * lanes, product + load(sums, total * lanes, lanes))
    return [load(sums, total * lanes, lanes) for total in range(count)]
