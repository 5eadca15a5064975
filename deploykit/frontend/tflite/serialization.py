"""Turns the nodes that a builder has collected into an ONNX model."""

import hashlib
from collections.abc import Sequence
from typing import Any

import onnx

from deploykit.frontend import graphs, own_operators
from deploykit.frontend.tflite.builder import Body, Builder, Node, Value
from deploykit.frontend.tflite.inference import OPSET, type_of


def model_of(builder: Builder, inputs: Sequence[onnx.ValueInfoProto]) -> onnx.ModelProto:
    """Each value is given a name, and equal constants share an initializer."""
    return _Writer(builder).model(inputs)


class _Writer:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._constants: dict[object, onnx.TensorProto] = {}

    def model(self, inputs: Sequence[onnx.ValueInfoProto]) -> onnx.ModelProto:
        graph = self._graph(self._builder.body)
        graph.input.extend(inputs)
        stored = self._builder.stored.items()
        graph.initializer.extend(onnx.numpy_helper.from_array(a, name) for name, a in stored)
        graph.initializer.extend(self._constants.values())
        opsets = [("", OPSET), (own_operators.DOMAIN, own_operators.OPSET)]
        imports = [onnx.helper.make_opsetid(*opset) for opset in opsets]
        return onnx.ModelProto(ir_version=10, opset_import=imports, graph=graph)

    def _graph(self, body: Body) -> onnx.GraphProto:
        inputs = [self._declared(value) for value in body.inputs]
        nodes = [self._proto(node) for node in body.nodes]
        outputs = [self._declared(value) for value in body.outputs]
        return onnx.helper.make_graph(nodes, "translated", inputs, outputs)

    def _inner_graph(self, body: Body) -> onnx.GraphProto:
        """Only its results can be seen, so what they do not need is left out."""
        graph = self._graph(body)
        needed = graphs.needed_nodes(graph.node, [value.name for value in graph.output])
        return onnx.helper.make_graph(needed, graph.name, graph.input, graph.output)

    def _declared(self, value: Value) -> onnx.ValueInfoProto:
        return onnx.helper.make_value_info(self._name_of(value, "carried"), type_of(value))

    def _proto(self, node: Node) -> onnx.NodeProto:
        inputs = [self._name_of(value, node.name) if value else "" for value in node.inputs]
        attributes: dict[str, Any] = {
            name: self._inner_graph(item) if isinstance(item, Body) else item
            for name, item in node.attributes.items()
        }
        outputs = [self._name_of(value, f"{node.name}/{node.op_type}") for value in node.outputs]
        proto = onnx.helper.make_node(
            node.op_type, inputs, outputs, node.name, domain=node.domain, **attributes
        )
        for key, text in node.metadata.items():
            proto.metadata_props.add(key=key, value=text)
        return proto

    def _name_of(self, value: Value, otherwise: str) -> str:
        if value.array is None:
            value.name = value.name or self._builder.unique_name(otherwise)
            return value.name
        key = value.dtype, value.shape, hashlib.sha256(value.array.tobytes()).digest()
        if key not in self._constants:
            name = self._builder.unique_name(value.name or f"{otherwise}/constant")
            self._constants[key] = onnx.numpy_helper.from_array(value.array, name)
        return self._constants[key].name
