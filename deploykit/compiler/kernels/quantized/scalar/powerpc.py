"""A loop for few rows on a 32-bit PowerPC, with one multiply for each product.

Its multiplier gives 32 bits at a time, which two products and their carries do not fit. The loop is
assembly because LLVM unrolls it, and then spills the sums.
"""

from deploykit.compiler.kernels.quantized.scalar.method import Block, Method, RowSums
from deploykit.compiler.kernels.quantized.tiles.tile import Operand
from deploykit.compiler.tir.assembly import address, assembly
from deploykit.compiler.tir.code import Code, index

MOST_COLUMNS = 16
# Register numbers. The arguments, an activation, two weights in turn, and the first sum.
_LHS, _RHS, _SUMS, _COUNT, _VALUE, _WEIGHTS, _FIRST_SUM = 3, 4, 5, 6, 7, (8, 9), 14
_STEPS = 4


class PlainColumns(Method):
    """Both sides are unsigned, since no load extends a byte's sign."""

    def multiply(self, code: Code, block: Block, panel: Operand) -> RowSums:
        rows, sums = block.rows, code.array(block.most * self.nr, "uint32")
        totals = range(_FIRST_SUM, _FIRST_SUM + self.nr)
        iterations, rest = divmod(block.depth, _STEPS)
        lines = [f"li {total}, 0" for total in totals]
        if iterations:
            lines += [f"mtctr {_COUNT}", "1:", *self._steps(_STEPS)]
            lines += [f"addi {_LHS}, {_LHS}, {_STEPS}", f"addi {_RHS}, {_RHS}, {_STEPS * self.nr}"]
            lines.append("bdnz 1b")
        lines += self._steps(rest)
        lines += [f"stw {total}, {4 * column}({_SUMS})" for column, total in enumerate(totals)]
        clobbers = [*(f"r{number}" for number in (_VALUE, *_WEIGHTS, *totals)), "ctr"]
        with code.loop(block.rolled(block.count)) as row:
            arguments = {
                f"r{_LHS}": address(rows.buffer, rows.start + row * rows.stride),
                f"r{_RHS}": address(panel.buffer, panel.start),
                f"r{_SUMS}": address(sums, row * self.nr),
                f"r{_COUNT}": index(iterations),
            }
            assembly(code, lines, {}, clobbers, arguments)
        return self.stored_sums(sums)

    def _steps(self, count: int) -> list[str]:
        """Two columns at a time, so that neither waits for its load or its product."""
        lines = []
        for step in range(count):
            lines.append(f"lbz {_VALUE}, {step}({_LHS})")
            for first in range(0, self.nr, len(_WEIGHTS)):
                pairs = list(enumerate(_WEIGHTS, first))
                lines += [f"lbz {w}, {step * self.nr + column}({_RHS})" for column, w in pairs]
                lines += [f"mullw {w}, {w}, {_VALUE}" for w in _WEIGHTS]
                lines += [f"add {_FIRST_SUM + c}, {_FIRST_SUM + c}, {w}" for c, w in pairs]
        return lines
