"""Lifts a model from operator sets 1 to 6, which no runtime keeps, to set 7.

ONNX's own converter refuses symbolic sizes, and leaves the slope of a PRelu on the wrong axis.
"""

from typing import Any

import numpy as np
import onnx
import onnx.version_converter

from deploykit.errors import InputError
from deploykit.frontend import graphs

OLDEST_OPSET = 7

_BINARY = {"Add", "And", "Div", "Equal", "Greater", "Less", "Mul", "Or", "Pow", "Sub", "Xor"}
_DROPPED = ("broadcast", "consumed_inputs", "is_test", "output_sequence")


def lift_opset(source: onnx.ModelProto) -> onnx.ModelProto:
    opset = graphs.opsets(source)[""]
    model = onnx.ModelProto()
    model.CopyFrom(source)
    model.ir_version = max(model.ir_version, 4)
    for entry in model.opset_import:
        if entry.domain in ("", "ai.onnx"):
            entry.version = OLDEST_OPSET
    # Inner graphs first, because storing a node copies the graphs in it.
    for graph in list(graphs.all_graphs(model.graph))[::-1]:
        _store(graph, [_lifted(node, opset, graph) for node in graph.node])
    ranks = _ranks(model)
    for graph in list(graphs.all_graphs(model.graph))[::-1]:
        _store(graph, [new for node in graph.node for new in _right_aligned(node, ranks)])
    return model


def at_opset(model: onnx.ModelProto, least: int) -> onnx.ModelProto:
    if graphs.opsets(model).get("", least) >= least:
        return model
    try:
        result = onnx.version_converter.convert_version(model, least)
    except (
        RuntimeError,
        onnx.version_converter.ConvertError,
        onnx.shape_inference.InferenceError,
    ) as error:
        raise InputError(
            f"it cannot be converted to operator set {least}: {str(error).splitlines()[0]}",
            f"Export it with an opset_version of {least} or more.",
        ) from error
    needed = onnx.helper.find_min_ir_version_for(result.opset_import, ignore_unknown=True)
    result.ir_version = max(result.ir_version, needed)
    return result


def _store(graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> None:
    del graph.node[:]
    graph.node.extend(nodes)


def _remade(node: onnx.NodeProto, inputs: list[str], attributes: dict[str, Any]) -> onnx.NodeProto:
    return onnx.helper.make_node(node.op_type, inputs, node.output, node.name, **attributes)


def _lifted(node: onnx.NodeProto, opset: int, graph: onnx.GraphProto) -> onnx.NodeProto:
    """The node in operator set 7, but for the axis along which it broadcasts."""
    if node.domain:
        return node
    given = graphs.attributes(node)
    attributes = {name: value for name, value in given.items() if name not in _DROPPED}
    inputs = list(node.input)
    if node.op_type in _BINARY and not given.get("broadcast"):
        attributes.pop("axis", None)
    elif node.op_type == "PRelu":
        attributes["axis"] = 1
    elif node.op_type == "Cast" and isinstance(given.get("to"), str):
        attributes["to"] = getattr(onnx.TensorProto, given["to"].upper(), 0)
    elif node.op_type == "Concat":
        attributes.setdefault("axis", 1)
    elif node.op_type == "Pad" and "paddings" in given:
        attributes["pads"] = attributes.pop("paddings")
    elif node.op_type in ("LpPool", "GlobalLpPool") and "p" in given:
        attributes["p"] = int(given["p"])
    elif node.op_type == "Reshape" and "shape" in given:
        inputs.append(f"{node.output[0]}:shape")
        shape = np.array(attributes.pop("shape"), np.int64)
        graph.initializer.append(onnx.numpy_helper.from_array(shape, inputs[-1]))
    elif node.op_type == "Upsample" and "scales" not in given:
        scales = [float(attributes.pop(f"{side}_scale", 1)) for side in ("height", "width")]
        attributes["scales"] = [1.0, 1.0, *scales]
        attributes["mode"] = given.get("mode", "nearest").replace("bilinear", "linear")
    elif node.op_type == "Selu" and opset < 6:
        attributes = {"alpha": 1.6732, "gamma": 1.0507} | attributes
    elif node.op_type == "Tile" and opset < 6:
        message = f"{graphs.describe(node)} is in the form of operator set 1"
        raise InputError(message, "Export the model again.")
    return _remade(node, inputs, attributes)


def _has_axis(node: onnx.NodeProto) -> bool:
    return node.op_type in {*_BINARY, "PRelu"} and "axis" in graphs.attributes(node)


def _ranks(model: onnx.ModelProto) -> dict[str, int]:
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    for node in filter(_has_axis, graphs.all_nodes(probe)):
        # The result has the shape of the first operand, whatever the second is.
        node.input[1] = node.input[0]
        node.ClearField("attribute")
    ranks: dict[str, int] = {}
    for graph in graphs.all_graphs(onnx.shape_inference.infer_shapes(probe).graph):
        ranks |= {tensor.name: len(tensor.dims) for tensor in graph.initializer}
        for value in (*graph.input, *graph.value_info, *graph.output):
            if value.type.tensor_type.HasField("shape"):
                ranks[value.name] = len(value.type.tensor_type.shape.dim)
    return ranks


def _right_aligned(node: onnx.NodeProto, ranks: dict[str, int]) -> list[onnx.NodeProto]:
    """The second operand used to start at `axis`. Now it ends at the last, so it gains axes."""
    if not _has_axis(node):
        return [node]
    first, second = node.input
    if not {first, second} <= ranks.keys():
        message = f"{graphs.describe(node)} broadcasts along an axis of a value of unknown rank"
        raise InputError(message, "Export the model again, with a newer operator set.")
    axis = graphs.attributes(node)["axis"]
    remaining = -axis if axis < 0 else ranks[first] - axis
    if remaining <= ranks[second]:
        return [_remade(node, [first, second], {})]
    aligned = f"{node.output[0]}:aligned"
    axes = list(range(ranks[second], remaining))
    unsqueeze = onnx.helper.make_node("Unsqueeze", [second], [aligned], aligned, axes=axes)
    return [unsqueeze, _remade(node, [first, aligned], {})]
