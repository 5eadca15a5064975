"""Chooses a register tile, `mr` rows by `nr` columns, from a model of its inner loop's time."""

from deploykit.compiler.kernels.gemm.parameters import TileParameters
from deploykit.compiler.target import Cpu
from deploykit.compiler.tir import dims

# More rows would exceed the address registers, and the ways of a cache set.
_LARGEST_MR = 8
_MOST_VECTORS = 4
# Multiply-adds in flight that hide their latency: two units, four cycles.
_PIPELINE = 8
_TYPICAL_SYMBOLIC_SIZE = 1000


def choose_nr(
    cpu: Cpu, parameters: TileParameters, dtype: str, rows: dims.Dim, columns: dims.Dim
) -> int:
    lanes = cpu.lanes(dtype)
    needed = dims.ceil_div(typical(columns), lanes)
    most = min(needed, (cpu.registers - 1) // 2)
    if parameters.nr_vectors:
        return lanes * int(min(parameters.nr_vectors, most))

    def cost(vectors: int) -> float:
        mr = choose_mr(cpu, parameters, vectors, rows)
        whole, rest = divmod(needed, vectors)
        per_tile = whole * _step_cost(mr, vectors) + (_step_cost(mr, rest) if rest else 0)
        return float(dims.ceil_div(typical(rows), mr) * per_tile)

    return lanes * min(range(1, min(_MOST_VECTORS, most) + 1), key=cost)


def choose_mr(cpu: Cpu, parameters: TileParameters, vectors: int, rows: dims.Dim) -> int:
    candidates = mr_candidates(cpu, parameters, vectors, rows)
    return min(candidates, key=lambda mr: rows_cost(rows, mr, vectors))


def mr_candidates(cpu: Cpu, parameters: TileParameters, vectors: int, rows: dims.Dim) -> range:
    if parameters.mr:
        # An instruction that broadcasts from memory needs no register for the input.
        mr = min(parameters.mr, max(1, (cpu.registers - vectors) // vectors), typical(rows))
        return range(mr, mr + 1)
    # Beside the tile, registers hold one row of weights and one broadcast input.
    fitting = (cpu.registers - vectors - 1) // vectors
    return range(1, min(_LARGEST_MR, fitting, typical(rows)) + 1)


def rows_cost(rows: dims.Dim, mr: int, vectors: int) -> float:
    return float(dims.ceil_div(typical(rows), mr) * _step_cost(mr, vectors))


def _step_cost(mr: int, vectors: int) -> float:
    """In multiply-add slots. Weights stream from further away than inputs, so they weigh more."""
    return max(mr * vectors, mr + vectors, _PIPELINE) + 0.1 * mr + 0.4 * vectors


def typical(dim: dims.Dim) -> int:
    """A size to plan for, where it is symbolic."""
    return max(1, int(dim)) if dims.is_static(dim) else _TYPICAL_SYMBOLIC_SIZE
