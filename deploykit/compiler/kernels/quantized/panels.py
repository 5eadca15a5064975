"""Where each weight of a product of bytes lies, once it is packed."""

from dataclasses import dataclass

from deploykit.compiler.microkernels.microkernel import MicroKernel
from deploykit.compiler.tir import dims
from deploykit.compiler.tir.code import smaller
from deploykit.compiler.tir.stages import Expr


@dataclass(frozen=True)
class Packing:
    """[group, panel, step, column, `kr`]. The last panel moves back to overlap its neighbour."""

    nr: int
    kr: int
    dtype: str
    depth: int
    per_group: int

    @staticmethod
    def of(kernel: MicroKernel, nr: int, depth: int, per_group: int) -> "Packing":
        kr = kernel.kr
        padded = int(dims.ceil_div(depth, kr)) * kr
        return Packing(nr, kr, kernel.rhs, padded, per_group)

    @property
    def panels(self) -> int:
        return int(dims.ceil_div(self.per_group, self.nr))

    def start(self, group: Expr, panel: Expr) -> Expr:
        return (group * self.panels + panel) * (self.depth * self.nr)

    def first_column(self, panel: Expr) -> Expr:
        if self.per_group % self.nr == 0:
            return panel * self.nr
        return smaller(panel * self.nr, max(0, self.per_group - self.nr))

    def offset(self, k: int) -> int:
        """From a column's first weight to that of step `k`."""
        return (k - k % self.kr) * self.nr + k % self.kr
