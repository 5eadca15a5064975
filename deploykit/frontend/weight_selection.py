"""Which of a model's stored tensors are weights, and which are part of its code."""

import math

import onnx

from deploykit.data.tensors import DLPACK_CODES, is_float
from deploykit.frontend import graphs
from deploykit.frontend.traits import READS_ONLY_SHAPE, traits_of

_LARGEST_INTEGER_CONSTANT = 64

# Inputs that look like weights, but decide a shape or act as an attribute.
_VALUE_INPUTS: dict[str, tuple[int, ...]] = {"Resize": (1, 2), "OneHot": (1, 2)}
_VALUE_INPUTS |= dict.fromkeys(("Upsample", "Split", "SplitToSequence", "Lookup"), (1,))
# Zero points are mostly zero, which saves work if the compiler can see it.
_ZERO_POINTS = {
    name: traits_of(name).quantized[-1].zero_point
    for name in (
        *("ConvInteger", "DequantizeLinear", "MatMulInteger"),
        *("QGemm", "QLinearConv", "QLinearMatMul"),
    )
}


def is_weight(tensor: onnx.TensorProto) -> bool:
    """Scalars and short integer lists are shapes, axes and limits: part of the code."""
    dtype = graphs.dtype_name(tensor.data_type)
    limit = 1 if is_float(dtype) else _LARGEST_INTEGER_CONSTANT
    return dtype in DLPACK_CODES and math.prod(tensor.dims) > limit


def names_needed_by_value(nodes: list[onnx.NodeProto]) -> set[str]:
    needed: set[str] = set()
    for node in reversed(nodes):
        for graph in graphs.subgraphs(node):
            needed |= names_needed_by_value(list(graph.node))
        positions = _VALUE_INPUTS.get(node.op_type, ())
        needed.update(name for i, name in enumerate(node.input) if name and i in positions)
        if needed.intersection(node.output) and node.op_type not in READS_ONLY_SHAPE:
            needed.update(graphs.names_read(node))
    zero_points = {
        name
        for node in nodes
        for position, name in enumerate(node.input)
        if position == _ZERO_POINTS.get(node.op_type)
    }
    made = {name for node in nodes for name in node.output}
    return needed | (zero_points - made)
