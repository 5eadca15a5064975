"""What a graph implies about valid inputs, and about how exact its outputs can be."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import ml_dtypes
import onnx

from deploykit.data.tensors import DLPACK_CODES, is_float
from deploykit.frontend import graphs
from deploykit.frontend.low_bit import rounds_by_block
from deploykit.frontend.preparation import Graph
from deploykit.frontend.traits import READS_ONLY_SHAPE, movers, traits_of
from deploykit.frontend.translated import ROUNDS, is_marked

_MOVES_FIRST_INPUT = movers("rearranges", "selects") | {"Cast"}
_CASTS = ("Cast", "CastLike")
_EXACT = movers("rearranges", "shuffles", "selects", "gathers", "joins") | {
    *("Abs", "Constant", "ConstantOfShape", "If", "Loop", "Neg", "Pad", "Scan", "Trilu"),
}
_GIVES_NO_FLOATS = {
    *("ArgMax", "ArgMin", "DynamicQuantizeLinear", "Equal", "Greater", "GreaterOrEqual", "IsInf"),
    *("IsNaN", "Less", "LessOrEqual", "NonMaxSuppression", "NonZero", "QuantizeLinear"),
}
_READ_QUANTIZED = {
    *("ConvInteger", "DequantizeLinear", "GatherBlockQuantized", "MatMulInteger"),
    *("MatMulIntegerToFloat", "MatMulNBits", "Requantize"),
}
_FLOATS = set(filter(is_float, DLPACK_CODES))


def index_limits(graph: Graph) -> dict[str, int]:
    """For each integer input that indexes a table, such as token ids, that table's length."""
    shapes = {spec.name: spec.shape for spec in graph.inputs + graph.weights}
    shapes |= {tensor.name: tuple(tensor.dims) for tensor in graph.proto.graph.initializer}
    origins: dict[str, set[str]] = defaultdict(set)
    origins |= {spec.name: {spec.name} for spec in graph.inputs if "int" in spec.dtype}
    limits: dict[str, int] = {}
    for node in graph.proto.graph.node:
        if not node.input:
            continue
        shape = shapes.get(node.input[0], ())
        if node.op_type in ("Cast", "Identity", "DequantizeLinear") and shape:
            shapes[node.output[0]] = shape
        if node.op_type in ("Gather", "GatherElements") and shape and len(node.input) > 1:
            length = shape[graphs.attributes(node).get("axis", 0) % len(shape)]
            if isinstance(length, int):
                limits |= {n: min(length, limits.get(n, length)) for n in origins[node.input[1]]}
        if node.op_type in _MOVES_FIRST_INPUT:
            origins |= dict.fromkeys(node.output, origins[node.input[0]])
    return limits


def coarsest_floats(graph: Graph, names: Sequence[str] | None = None) -> dict[str, str]:
    """For each output, or each of `names`, the least precise type that it was rounded to.

    A value that is only stored, moved or cast is the same on every side, however narrow its type.
    So a float16 weight that is cast to float32 does not count, and float16 arithmetic does.
    """
    dtypes = {spec.name: spec.dtype for spec in graph.inputs + graph.weights}
    rounded = _roundings(graph.proto.graph, dtypes, {})
    wanted = graph.output_names if names is None else names
    return {name: coarsest(*rounded[name]) for name in wanted if rounded.get(name)}


def _roundings(
    graph: onnx.GraphProto, dtypes: dict[str, str], outer: Mapping[str, frozenset[str]]
) -> dict[str, frozenset[str]]:
    """The floating-point types of the arithmetic behind each value. It adds to `dtypes`."""
    rounded = defaultdict[str, frozenset[str]](frozenset, outer)
    dtypes |= {tensor.name: graphs.dtype_name(tensor.data_type) for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type in READS_ONLY_SHAPE:
            continue
        sources = [name for name in node.input if name]
        types = frozenset[str]().union(*(rounded[name] for name in sources))
        for body in graphs.subgraphs(node):
            # Loop and Scan pass their last inputs on to their body's.
            passed = list(zip(reversed(body.input), reversed(node.input), strict=False))
            dtypes |= {value.name: dtypes[name] for value, name in passed if name in dtypes}
            inner = _roundings(body, dtypes, rounded)
            types = types.union(*(inner[value.name] for value in body.output))
        for position, name in enumerate(node.output):
            dtype = result_type(node, [dtypes.get(name, "") for name in node.input])
            for body in graphs.subgraphs(node):
                dtype = dtypes.get(body.output[position - len(node.output)].name, "")
            dtypes[name] = dtype
            is_exact = node.op_type in _EXACT or (node.op_type in _CASTS and not types)
            rounded[name] = types if is_exact or dtype not in _FLOATS else types | {dtype}
    return rounded


def result_type(node: onnx.NodeProto, operand_types: Sequence[str]) -> str:
    """The type of a node's results, supposing that they are floats. Empty if it cannot tell."""
    for attribute in node.attribute:
        if attribute.name in ("to", "dtype", "output_dtype", "output_datatype") and attribute.i:
            return graphs.dtype_name(attribute.i)
        if attribute.name == "value" and attribute.HasField("t"):
            return graphs.dtype_name(attribute.t.data_type)
    if node.op_type in ("CastLike", "DequantizeLinear"):
        return operand_types[1]
    if node.op_type in _GIVES_NO_FLOATS:
        return ""
    # The first operand of these is a condition or an index, and the later ones of others may be
    # floats of their own, such as Resize's scales.
    position = {"Where": 1, "OneHot": 2}.get(node.op_type, 0)
    return operand_types[position] if position < len(operand_types) else ""


def is_quantized(graph: Graph) -> bool:
    """Whether the last bit of a float can move a value by a whole step."""
    nodes = graph.proto.graph.node
    return any(map(rounds, nodes)) or any(is_marked(n, ROUNDS) for n in graphs.nested_nodes(nodes))


def has_quantized_values(graph: Graph) -> bool:
    """Whether any activation or weight is quantized."""
    kinds = {node.op_type for node in graphs.nested_nodes(graph.proto.graph.node)}
    return bool(kinds & _READ_QUANTIZED) or is_quantized(graph)


def coarsest(*float_types: str) -> str:
    return max(float_types, key=lambda dtype: float(ml_dtypes.finfo(dtype).eps))


def rounds(node: onnx.NodeProto) -> bool:
    return bool(traits_of(node.op_type).rounds) or rounds_by_block(node) or is_marked(node, ROUNDS)
