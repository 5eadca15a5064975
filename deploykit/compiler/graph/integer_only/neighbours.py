"""The pass that notes which nodes a quantized layer may take over, by who else reads their values.

Their converters decide the rest, when shapes and types are known.
"""

import json

import onnx
import onnx_ir as ir

from deploykit.compiler.graph import editing

_SOLE_READER_OF = "deploykit.sole_reader_of"
_FEEDS_ONLY_LAYERS = "deploykit.feeds_only_layers"
_FEEDS_ONLY_ARG_MAX = "deploykit.feeds_only_arg_max"
_ALIASES = ("Identity", "Transpose")


def mark_neighbours(model: ir.Model) -> None:
    for node in model.graph.all_nodes():
        if _operator_of(node) in ("Add", "Lookup", "Sub", "WeightedSum") and node.domain:
            positions = [index for index in (0, 1) if _is_sole_reader(node, index)]
            node.metadata_props[_SOLE_READER_OF] = json.dumps(positions)
        elif node.op_type == "Concat" and _feeds_only_layers(node.outputs[0]):
            node.metadata_props[_FEEDS_ONLY_LAYERS] = ""
        elif node.op_type == "ArgMax" and editing.attribute(node, "axis") in (-1, 3):
            maker = editing.private_maker_of(node)
            if maker and maker.op_type == "Interpolate":
                maker.metadata_props[_FEEDS_ONLY_ARG_MAX] = ""


def is_sole_reader(node: onnx.NodeProto, index: int) -> bool:
    return index in json.loads(editing.metadata(node, _SOLE_READER_OF) or "[]")


def feeds_only_layers(node: onnx.NodeProto) -> bool:
    return editing.metadata(node, _FEEDS_ONLY_LAYERS) is not None


def feeds_only_arg_max(node: onnx.NodeProto) -> bool:
    return editing.metadata(node, _FEEDS_ONLY_ARG_MAX) is not None


def _operator_of(node: ir.Node) -> str:
    return str(editing.attribute(node, "operator")) if node.op_type == "Quantized" else node.op_type


def _is_sole_reader(node: ir.Node, index: int) -> bool:
    maker = editing.private_maker_of(node, index)
    return maker is not None and (maker.op_type not in _ALIASES or _is_sole_reader(maker, 0))


def _feeds_only_layers(value: ir.Value) -> bool:
    def is_layer(node: ir.Node) -> bool:
        if node.op_type in _ALIASES:
            return _feeds_only_layers(node.outputs[0])
        is_quantized_conv = bool(node.domain) and _operator_of(node) == "Conv"
        return is_quantized_conv or node.op_type in ("QLinearConv", "RequantizedConv")

    return not value.is_graph_output() and all(is_layer(use.node) for use in value.uses())
