"""The passes that have data moved as integers, by taking its conversions past the move."""

import numpy as np
import onnx_ir as ir

from deploykit.compiler.graph import editing
from deploykit.compiler.graph.integer_only.scales import (
    Quantization,
    dequantized,
    number_of,
    quantization_of,
    quantizers,
)
from deploykit.frontend.traits import READS_ONLY_SHAPE, movers

_REARRANGING = movers("rearranges", "shuffles")
_SELECTING = movers("selects", "gathers")
_COMPARING = READS_ONLY_SHAPE | {"ArgMax", "ArgMin"}
"""Their results are the same for the integers."""
_EXTREMES = movers("picks extremes")


def sink_dequantizers(model: ir.Model) -> None:
    for node in list(model.graph.all_nodes()):
        source = editing.maker_of(editing.operand(node, 0), "DequantizeLinear")
        if source is None or node.domain not in ("", editing.DOMAIN):
            continue
        if (known := quantization_of(source)) is None:
            _sink_by_channel(node, source)
        elif node.op_type in _COMPARING:
            node.replace_input_with(0, source.inputs[0])
        elif _only_moves(node):
            if node.op_type == "Pad":
                fill = editing.constant(node, np.array(known.zero_point, known.dtype))
                editing.set_inputs(node, [*node.inputs[:2], fill, *node.inputs[3:]])
            operands = known.operands(node)
            node.replace_input_with(0, source.inputs[0])
            for result in node.outputs:
                editing.insert_after(result, source, operands)


def _sink_by_channel(node: ir.Node, source: ir.Node) -> None:
    """PyTorch transposes a linear layer's weights after it has dequantized them."""
    perm, axis = editing.attribute(node, "perm"), editing.attribute(source, "axis", 1)
    if node.op_type != "Transpose" or not perm or editing.attribute(source, "block_size"):
        return
    if -len(perm) <= axis < len(perm) and axis % len(perm) in perm:
        node.replace_input_with(0, source.inputs[0])
        moved = editing.insert_after(node.outputs[0], source, source.inputs[1:])
        editing.set_attributes(moved, axis=list(perm).index(axis % len(perm)))


def _only_moves(node: ir.Node) -> bool:
    """Whether each result is one of its first operand's elements, or zero."""
    if node.op_type == "Pad":
        fill = editing.operand(node, 2)
        return fill is None or number_of(fill) == 0
    if node.op_type == "Resize":
        coordinates = editing.attribute(node, "coordinate_transformation_mode")
        is_nearest = editing.attribute(node, "mode", "nearest") == "nearest"
        return bool(is_nearest and coordinates != "tf_crop_and_resize")
    if node.op_type == "MaxPool":
        # A dilated window may hold nothing but padding.
        return len(node.outputs) == 1 and set(editing.attribute(node, "dilations", ())) <= {1}
    return node.op_type in _REARRANGING | _SELECTING


def hoist_quantizers(model: ir.Model) -> None:
    pending = quantizers(model)
    _merge_equal(pending)
    while pending:
        node, known = pending.pop()
        move = editing.private_maker_of(node) if node.op_type == "QuantizeLinear" else None
        if move is None or len(move.outputs) > 1 or move.domain not in ("", editing.DOMAIN):
            continue
        inputs, positions = list(move.inputs), _data_positions(move)
        if not positions:
            continue
        for position in positions:
            operands = [inputs[position], *known.operands(node)]
            codes = inputs[position] = editing.insert_before(node, "QuantizeLinear", operands)
            pending.append((editing.producer_of(codes), known))
        editing.take_over(node, move, inputs)


def _merge_equal(found: list[tuple[ir.Node, Quantization]]) -> None:
    """Some exporters quantize a value again for each node that reads it."""
    first: dict[object, ir.Node] = {}
    for node, known in found:
        if (earlier := first.setdefault((node.graph, node.inputs[0], known), node)) is not node:
            editing.rewrite(node, "Identity", earlier.outputs)


def _data_positions(node: ir.Node) -> range | list[int]:
    """The operands that may be quantized in place of the result. Rounding keeps their order."""
    if node.op_type in _REARRANGING:
        return [0]
    if node.op_type == "Concat":
        return range(len(node.inputs))
    if node.op_type == "Where":
        return [1, 2]
    if node.op_type == "Pad":
        return [0, 2] if editing.operand(node, 2) is not None else []
    # Any other float may be NaN, which has no place in that order.
    if node.op_type in _EXTREMES and dequantized(node.inputs[0]):
        return [0]
    if node.op_type in ("Max", "Min") and all(map(dequantized, node.inputs)):
        return range(len(node.inputs))
    return []
