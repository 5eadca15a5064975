"""Collects the nodes and the constants that take the place of a model's own."""

from collections.abc import Collection

import onnx

from deploykit.data.tensors import Array
from deploykit.frontend import graphs


class Writer:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._model, self._stored = model, list(model.graph.initializer)
        parts = list(graphs.all_graphs(model.graph))
        self._taken = {value.name for part in parts for value in part.input}
        self._taken |= {tensor.name for part in parts for tensor in part.initializer}
        self._taken |= {x for part in parts for n in part.node for x in (n.name, *n.output)}

    def new_name(self, stem: str, kind: str) -> str:
        name = f"{stem}/{kind}"
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def constant(self, stem: str, kind: str, array: Array) -> str:
        name = self.new_name(stem, kind)
        self._stored.append(onnx.numpy_helper.from_array(array, name))
        return name

    def model(self, gone: Collection[str] = ()) -> onnx.ModelProto:
        """Without the constants that nothing reads, and the types of the values that are `gone`."""
        model = onnx.ModelProto.FromString(self._model.SerializeToString())
        graph = model.graph
        read = {value.name for value in graph.output}
        read.update(name for node in self.nodes for name in graphs.names_read(node))
        parts = onnx.GraphProto(
            node=self.nodes,
            initializer=[tensor for tensor in self._stored if tensor.name in read],
            value_info=[each for each in graph.value_info if each.name not in gone],
        )
        for field in ("node", "initializer", "value_info"):
            graph.ClearField(field)
        graph.MergeFrom(parts)
        return model
