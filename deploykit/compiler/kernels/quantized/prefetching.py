"""How far ahead NEON's assembly prefetches, in bytes. 0 is not at all."""

from typing import NamedTuple

from deploykit.compiler.kernels.quantized.tiles.tile import Tile
from deploykit.compiler.target import Cpu
from deploykit.compiler.tir import dims

# What ARMv7's instruction can reach.
_FURTHEST = 4095
LINE_BYTES = 64
# Memory takes about as long as a core takes to use so many.
_LATENCY_BYTES = 512
# With more rows to a panel, fetching it takes little of the time. A prefetch costs ARMv7 a cycle.
_FEW_ROWS, _VERY_FEW_ROWS = 256, 16
# From so many on, a strip's pixels lie too far apart for a core to prefetch by itself.
_LEAST_CHANNELS = 32


class Prefetches(NamedTuple):
    weights: int
    rows: int
    output: int


def product_prefetches(
    cpu: Cpu,
    tile: Tile,
    *,
    rows: int,
    block_rows: int,
    row_bytes: int,
    is_staged: bool,
    depth: int,
    columns: int,
    along_rows: bool,
) -> Prefetches:
    def later_tile(stride: int) -> int:
        distance = int(dims.ceil_div(_LATENCY_BYTES, tile.mr * stride)) * tile.mr * stride
        return distance if distance <= _FURTHEST else 2 * LINE_BYTES

    def is_large(size: int) -> bool:
        return size > cpu.l1_bytes

    is_worthwhile = cpu.architecture.startswith("aarch64") and is_large(2 * depth * columns)
    few = _FEW_ROWS if is_worthwhile else _VERY_FEW_ROWS
    output = 0
    if is_large(rows * columns) and columns > LINE_BYTES:
        output = later_tile(columns) if along_rows else LINE_BYTES
    ahead = later_tile(row_bytes) if is_large(rows * row_bytes) and not is_staged else 0
    if is_large(block_rows * row_bytes + depth * tile.nr) and cpu.architecture.startswith(
        "aarch64"
    ):
        # Each panel fetches the block again, in more streams than the core can follow.
        ahead = ahead or 2 * LINE_BYTES
    return Prefetches(
        weights=_LATENCY_BYTES if min(rows, block_rows) <= few else 0,
        rows=ahead,
        output=output,
    )


def strip_prefetch(cpu: Cpu, image_bytes: int, channels: int, pixels: int) -> int:
    """To the next strip of so many pixels or, if that is too far, to their own later channels."""
    if channels < _LEAST_CHANNELS or image_bytes < cpu.l1_bytes // 2:
        return 0
    return pixels * channels if pixels * channels <= _FURTHEST else LINE_BYTES
