"""Which converter serves which operator."""

from collections import defaultdict
from collections.abc import Sequence

import onnx

from deploykit.compiler.operators import (
    control,
    convolution,
    elementwise,
    indexing,
    matmul,
    movement,
    normalization,
    padding,
    pooling,
    quantization,
    recurrent,
    reduction,
    resizing,
    selection,
    spectral,
    transposed_convolution,
)
from deploykit.compiler.operators.context import Context, NeedsValue, Node, NotKnownYet
from deploykit.compiler.operators.functions import convert_by_definition, has_definition
from deploykit.compiler.operators.stock import convert_stock, stock_converters
from deploykit.compiler.values import Value
from deploykit.errors import InputError
from deploykit.model import graphs
from deploykit.model.preparation import Graph

_FAMILIES = (
    control,
    convolution,
    elementwise,
    indexing,
    matmul,
    movement,
    normalization,
    padding,
    pooling,
    recurrent,
    reduction,
    resizing,
    selection,
    spectral,
    transposed_convolution,
    # Last: it takes the products over, and passes on those that are not quantized.
    quantization,
)
_OWN = {("", name): convert for family in _FAMILIES for name, convert in family.CONVERTERS.items()}
_OWN |= {("com.microsoft", name): c for name, c in quantization.MICROSOFT_CONVERTERS.items()}

# onnx.reference lacks their old versions. Their converters build them of operators that do fold.
_BUILT_OF_OTHERS = {"DequantizeLinear", "QuantizeLinear"}
# TVM's converters for these go wrong at the edges, such as a variance of zero.
_DEFINED_BETTER = {"MeanVarianceNormalization", "RMSNormalization"}
_RANDOM = {"Bernoulli", "Dropout", "Multinomial"}
_RANDOM |= {f"Random{kind}{like}" for kind in ("Normal", "Uniform") for like in ("", "Like")}


def convert(context: Context, node: Node) -> Sequence[Value]:
    key = (node.proto.domain, node.proto.op_type)
    if not _has_converter(node.proto):
        raise ValueError("the operator is not supported")
    converter = _OWN.get(key)
    if not converter and (key not in stock_converters() or key[1] in _DEFINED_BETTER):
        converter = convert_by_definition
    try:
        result = converter(context, node) if converter else _by_tvm(context, node)
    except NotKnownYet:
        result = _by_tvm(context, node, "its shape, axes or bounds are not known until it runs")
    return result if isinstance(result, Sequence) else [result]


def _by_tvm(context: Context, node: Node, cause: str | None = None) -> list[Value]:
    try:
        return convert_stock(context, node)
    except Exception as error:  # TVM's converters fail with every type there is.
        raise NeedsValue(cause or str(error) or type(error).__name__) from error


def can_fold(node: onnx.NodeProto) -> bool:
    """Whether the node can be computed at build time, given constant inputs."""
    is_standard = node.domain == "" and onnx.defs.has(node.op_type)
    makes_tensors = not node.op_type.startswith(("Sequence", "Optional", "SplitToSequence"))
    return (
        is_standard
        and makes_tensors
        and node.op_type not in _RANDOM | _BUILT_OF_OTHERS
        and not graphs.subgraphs(node)
    )


def check_supported(graph: Graph) -> None:
    """Names every unsupported operator at once, so that nobody finds them one build at a time."""
    static = {spec.name for spec in graph.weights}
    unsupported: dict[str, list[str]] = defaultdict(list)
    for part in graphs.all_graphs(graph.proto.graph):
        static.update(tensor.name for tensor in part.initializer)
        for node in part.node:
            if can_fold(node) and static.issuperset(graphs.names_read(node)):
                static.update(node.output)
            elif not _has_converter(node):
                unsupported[f"{node.domain}.{node.op_type}".lstrip(".")].append(node.name)
    if unsupported:
        listing = "".join(
            f"\n  {op}: node '{nodes[0]}'" + (f" and {len(nodes) - 1} more" if nodes[1:] else "")
            for op, nodes in sorted(unsupported.items())
        )
        raise InputError(
            f"unsupported operators:{listing}",
            "Export the model without them, or cut them off and compute that part in your program.",
        )


def _has_converter(node: onnx.NodeProto) -> bool:
    key = (node.domain, node.op_type)
    return (
        key in _OWN
        or key in stock_converters()
        or (node.op_type not in _RANDOM and has_definition(node))
    )
