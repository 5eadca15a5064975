"""Emits a product by low-bit weights, and packs those."""

from dataclasses import asdict, dataclass

import numpy as np

from deploykit.compiler.building.context import Context
from deploykit.compiler.building.values import Constant, Value, Weight
from deploykit.compiler.kernels.family import Routine, tagged
from deploykit.compiler.kernels.low_bit.byte_tiles import ByteTiles
from deploykit.compiler.kernels.low_bit.dots import CHUNKS, choose_dots
from deploykit.compiler.kernels.low_bit.float_tiles import FloatTiles
from deploykit.compiler.kernels.low_bit.product import LowBitProduct, Tiles
from deploykit.compiler.kernels.low_bit.rounding import BlockRounding
from deploykit.compiler.tir import dims
from deploykit.frontend import transform


@dataclass(frozen=True)
class Blocks:
    """Weights as MatMulNBits takes them, with a row for each column."""

    bits: int
    size: int
    codes: Value
    scales: Value
    zeros: Value | None = None
    """One for each block, unpacked."""

    @property
    def tables(self) -> list[Value]:
        return [self.scales, self.zeros] if self.zeros else [self.scales]

    @property
    def chunk(self) -> int | None:
        return next((chunk for chunk in CHUNKS if self.size % chunk == 0), None)


def has_kernel(context: Context, blocks: Blocks) -> bool:
    is_stored = all(isinstance(each, Constant | Weight) for each in (blocks.codes, *blocks.tables))
    return is_stored and bool(blocks.chunk and context.backend.microkernels)


def product_of_bytes(context: Context, data: Value, blocks: Blocks) -> Value:
    """[row, depth] by the weights, with each block of a row first rounded to int8."""
    assert blocks.chunk
    dots = choose_dots(context.backend.microkernels, context.backend.cpu, blocks.bits)
    rounding = BlockRounding(blocks.size, blocks.chunk, middle=2 ** (blocks.bits - 1))
    chunks = data.shape[0], data.shape[1] // blocks.chunk
    results = [(data.shape, dots.activation), (chunks, "float32"), (chunks, "int32")]
    rows = context.emit.routine(
        "round_blocks", Routine.unscheduled, [data], results, tagged(rounding, {})
    )
    return _product(context, rows, blocks, ByteTiles(dots, blocks.size, blocks.chunk))


def product_of_floats(context: Context, data: Value, blocks: Blocks) -> Value:
    tiles = FloatTiles.for_cpu(context.backend.cpu, blocks.bits, blocks.size)
    return _product(context, [data], blocks, tiles)


def _product(context: Context, rows: list[Value], blocks: Blocks, tiles: Tiles) -> Value:
    assert isinstance(blocks.codes, Constant | Weight)
    (columns, length), recorder, packing = blocks.codes.shape, context.emit.transform, tiles.packing
    panels = dims.ceil_div(columns, tiles.nr)
    words = tiles.nr * length // np.dtype(packing.word).itemsize
    packed = recorder.own_step(
        transform.PACK_CODES,
        [blocks.codes],
        [((panels, words), packing.word)],
        bits=blocks.bits,
        width=tiles.nr,
        **asdict(packing),
    )
    for table in blocks.tables:
        by_block = context.apply("Transpose", table)
        assert isinstance(by_block, Constant | Weight)
        result = (panels, table.shape[1], tiles.nr, 1), table.dtype
        packed = packed + recorder.own_step(
            transform.PACK_DOT_PRODUCTS, [by_block], [result], width=tiles.nr, groups=1, kr=1
        )
    product = LowBitProduct(tiles, blocks.zeros is not None)
    results = [((rows[0].shape[0], columns), "float32")]
    return context.emit.routine(
        "matmul_n_bits", Routine.unscheduled, [*rows, *packed], results, tagged(product, {})
    )[0]
