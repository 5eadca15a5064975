"""Spells out how MatMulNBits rounds its input to int8, where its `accuracy_level` asks for that.

ONNX Runtime does so only for some CPUs and forms of weights, and on ARM may scale whole rows. So
the reference rounds each block with standard operators, and then multiplies exactly.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx
import onnx.inliner

from deploykit.data.tensors import Array
from deploykit.frontend import graphs
from deploykit.frontend.low_bit import LARGEST_STEP, LEAST_MAGNITUDE, ROUNDER, rounds_by_block


def has_accuracy_levels(model: onnx.ModelProto) -> bool:
    bodies = [g.node for g in graphs.all_graphs(model.graph)] + [f.node for f in model.functions]
    return any(_level(node) for body in bodies for node in body)


def _level(node: onnx.NodeProto) -> onnx.AttributeProto | None:
    return next((a for a in node.attribute if a.name == "accuracy_level" and a.i > 1), None)


def with_rounding_spelled_out(model: onnx.ModelProto) -> onnx.ModelProto:
    result = onnx.ModelProto()
    result.CopyFrom(onnx.inliner.inline_local_functions(model) if model.functions else model)
    opset, types = graphs.opsets(result)[""], _element_types(result)
    names = (f"deploykit.rounded{number}" for number in itertools.count())
    # Inner graphs first, because storing a node copies the graphs in it.
    for graph in reversed(list(graphs.all_graphs(result.graph))):
        nodes = [new for node in graph.node for new in _rewritten(node, opset, types, names)]
        del graph.node[:]
        graph.node.extend(nodes)
    return result


def _element_types(model: onnx.ModelProto) -> dict[str, int]:
    types: dict[str, int] = {}
    for graph in graphs.all_graphs(onnx.shape_inference.infer_shapes(model).graph):
        types |= {v.name: v.type.tensor_type.elem_type for v in (*graph.input, *graph.value_info)}
        types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    return types


def _rewritten(
    original: onnx.NodeProto, opset: int, types: Mapping[str, int], names: Iterator[str]
) -> list[onnx.NodeProto]:
    node, nodes = onnx.NodeProto.FromString(original.SerializeToString()), list[onnx.NodeProto]()
    if level := _level(node):
        level.i = 0
    if not rounds_by_block(original):
        return [node]

    def emit(op_type: str, *operands: str | Array, **attributes: Any) -> str:
        inputs = [
            x if isinstance(x, str) else emit("Constant", value=onnx.numpy_helper.from_array(x))
            for x in operands
        ]
        nodes.append(onnx.helper.make_node(op_type, inputs, [next(names)], **attributes))
        return nodes[-1].output[0]

    attributes, data = graphs.attributes(node), node.input[0]
    depth, block = attributes["K"], attributes["block_size"]
    # A short last block repeats its last element. These operators are in every operator set.
    places = np.arange(depth + -depth % block).clip(max=depth - 1).reshape(-1, block)
    values = emit("Cast", data, to=onnx.TensorProto.FLOAT)
    magnitudes = emit("Gather", emit("Abs", values), places, axis=-1)
    if opset >= 18:
        largest = emit("ReduceMax", magnitudes, np.array([-1]), keepdims=0)
    else:
        largest = emit("ReduceMax", magnitudes, axes=[-1], keepdims=0)
    largest = emit("Gather", largest, np.arange(depth) // block, axis=-1)
    largest = emit("Add", largest, np.array(LEAST_MAGNITUDE, np.float32))
    steps, rounder = np.array(LARGEST_STEP, np.float32), np.array(ROUNDER, np.float32)
    scaled = emit("Mul", values, emit("Div", steps, largest))
    integers = emit("Sub", emit("Add", scaled, rounder), rounder)
    rounded = emit("Mul", integers, emit("Div", largest, steps))
    node.input[0] = emit("Cast", rounded, to=types.get(node.input[2], onnx.TensorProto.FLOAT))
    return [*nodes, node]
