"""Cuts the part out of a graph that computes some of its values from others."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import onnx

from deploykit.data.tensors import Tensors, TensorSpec
from deploykit.frontend import graphs
from deploykit.frontend.preparation import Graph


@dataclass(frozen=True)
class Piece:
    nodes: list[onnx.NodeProto]
    inputs: list[str]
    stored: list[str]
    """The weights and constants that it reads."""
    outputs: list[str]


class Cutter:
    def __init__(self, graph: Graph) -> None:
        self._proto = graph.proto
        self._nodes = list(graph.proto.graph.node)
        self._makers = {name: i for i, node in enumerate(self._nodes) for name in node.output}
        self._constants = {tensor.name: tensor for tensor in graph.proto.graph.initializer}

    def cut(self, outputs: Sequence[str], known: Collection[str]) -> Piece:
        """Goes back from the outputs until it meets `known` values, which include the inputs."""
        waiting, seen, chosen = list(outputs), dict[str, None](), set[int]()
        while waiting:
            if (name := waiting.pop()) not in seen:
                seen[name] = None
                if name not in known and name in self._makers:
                    chosen.add(self._makers[name])
                    waiting += graphs.names_read(self._nodes[self._makers[name]])
        nodes = [self._nodes[i] for i in sorted(chosen)]
        made = {name for node in nodes for name in node.output}
        given = [name for name in seen if name not in made]
        inputs, stored = ([n for n in given if (n in known) == wanted] for wanted in (True, False))
        return Piece(nodes, inputs, stored, list(outputs))

    def model(
        self, piece: Piece, inputs: Sequence[TensorSpec], weights: Tensors
    ) -> onnx.ModelProto:
        stored = [
            self._constants.get(name) or onnx.numpy_helper.from_array(weights[name], name)
            for name in piece.stored
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in piece.outputs]
        declared = list(map(graphs.value_info, inputs))
        graph = onnx.helper.make_graph(piece.nodes, "piece", declared, outputs, stored)
        return onnx.ModelProto(
            ir_version=self._proto.ir_version, opset_import=self._proto.opset_import, graph=graph
        )


def specs_of(tensors: Tensors) -> list[TensorSpec]:
    return [TensorSpec(name, array.dtype.name, array.shape) for name, array in tensors.items()]
