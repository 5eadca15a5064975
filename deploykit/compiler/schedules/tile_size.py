"""Chooses a register tile from a model of how long its inner loop takes."""

from deploykit.compiler import dims
from deploykit.compiler.target import Cpu

# More rows would exceed the address registers, and the ways of a cache set.
_MOST_ROWS = 8
_MOST_VECTORS = 4
# Multiply-adds in flight that hide their latency: two units, four cycles.
_PIPELINE = 8
_TYPICAL_SYMBOLIC_SIZE = 1000


def choose_panel_width(cpu: Cpu, dtype: str, rows: dims.Dim, columns: dims.Dim) -> int:
    lanes = cpu.lanes(dtype)
    needed = dims.ceil_div(typical(columns), lanes)

    if cpu.choices.vectors:
        return lanes * int(min(cpu.choices.vectors, needed, (cpu.registers - 1) // 2))

    def cost(vectors: int) -> float:
        height = choose_tile_height(cpu, vectors, rows)
        whole, rest = divmod(needed, vectors)
        per_tile = whole * step_cost(height, vectors) + (step_cost(height, rest) if rest else 0)
        return float(dims.ceil_div(typical(rows), height) * per_tile)

    return lanes * min(range(1, min(_MOST_VECTORS, needed) + 1), key=cost)


def choose_tile_height(cpu: Cpu, vectors: int, rows: dims.Dim) -> int:
    return min(heights(cpu, vectors, rows), key=lambda height: rows_cost(rows, height, vectors))


def heights(cpu: Cpu, vectors: int, rows: dims.Dim) -> range:
    if chosen := cpu.choices.height:
        # An instruction that broadcasts from memory needs no register for the input.
        height = min(chosen, max(1, (cpu.registers - vectors) // vectors), typical(rows))
        return range(height, height + 1)
    # Beside the tile, registers hold one row of weights and one broadcast input.
    return range(1, min(_MOST_ROWS, (cpu.registers - vectors - 1) // vectors, typical(rows)) + 1)


def rows_cost(rows: dims.Dim, height: int, vectors: int) -> float:
    return float(dims.ceil_div(typical(rows), height) * step_cost(height, vectors))


def step_cost(height: int, vectors: int) -> float:
    """In multiply-add slots. Weights stream from further away than inputs, so they weigh more."""
    return max(height * vectors, height + vectors, _PIPELINE) + 0.1 * height + 0.4 * vectors


def typical(dim: dims.Dim) -> int:
    return max(1, int(dim)) if dims.is_static(dim) else _TYPICAL_SYMBOLIC_SIZE
