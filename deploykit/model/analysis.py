"""What a graph implies about valid inputs, and about how exact its outputs can be."""

from collections import defaultdict

import ml_dtypes
import onnx

from deploykit.model import graphs
from deploykit.model.preparation import Graph
from deploykit.model.rounding import rounds
from deploykit.model.tensors import DLPACK_CODES, is_float

_MOVES_FIRST_INPUT = {
    *("Cast", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze"),
    *("Tile", "Transpose", "Unsqueeze"),
}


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


def coarsest_floats(graph: Graph) -> dict[str, str]:
    """For each output, the least precise floating-point type that its value passed through."""
    passed: dict[str, frozenset[str]] = defaultdict(frozenset)
    passed |= {spec.name: frozenset([spec.dtype]) for spec in graph.inputs + graph.weights}
    for node in graph.proto.graph.node:
        if node.op_type not in ("Shape", "Size"):
            types = frozenset(_cast_type(node)).union(*(passed[n] for n in graphs.names_read(node)))
            passed |= dict.fromkeys(node.output, types)
    floats = {name: [t for t in passed[name] if is_float(t)] for name in graph.output_names}
    return {name: coarsest(*types) for name, types in floats.items() if types}


def is_quantized(graph: Graph) -> bool:
    return any(map(rounds, graph.proto.graph.node))


def coarsest(*float_types: str) -> str:
    return max(float_types, key=lambda dtype: float(ml_dtypes.finfo(dtype).eps))


def _cast_type(node: onnx.NodeProto) -> list[str]:
    if node.op_type != "Cast":
        return []
    dtype = graphs.dtype_name(graphs.attributes(node).get("to", 0))
    return [dtype] if dtype in DLPACK_CODES else []
