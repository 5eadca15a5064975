"""Rewrites 8-bit products of mixed sign as unsigned ones, which compute the same.

On x86 without VNNI, ONNX Runtime multiplies unsigned by signed bytes with an instruction that
saturates at 16 bits. Its answer is then wrong, and a right device would fail `verify`.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import onnx.inliner

from deploykit.frontend.graphs import all_graphs
from deploykit.frontend.traits import operators_where, traits_of

_BYTE_PRODUCTS = operators_where(lambda traits: traits.family and traits.quantized)
_SHIFT = 128


def has_byte_products(model: onnx.ModelProto) -> bool:
    bodies = [graph.node for graph in all_graphs(model.graph)] + [f.node for f in model.functions]
    return any(node.op_type in _BYTE_PRODUCTS for body in bodies for node in body)


def without_mixed_signs(model: onnx.ModelProto) -> onnx.ModelProto:
    flat = onnx.inliner.inline_local_functions(model) if model.functions else model
    result, inferred = onnx.ModelProto(), onnx.shape_inference.infer_shapes(flat)
    result.CopyFrom(flat)
    signed = set[str]()
    for graph in all_graphs(inferred.graph):
        signed |= {t.name for t in graph.initializer if t.data_type == onnx.TensorProto.INT8}
        values = (*graph.input, *graph.value_info, *graph.output)
        signed |= {v.name for v in values if v.type.tensor_type.elem_type == onnx.TensorProto.INT8}
    names = (f"deploykit.unsigned{number}" for number in itertools.count())
    # Inner graphs first, because storing a node copies the graphs in it.
    for graph in reversed(list(all_graphs(result.graph))):
        nodes = [new for node in graph.node for new in _rewritten(node, signed, names)]
        del graph.node[:]
        graph.node.extend(nodes)
    return result


def _factors(op_type: str) -> list[tuple[int, ...]]:
    """For each factor that the node takes as bytes, where it takes those and their zero point."""
    traits = traits_of(op_type)
    pairs = [(operand.values, operand.zero_point) for operand in traits.quantized]
    if traits.family == "recurrence":
        # Both weights multiply unsigned bytes that it makes itself.
        return [tuple(itertools.chain(*pairs))] if pairs else []
    return list(pairs) if op_type in _BYTE_PRODUCTS else []


def _rewritten(
    original: onnx.NodeProto, signed: set[str], names: Iterator[str]
) -> list[onnx.NodeProto]:
    node, nodes = onnx.NodeProto.FromString(original.SerializeToString()), list[onnx.NodeProto]()
    inputs = dict(enumerate(node.input))
    factors = [p for p in _factors(node.op_type) if any(inputs.get(i) in signed for i in p)]
    if len(factors) != 1:
        return [node]

    def emit(op_type: str, *operands: str, **attributes: Any) -> str:
        nodes.append(onnx.helper.make_node(op_type, operands, [next(names)], **attributes))
        return nodes[-1].output[0]

    shift = emit("Constant", value=onnx.numpy_helper.from_array(np.array(_SHIFT, np.int32)))
    for index in factors[0]:
        node.input.extend([""] * (index + 1 - len(node.input)))
        shifted = shift
        if node.input[index]:
            shifted = emit("Add", emit("Cast", node.input[index], to=onnx.TensorProto.INT32), shift)
        node.input[index] = emit("Cast", shifted, to=onnx.TensorProto.UINT8)
    return [*nodes, node]
