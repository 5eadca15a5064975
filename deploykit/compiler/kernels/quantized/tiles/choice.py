"""Chooses a layer's micro-kernel and the size of its tile."""

from dataclasses import dataclass, replace

import tvm
import tvm_ffi

from deploykit.compiler.kernels.gemm.tile_size import typical
from deploykit.compiler.kernels.quantized.tiles.broadcast import BroadcastTile
from deploykit.compiler.kernels.quantized.tiles.saturating import SaturatingTile
from deploykit.compiler.kernels.quantized.tiles.scheduled import (
    DotTile,
    NarrowSumsTile,
    PairsTile,
    ScheduledTile,
)
from deploykit.compiler.kernels.quantized.tiles.tile import Tile
from deploykit.compiler.microkernels.microkernel import MicroKernel
from deploykit.compiler.target import Cpu
from deploykit.compiler.tir import dims
from deploykit.compiler.tir.code import pieces
from deploykit.compiler.tuning.choices import Parameters, stored_as

_TILES: dict[str, type[Tile]] = {
    "broadcast": BroadcastTile,
    "dot": DotTile,
    "pairs": PairsTile,
    "saturating": SaturatingTile,
}
_LARGEST_MR = 8
_MOST_VECTORS = 8


@dataclass(frozen=True)
class ProductParameters(Parameters):
    nr_vectors: int = stored_as("vectors")
    mr: int = stored_as("height")
    mc: int = stored_as("block_rows")
    unroll: int = stored_as("unroll")


def choose_tile(
    microkernels: list[MicroKernel],
    cpu: Cpu,
    parameters: ProductParameters,
    rows: dims.Dim,
    depth: int,
    columns: int,
) -> Tile:
    count = _likely_rows(rows)
    kernel = next(row for row in microkernels if row.mr <= count)
    lanes = kernel.arithmetic.lanes
    heights = list(range(kernel.mr, min(_LARGEST_MR, count) + 1, kernel.mr))
    most_vectors = kernel.most_vectors or _MOST_VECTORS
    widths = list(range(1, min(most_vectors, dims.ceil_div(columns, lanes)) + 1))
    if kernel.kr == 1 and kernel.arithmetic.registers_per_load > 1:
        # A load of fewer than eight bytes is no quicker.
        widths = sorted({vectors + vectors % 2 for vectors in widths}) if columns > 4 else widths
    if parameters.mr:
        heights = [min(heights, key=lambda mr: abs(mr - parameters.mr))]
    if parameters.nr_vectors:
        widths = [min(widths, key=lambda vectors: abs(vectors - parameters.nr_vectors))]
    kinds = [_TILES[kernel.tile]]
    if cpu.bounds_sums and kinds == [PairsTile] and NarrowSumsTile.suits(cpu, count, depth):
        kinds.append(NarrowSumsTile)
    tiles = [
        kind(kernel, mr, n * lanes, parameters.unroll)
        for kind in kinds
        for mr in heights
        for n in widths
    ]
    room = kernel.registers or cpu.registers

    def cost(tile: Tile) -> tuple[int, float]:
        number = dims.ceil_div(count, tile.mr) * dims.ceil_div(columns, tile.nr)
        return max(tile.registers, room), number * (tile.instructions(depth) + _storing(tile))

    best = min(tiles, key=cost)
    if isinstance(best, ScheduledTile | SaturatingTile) and best.registers > room:
        # Assembly cannot spill, so what tuning asked for is lowered until it fits.
        lower = replace(parameters, mr=best.mr - 1)
        return choose_tile(microkernels, cpu, lower, rows, depth, columns)
    return best


def _likely_rows(rows: dims.Dim) -> int:
    """Those of a batch of one, if they fill a tile."""
    if dims.is_static(rows):
        return typical(rows)
    ones = tvm_ffi.structural_map(rows, (tvm.ir.Var, lambda _: dims.as_expr(1)))
    least = dims.plain(ones)
    return int(least) if dims.is_static(least) and least >= _LARGEST_MR else typical(rows)


def _storing(tile: Tile) -> float:
    """Instructions to start a tile, and to requantize and store it."""
    arithmetic, vectors = tile.microkernel.arithmetic, tile.nr // tile.microkernel.arithmetic.lanes
    stores = len(pieces(tile.nr, arithmetic.load_lanes))
    return 20 + 4 * vectors + tile.mr * (4 * vectors + 4 * stores)
