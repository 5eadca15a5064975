"""Small questions about ONNX graphs."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx

from deploykit.data.tensors import TensorSpec
from deploykit.errors import InputError
from deploykit.support.terminal import one_line


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [item.g for item in node.attribute if item.HasField("g")]


def all_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for subgraph in subgraphs(node):
            yield from all_graphs(subgraph)


def nested_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """The nodes, and those in their subgraphs."""
    for node in nodes:
        yield node
        for subgraph in subgraphs(node):
            yield from nested_nodes(subgraph.node)


def all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Those of the graph, its subgraphs and the model's functions."""
    yield from nested_nodes(model.graph.node)
    for function in model.functions:
        yield from nested_nodes(function.node)


def names_read(node: onnx.NodeProto) -> list[str]:
    """The node's inputs, and what its subgraphs take from outside."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        own = {name for inner in graph.node for name in inner.output}
        own |= _given_names(graph)
        read = [name for inner in graph.node for name in names_read(inner)]
        names += [name for name in (*read, *(o.name for o in graph.output)) if name not in own]
    return names


def _given_names(graph: onnx.GraphProto) -> set[str]:
    return {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}


def needed_nodes(nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]) -> list[onnx.NodeProto]:
    """Those of the sorted `nodes` on which the outputs depend."""
    wanted, needed = set(outputs), []
    for node in reversed(nodes):
        if wanted.intersection(node.output):
            wanted.update(names_read(node))
            needed.append(node)
    return needed[::-1]


def sorted_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Producers before consumers, otherwise in the file's order. Some tools save them unsorted."""
    given = _given_names(graph)
    missing = [set(names_read(node)) - given for node in graph.node]
    readers = defaultdict(list)
    for index, names in enumerate(missing):
        for name in names:
            readers[name].append(index)
    ready = [index for index, names in enumerate(missing) if not names]
    ordered = []
    while ready:
        ordered.append(graph.node[heapq.heappop(ready)])
        given.update(ordered[-1].output)
        for name in ordered[-1].output:
            for index in readers.pop(name, []):
                missing[index].remove(name)
                if not missing[index]:
                    heapq.heappush(ready, index)
    for node, names in zip(graph.node, missing, strict=True):
        if names:
            raise InputError(
                f"{describe(node)} reads '{min(names)}', which nothing before it makes"
            )
    for output in graph.output:
        if output.name not in given:
            raise InputError(f"nothing makes the output '{output.name}'")
    return ordered


def holds_tensor(node: onnx.NodeProto) -> bool:
    is_constant = (node.domain, node.op_type) == ("", "Constant")
    return is_constant and [item.name for item in node.attribute] == ["value"]


def describe(node: onnx.NodeProto) -> str:
    return one_line(f"node '{node.name}' ({node.op_type})")


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {item.name: _decoded(onnx.helper.get_attribute_value(item)) for item in node.attribute}


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return [_decoded(item) for item in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def opsets(model: onnx.ModelProto) -> dict[str, int]:
    return {("" if o.domain == "ai.onnx" else o.domain): o.version for o in model.opset_import}


def dtype_name(element_type: int) -> str:
    if element_type not in onnx.helper.get_all_tensor_dtypes():
        return "undefined"
    name = onnx.helper.tensor_dtype_to_np_dtype(element_type).name
    return "string" if name == "object" else name


def element_type(dtype: str) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def spec_of(value: onnx.ValueInfoProto) -> TensorSpec:
    """A dimension with neither size nor name comes out as an empty string."""
    tensor = value.type.tensor_type
    shape = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param
        for dim in tensor.shape.dim
    )
    return TensorSpec(value.name, dtype_name(tensor.elem_type), shape)


def value_info(spec: TensorSpec) -> onnx.ValueInfoProto:
    return onnx.helper.make_tensor_value_info(spec.name, element_type(spec.dtype), spec.shape)
