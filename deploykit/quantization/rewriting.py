"""Rewrites that bring more of a float model within reach of integer kernels."""

from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np
import onnx

from deploykit.data.tensors import Array
from deploykit.frontend import graphs
from deploykit.frontend.loading import to_array
from deploykit.frontend.runner import ReferenceFailure
from deploykit.reference.onnx_runtimes import Reference


def inline_settled_branches(model: onnx.ModelProto) -> None:
    """Puts its taken branch in place of each If whose condition no input can change."""
    graph = model.graph
    while found := next(_settled_branches(model), None):
        position, branch = found
        nodes = list(graph.node)
        _make_names_unique(branch, _names_in(graph, nodes[position]), nodes[position].name)
        copies = [
            onnx.helper.make_node("Identity", [inner.name], [outer], f"Identity:{outer}")
            for inner, outer in zip(branch.output, nodes[position].output, strict=True)
        ]
        graph.initializer.extend(branch.initializer)
        _set_nodes(graph, [*nodes[:position], *branch.node, *copies, *nodes[position + 1 :]])


def _settled_branches(model: onnx.ModelProto) -> Iterator[tuple[int, onnx.GraphProto]]:
    nodes, stored = list(model.graph.node), model.graph.initializer
    inputs = {value.name for value in model.graph.input}
    for position, node in enumerate(nodes):
        if (node.domain, node.op_type) != ("", "If"):
            continue
        needed = graphs.needed_nodes(nodes[:position], node.input)
        read = {*node.input, *(name for each in needed for name in graphs.names_read(each))}
        if read & inputs:
            continue
        outputs = [onnx.ValueInfoProto(name=node.input[0])]
        graph = onnx.helper.make_graph(
            needed, "if", [], outputs, [t for t in stored if t.name in read]
        )
        piece = onnx.ModelProto(
            ir_version=model.ir_version, opset_import=model.opset_import, graph=graph
        )
        try:
            holds = Reference(piece, node.input).run({})[node.input[0]].all()
        except ReferenceFailure:
            continue
        yield position, graphs.attributes(node)["then_branch" if holds else "else_branch"]


def _names_in(graph: onnx.GraphProto, but: onnx.NodeProto) -> set[str]:
    """Of values, at any depth, but for those in one node's subgraphs."""
    others = list(graphs.nested_nodes(node for node in graph.node if node is not but))
    names = {name for node in (but, *others) for name in node.output}
    for part in (graph, *(inner for node in others for inner in graphs.subgraphs(node))):
        names.update(value.name for value in part.input)
        names.update(tensor.name for tensor in part.initializer)
    return names - {""}


def _make_names_unique(branch: onnx.GraphProto, taken: set[str], prefix: str) -> None:
    """Branches of different nodes may use the same names."""
    own = {name for node in branch.node for name in node.output}
    clashes = taken & own.union(tensor.name for tensor in branch.initializer)
    renamed = {name: f"{prefix}/{name}" for name in clashes}
    for part in graphs.all_graphs(branch):
        for value in (*part.input, *part.output, *part.value_info):
            value.name = renamed.get(value.name, value.name)
        for tensor in part.initializer:
            tensor.name = renamed.get(tensor.name, tensor.name)
        for node in part.node:
            for names in (node.input, node.output):
                names[:] = [renamed.get(name, name) for name in names]


def drop_boundless_clips(model: onnx.ModelProto) -> None:
    """TFLite keeps a layer's floats finite, as integers are anyway."""
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in model.graph.node:
        if (node.domain, node.op_type) == ("", "Clip") and len(node.input) == 3:
            low, high = (to_array(stored[n]).item() if n in stored else 0 for n in node.input[1:])
            if min(-low, high) >= np.finfo(np.float32).max:
                node.op_type = "Identity"
                del node.input[1:]


def fold_transposed_biases(model: onnx.ModelProto) -> None:
    """With channels last, a convolution's bias is added after a Transpose."""
    graph = model.graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    reads = Counter(name for node in graph.node for name in graphs.names_read(node))
    reads.update(value.name for value in graph.output)
    makers = {n: node for node in graph.node for n in node.output if reads[n] == 1}
    folded = set()
    for add in graph.node:
        if add.op_type != "Add" or add.input[1] not in stored or add.input[0] not in makers:
            continue
        turn, bias = makers[add.input[0]], to_array(stored[add.input[1]])
        layer = makers.get(turn.input[0]) if turn.op_type == "Transpose" else None
        if not layer or layer.op_type not in ("Conv", "ConvTranspose") or any(layer.input[2:]):
            continue
        weights, attributes = stored.get(layer.input[1]), graphs.attributes(layer)
        if not weights or graphs.attributes(turn).get("perm", [0])[-1] != 1:
            continue
        is_forward = layer.op_type == "Conv"
        channels = weights.dims[0] if is_forward else weights.dims[1] * attributes.get("group", 1)
        if bias.shape == (channels,):
            layer.input[2:] = [add.input[1]]
            turn.output[0] = add.output[0]
            folded.add(add.name)
    _set_nodes(graph, [node for node in graph.node if node.name not in folded])
    made = {name for node in graph.node for name in node.output}
    for position in reversed(range(len(graph.value_info))):
        if graph.value_info[position].name not in made:
            del graph.value_info[position]


def scale_by_products(model: onnx.ModelProto, ranks: Mapping[str, int]) -> None:
    """A division by a constant, and a BatchNormalization that follows no layer, become a Mul."""
    graph = model.graph
    stored = {tensor.name: tensor for tensor in graph.initializer}

    def operands(node: onnx.NodeProto) -> list[Array]:
        """Those after the first, if they are all float32 constants."""
        found = [stored.get(name) for name in node.input[1:]]
        floats = [t for t in found if t is not None and t.data_type == onnx.TensorProto.FLOAT]
        is_plain = not node.domain and len(node.output) == 1 and len(floats) == len(found)
        return [to_array(tensor).astype(np.float64) for tensor in floats] if is_plain else []

    def by_constant(op_type: str, x: str, array: Array, result: str, name: str) -> onnx.NodeProto:
        constant = f"{result}/{op_type}.operand"
        graph.initializer.append(
            onnx.numpy_helper.from_array(np.asarray(array, np.float32), constant)
        )
        return onnx.helper.make_node(op_type, [x, constant], [result], name)

    nodes = []
    for node in graph.node:
        if node.op_type == "Div" and (given := operands(node)) and np.abs(given[0]).min() > 1e-30:
            nodes.append(by_constant("Mul", node.input[0], 1 / given[0], node.output[0], node.name))
        elif (
            node.op_type == "BatchNormalization"
            and node.input[0] in ranks
            and (given := operands(node))
        ):
            shape = (-1, *[1] * (ranks[node.input[0]] - 2))
            scale, bias, mean, variance = (array.reshape(shape) for array in given)
            factor = scale / np.sqrt(variance + graphs.attributes(node).get("epsilon", 1e-5))
            result, scaled = node.output[0], f"{node.output[0]}/scaled"
            nodes.append(by_constant("Mul", node.input[0], factor, scaled, node.name))
            nodes.append(
                by_constant("Add", scaled, bias - mean * factor, result, f"{node.name}/Add")
            )
        else:
            nodes.append(node)
    _set_nodes(graph, nodes)


def _set_nodes(graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> None:
    copies = onnx.GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(copies.node)
