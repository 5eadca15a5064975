"""DynamicQuantizeLSTM, whose weights are bytes, and which quantizes its state at each step."""

from deploykit.compiler.building.context import Context, Converter, Node
from deploykit.compiler.building.tensor import Tensor
from deploykit.compiler.building.values import Value, from_dims
from deploykit.compiler.kernels.gemm import definition as gemm
from deploykit.compiler.kernels.quantized.tiles.tile import Tile
from deploykit.compiler.kernels.recurrent.cell import Cell
from deploykit.compiler.kernels.recurrent.dynamic import DynamicLayer, tile_for_one_row
from deploykit.compiler.operators.quantization import dynamic_matmul
from deploykit.compiler.operators.recurrent import biases_of, cells_of, optional_operands
from deploykit.compiler.tir import dims
from deploykit.errors import Unsupported

_USUAL = ["Sigmoid", "Tanh", "Tanh"]


def _lstm(context: Context, node: Node) -> list[Value]:
    cells = cells_of(node, "LSTM", 1)
    if any([each.name for each in cell.activations] != _USUAL for cell in cells):
        raise Unsupported("only its usual activations are supported")
    ways = [_one_way(context, node, cells, way) for way in range(len(cells))]
    joined = zip(zip(*ways, strict=True), (1, 0, 0), strict=True)
    return [context.apply("Concat", *parts, axis=axis) for parts, axis in joined]


def _one_way(context: Context, node: Node, cells: tuple[Cell, ...], way: int) -> list[Value]:
    backend, data = context.backend, Tensor(context, node[0])
    steps, batch, _ = data.shape
    operands = {
        name: value if name == "lengths" else data.like(value).cut(0, way, way + 1).value
        for name, value in optional_operands(context, node, cells, batch).items()
    }
    if lengths := operands.get("lengths"):
        # Steps that no sequence reaches have no say in the scale.
        is_used = Tensor.range(context, steps).along(0, 3) < data.like(lengths).reduce("Max", [0])
        data = data.replaced(~is_used, 0)
    own = {index: data.like(node[index]).take(way) for index in (1, 2, 8, 9, 10, 11)}
    biases = biases_of(context, node, cells)
    bias = (biases[0] + biases[1]).take(way).value if biases else None
    given = dynamic_matmul(context, data.value, (own[1].value, own[8].value, own[9].value), bias)
    tile = tile_for_one_row(backend.microkernels)
    operands = {"given": given, **operands, **_weights(tile, own[2], own[10], own[11])}
    lanes = backend.routine_lanes("float32")
    layer = DynamicLayer((cells[way],), tuple(operands), lanes, tile)
    return layer.emit(context, operands)


def _weights(tile: Tile, codes: Tensor, scales: Tensor, zero_points: Tensor) -> dict[str, Value]:
    """The recurrent weights, as `DynamicLayer` takes them."""
    (size, width), kr = codes.shape, tile.microkernel.kr
    shift = 128 if codes.dtype == "uint8" else 0
    signed = codes.astype("int32") - shift
    zero_points = (zero_points.astype("int32") - shift).apply("Expand", from_dims([width]))
    padded = signed.apply("Pad", from_dims([0, 0, dims.ceil_div(size, kr) * kr - size, 0]))
    panels = gemm.packed(codes.context, padded.astype("int8").reshape(-1, kr, width).value, tile.nr)
    return {
        "weights": codes.like(panels).transpose(0, 1, 3, 2).value,
        "scales": scales.apply("Expand", from_dims([width])).value,
        "zero_points": zero_points.value,
        "weight_sums": (signed - zero_points).reduce("Sum", [0], keep=False).value,
    }


MICROSOFT_CONVERTERS: dict[str, Converter] = {"DynamicQuantizeLSTM": _lstm}
