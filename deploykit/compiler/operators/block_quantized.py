"""MatMulNBits and GatherBlockQuantized, whose weights of 2, 4 or 8 bits stay packed on the device.

A byte holds several weights, the first in its lowest bits, and each block of them has a scale.
"""

from collections.abc import Sequence
from typing import Any

from tvm import tirx

from deploykit.compiler.building.context import Context, Converter, NeedsFixedShape, Node
from deploykit.compiler.building.emitter import Fusion, View
from deploykit.compiler.building.tensor import Tensor
from deploykit.compiler.building.values import Value, from_dims, scalar
from deploykit.compiler.kernels.gemm import definition as gemm
from deploykit.compiler.kernels.low_bit import definition as low_bit
from deploykit.compiler.tir import dims, scalars
from deploykit.errors import Unsupported
from deploykit.frontend.low_bit import LARGEST_STEP, LEAST_MAGNITUDE, rounds_by_block


def _bits(node: Node) -> int:
    if (bits := node.attributes.get("bits", 4)) not in (2, 4, 8):
        raise Unsupported(f"its weights have {bits} bits, not 2, 4 or 8")
    return int(bits)


def _unpacked(packed: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` codes along the last axis, a byte for each."""
    if bits == 8:
        return packed.cut(-1, 0, count)
    *outer, size = packed.shape
    shifts = packed.like(from_dims(list(range(0, 8, bits)))).astype("uint8")
    shifted = packed.reshape(*outer, size, 1).apply("BitShift", shifts, direction="RIGHT")
    codes = shifted.apply("BitwiseAnd", 2**bits - 1)
    return codes.reshape(*outer, size * 8 // bits).cut(-1, 0, count)


def _matrix(context: Context, value: Value, name: str, rows: int, columns: int) -> Tensor:
    if not dims.is_static(*value.shape):
        raise NeedsFixedShape("the sizes of its weights are symbolic")
    if (size := dims.product(value.shape)) != rows * columns:
        raise Unsupported(f"its '{name}' has {size:,} elements, not {rows * columns:,}")
    return Tensor(context, value).reshape(rows, columns)


def _matmul_n_bits(context: Context, node: Node) -> Value:
    """An `accuracy_level` of 4 rounds its input to int8. At any other it computes in float32."""
    depth, columns, block = (node.attributes.get(name, 0) for name in ("K", "N", "block_size"))
    bits = _bits(node)
    if min(depth, columns, block) < 1 or block * bits % 8:
        raise Unsupported("its K and N must be positive, and its blocks whole bytes")
    if node.optional(4) or node.attributes.get("weight_prepacked"):
        raise Unsupported("'g_idx' and prepacked weights are not supported")
    blocks, per_byte = dims.ceil_div(depth, block), 8 // bits
    tables = [
        _matrix(context, node[1], "B", columns, blocks * block // per_byte),
        _matrix(context, node[2], "scales", columns, blocks),
    ]
    if (zeros := node.optional(3)) and zeros.dtype == "uint8":
        packed = _matrix(context, zeros, "zero_points", columns, dims.ceil_div(blocks, per_byte))
        tables.append(_unpacked(packed, bits, blocks))
    elif zeros:
        tables.append(_matrix(context, zeros, "zero_points", columns, blocks))
    outer = node[0].shape[:-1]
    data = Tensor(context, context.emit.assume_shape(node[0], (*outer, depth)))
    data = data.reshape(dims.product(outer), depth)
    if depth % block:
        data = data.apply("Pad", from_dims([0, 0, 0, -depth % block]))
    weights = low_bit.Blocks(bits, block, *(table.value for table in tables))
    rounds = rounds_by_block(node.proto)
    if low_bit.has_kernel(context, weights):
        multiply = low_bit.product_of_bytes if rounds else low_bit.product_of_floats
        product = multiply(context, data.value, weights)
    else:
        data = _rounded_by_block(data, block) if rounds else data
        product = _tiled_product(data, tables, bits, block)
    result = data.like(product) + node[5] if node.optional(5) else data.like(product)
    return result.reshape(*outer, columns).value


def _rounded_by_block(data: Tensor, block: int) -> Tensor:
    rows, depth = data.shape
    blocks = data.reshape(rows, depth // block, block)
    largest = abs(blocks).reduce("Max", [2]) + LEAST_MAGNITUDE
    integers = (blocks * (LARGEST_STEP / largest)).apply("Round")
    return (integers * (largest / LARGEST_STEP)).reshape(rows, depth)


def _tiled_product(data: Tensor, tables: Sequence[Tensor], bits: int, block: int) -> Value:
    """By the GEMM of floats, which any back end has, and which takes weights that are inputs."""
    context, (columns, blocks), per_byte = data.context, tables[1].shape, 8 // bits
    nr = gemm.panel_width(context, "float32", data.shape[:1], columns)

    def definition(source: View, codes: View, scales: View, *given_zeros: View) -> Any:
        def term(row: Sequence[Any], _: Any, panel: Any, lane: Any, steps: Sequence[Any]) -> Any:
            place = steps[0] * (block // per_byte) + steps[1]
            byte = codes(panel, place, lane).astype("int32")
            zero = tirx.const(2 ** (bits - 1), "float32")
            if given_zeros:
                zero = given_zeros[0](panel, steps[0], lane).astype("float32")
            products = []
            for k in range(per_byte):
                code = ((byte >> (k * bits)) & (2**bits - 1)).astype("float32")
                weight = scalars.subtract(code, zero) * scales(panel, steps[0], lane)
                products.append(source(*row, place * per_byte + k) * weight)
            return sum(products[1:], products[0])

        return gemm.panel_reduction(
            context,
            "matmul_n_bits",
            rows=source.shape[:1],
            columns=columns,
            nr=nr,
            extents=[blocks, block // per_byte],
            term=term,
            product=gemm.Product("float32"),
        )

    panels = [gemm.packed(context, table.transpose(1, 0).value, nr) for table in tables]
    return context.emit.kernel(
        "matmul_n_bits", definition, data.value, *panels, fusion=Fusion.TAKES_EPILOGUE
    )


def _gather_block_quantized(context: Context, node: Node) -> Value:
    """Only the chosen rows are unpacked."""
    data, indices, bits = Tensor(context, node[0]), Tensor(context, node[1]), _bits(node)
    rank, block = len(data.shape), node.attributes.get("block_size", 128)
    axes = node.attributes.get("gather_axis", 0), node.attributes.get("quantize_axis", 1)
    if data.dtype != "uint8" or rank < 2 or [axis % rank for axis in axes] != [0, rank - 1]:
        raise Unsupported("it must gather integers on the first axis, with blocks along the last")
    if not dims.is_static(*data.shape):
        raise NeedsFixedShape("the sizes of its weights are symbolic")
    width = node.attributes.get("deploykit.width", data.shape[-1] * 8 // bits)
    if block < 1:
        raise Unsupported("its 'block_size' is not positive")
    count = dims.ceil_div(width, block)
    scales = data.like(context.emit.assume_shape(node[2], (*data.shape[:-1], count)))
    blocks = Tensor.range(context, width) / block
    codes = _unpacked(data.take(indices), bits, width).astype("float32")
    zeros = codes.like(scalar(2 ** (bits - 1), "float32"))
    if node.optional(3):
        chosen = _unpacked(data.like(node[3]).take(indices), bits, count)
        zeros = chosen.take(blocks, -1).astype("float32")
    return ((codes - zeros) * scales.take(indices).take(blocks, -1)).value


FLOAT32_CONVERTERS: dict[str, Converter] = {
    "GatherBlockQuantized": _gather_block_quantized,
    "MatMulNBits": _matmul_n_bits,
}
