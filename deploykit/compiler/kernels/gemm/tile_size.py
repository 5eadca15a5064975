"""Chooses a register tile, `mr` rows by `nr` columns, from a model of its inner loop's time."""

from dataclasses import dataclass

from deploykit.compiler.kernels.gemm.instructions import (
    VECTOR_BYTES,
    Instructions,
    instructions_for,
)
from deploykit.compiler.kernels.gemm.parameters import TileParameters
from deploykit.compiler.target import Cpu
from deploykit.compiler.tir import dims

# More rows would exceed the address registers, and the ways of a cache set.
_LARGEST_MR = 8
_MOST_VECTORS = 4
# Multiply-adds in flight that hide their latency: two units, four cycles.
_PIPELINE = 8
# What a tile costs beside its steps, spread over a usual number of them.
_LOOP_COST = 1
_TYPICAL_SYMBOLIC_SIZE = 1000


@dataclass(frozen=True)
class TileSizes:
    cpu: Cpu
    parameters: TileParameters
    instructions: Instructions | None = None
    """Those of the inner loop, if LLVM is not to write it."""

    def choose_vectors(self, rows: dims.Dim, needed: int) -> int:
        """`needed` would hold all the columns."""
        most = min(needed, (self.cpu.registers - 1) // 2)
        if self.parameters.nr_vectors:
            return int(min(self.parameters.nr_vectors, most))

        def cost(vectors: int) -> float:
            mr = self.choose_mr(vectors, rows)
            whole, rest = divmod(needed, vectors)
            last = self.rows_cost(rows, mr, rest) if rest else 0
            return whole * self.rows_cost(rows, mr, vectors) + last

        return min(range(1, min(_MOST_VECTORS, most) + 1), key=cost)

    def panels_for_one_row(self, vectors: int, panels: int) -> int:
        """How many panels of so many vectors a tile of one row takes, to keep the pipeline full."""
        fitting = (self.cpu.registers - 1) // 2 // vectors
        count = max(1, min(dims.ceil_div(_MOST_VECTORS, vectors), fitting, panels))
        while self.is_pipelined(1, vectors) and not self.is_pipelined(1, count * vectors):
            count -= 1
        return int(count)

    def choose_mr(self, vectors: int, rows: dims.Dim) -> int:
        candidates = self.mr_candidates(vectors, rows)
        return min(candidates, key=lambda mr: self.rows_cost(rows, mr, vectors))

    def mr_candidates(self, vectors: int, rows: dims.Dim) -> list[int]:
        registers = self.cpu.registers
        if self.parameters.mr:
            # An instruction that broadcasts from memory needs no register for the input.
            fitting = max(1, (registers - vectors) // vectors)
            return [min(self.parameters.mr, fitting, typical(rows))]
        # Beside the tile, registers hold one row of weights and one broadcast input.
        heights = range(1, min(registers, typical(rows)) + 1)
        plain = list(heights[: min(_LARGEST_MR, (registers - vectors - 1) // vectors)])
        return [mr for mr in heights if self.is_pipelined(mr, vectors)] or plain

    def is_pipelined(self, mr: int, vectors: int) -> bool:
        return self.instructions is not None and self.instructions.fits(mr, vectors)

    def rows_cost(self, rows: dims.Dim, mr: int, vectors: int) -> float:
        """Of one step, in multiply-add slots."""
        return float(dims.ceil_div(typical(rows), mr) * self._step_cost(mr, vectors))

    def _step_cost(self, mr: int, vectors: int) -> float:
        if self.instructions and self.is_pipelined(mr, vectors):
            loads = vectors + mr * self.instructions.itemsize / VECTOR_BYTES
            chain = max(mr * vectors, self.instructions.in_flight)
            return chain + self.instructions.load_cost * loads + _LOOP_COST
        # Weights stream from further away than inputs, so they weigh more.
        return max(mr * vectors, mr + vectors, _PIPELINE) + 0.1 * mr + 0.4 * vectors


def tile_sizes(cpu: Cpu, parameters: TileParameters, dtype: str) -> TileSizes:
    """To unroll is LLVM's job, so tuning asks for its loop by that."""
    return TileSizes(cpu, parameters, None if parameters.unroll else instructions_for(cpu, dtype))


def choose_nr(
    cpu: Cpu, parameters: TileParameters, dtype: str, rows: dims.Dim, columns: dims.Dim
) -> int:
    lanes = cpu.lanes(dtype)
    needed = dims.ceil_div(typical(columns), lanes)
    return lanes * tile_sizes(cpu, parameters, dtype).choose_vectors(rows, needed)


def typical(dim: dims.Dim) -> int:
    """A size to plan for, where it is symbolic."""
    return max(1, int(dim)) if dims.is_static(dim) else _TYPICAL_SYMBOLIC_SIZE
