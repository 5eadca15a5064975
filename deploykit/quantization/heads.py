"""The two ends of a graph: what comes before its first products, and after its last."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping

import onnx

from deploykit.frontend import graphs
from deploykit.frontend.traits import PRODUCTS, READS_ONLY_SHAPE
from deploykit.quantization.operators import MOVES, SELECTS, SQUASHES

Makers = Mapping[str, onnx.NodeProto]

_KEEP_SCORES = (*MOVES, "Cast", "DequantizeLinear", "QuantizeLinear")
# The least noise reorders their results, which then cannot be compared element by element.
_SELECTIONS = ("NonMaxSuppression", "NonZero", "TopK", "Compress")


def makers_of(model: onnx.ModelProto) -> dict[str, onnx.NodeProto]:
    return {name: node for node in model.graph.node for name in node.output if name}


def upstream(
    makers: Makers, names: Iterable[str], passes: Callable[[onnx.NodeProto], bool]
) -> set[str]:
    """Those values, and all from which they are made by nodes that the walk `passes`."""
    found, waiting = set[str](), list(names)
    while waiting:
        if (name := waiting.pop()) not in found:
            found.add(name)
            if name in makers and passes(makers[name]):
                waiting += makers[name].input
    return found


def downstream(model: onnx.ModelProto, names: Iterable[str]) -> set[str]:
    """Those values, and all that depend on their elements."""
    found = set(names)
    for node in graphs.sorted_nodes(model.graph):
        if node.op_type not in READS_ONLY_SHAPE and found.intersection(graphs.names_read(node)):
            found.update(filter(None, node.output))
    return found


def score_makers(makers: Makers, name: str) -> list[onnx.NodeProto]:
    """The nodes whose probabilities a value holds, perhaps as products of two."""
    return list(filter(_makes_scores, _sources(makers, name)))


def detections(model: onnx.ModelProto, squashes: Collection[str]) -> list[str]:
    """The judged values that hold such operators' scores, if the model gives other floats too."""
    makers, floats = makers_of(model), set(float_values(model))
    sources = {name: _sources(makers, name) for name in judged_values(model)}
    nodes = [node for found in sources.values() for node in found if node.output[0] in floats]
    if all(map(_makes_scores, nodes)):
        return []
    return [name for name, found in sources.items() if any(n.op_type in squashes for n in found)]


def _sources(makers: Makers, name: str) -> list[onnx.NodeProto]:
    """The nodes whose results are moved into a value, or multiplied as scores are."""

    def keeps_scores(node: onnx.NodeProto) -> bool:
        if node.op_type == "Mul":
            return all(score_makers(makers, operand) for operand in node.input)
        return node.op_type in _KEEP_SCORES

    nodes = (makers[each] for each in upstream(makers, [name], keeps_scores) if each in makers)
    return [node for node in nodes if not keeps_scores(node)]


def _makes_scores(node: onnx.NodeProto) -> bool:
    return node.op_type.endswith((*SQUASHES, "Classifier"))


def depth(model: onnx.ModelProto) -> int:
    """The most products on any path."""
    depths = defaultdict[str, int](int)
    for node in graphs.sorted_nodes(model.graph):
        before = max((depths[name] for name in graphs.names_read(node)), default=0)
        depths |= dict.fromkeys(filter(None, node.output), before + (node.op_type in PRODUCTS))
    return max(depths.values(), default=0)


def raw_values(model: onnx.ModelProto) -> set[str]:
    """The inputs, and what is made of them without a product."""
    results = (node.output[0] for node in model.graph.node if node.op_type in PRODUCTS)
    inputs = (value.name for value in model.graph.input)
    return downstream(model, inputs) - downstream(model, results)


def head_values(model: onnx.ModelProto) -> set[str]:
    """From the results of the last products, or from the last probabilities, to the outputs."""
    makers, ends = makers_of(model), (*PRODUCTS, *SQUASHES, *READS_ONLY_SHAPE)
    outputs = (value.name for value in model.graph.output)
    found = upstream(makers, outputs, lambda node: node.op_type not in ends)
    return {name for name in found if name in makers and makers[name].op_type not in SQUASHES}


def moved_into(model: onnx.ModelProto, output: str) -> set[str]:
    """An output, and the values whose elements are moved into it and go nowhere else."""
    reads = Counter(name for node in model.graph.node for name in graphs.names_read(node))
    reads.update(value.name for value in model.graph.output)
    makers, found, waiting = makers_of(model), set[str](), [output]
    while waiting:
        if reads[name := waiting.pop()] == 1 and name in makers:
            found.add(name)
            if makers[name].op_type in (*SELECTS, "Concat") and len(makers[name].output) == 1:
                waiting += makers[name].input
    return found


def selected_values(model: onnx.ModelProto) -> set[str]:
    """What follows from a selection, such as non-maximum suppression, that no product follows."""
    results = {node.output[0] for node in model.graph.node if node.op_type in PRODUCTS}
    selections = (node for node in model.graph.node if node.op_type in _SELECTIONS)
    tails = (downstream(model, node.output) for node in selections)
    return set[str]().union(*(tail for tail in tails if not tail & results))


def judged_values(model: onnx.ModelProto) -> list[str]:
    """The outputs. In place of those that a selection makes, the floats that it selects from."""
    selected, outputs = selected_values(model), [value.name for value in model.graph.output]
    floats = set(float_values(model))
    readers = (node for node in model.graph.node if selected.intersection(node.output))
    read = [name for node in readers for name in graphs.names_read(node) if name in floats]
    return [name for name in dict.fromkeys(outputs + read) if name not in selected] or outputs


def float_values(model: onnx.ModelProto) -> list[str]:
    """Those of float32 that depend on the inputs' elements. Arithmetic on sizes must stay exact."""
    graph = model.graph
    data = downstream(model, (value.name for value in graph.input))
    declared = {value.name: value for value in (*graph.input, *graph.value_info, *graph.output)}
    return [
        name
        for name, value in declared.items()
        if name in data and value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT
    ]
