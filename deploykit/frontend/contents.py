"""What a model holds, in the terms of the user's own file."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import onnx

from deploykit.data.tensors import NARROW_BITS, TensorSpec, is_float
from deploykit.frontend import graphs
from deploykit.frontend.analysis import has_quantized_values
from deploykit.frontend.inferred_shapes import output_specs
from deploykit.frontend.preparation import Graph
from deploykit.frontend.translated import USERS_OPERATOR
from deploykit.frontend.variables import public_inputs, public_outputs

_LONGEST_LIST = 64
_PASS_WEIGHTS_ON = (
    *("Cast", "Concat", "DequantizeLinear", "Identity", "Reshape", "Slice", "Squeeze"),
    *("Transpose", "Unsqueeze"),
)
# What the translation adds for outputs and variables.
_NO_OPERATORS = ("output", "variable")


@dataclass(frozen=True)
class Contents:
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    operators: Counter[str]
    weights: list[TensorSpec]
    is_quantized: bool
    unsupported: list[str] = field(default_factory=list)
    """The operators that the file's loader has no translation for."""


def contents_of(graph: Graph) -> Contents:
    kinds = [kind for _, kind in _operators(graph) if kind not in ("Constant", *_NO_OPERATORS)]
    return Contents(
        public_inputs(graph),
        output_specs(graph)[: len(public_outputs(graph))],
        Counter(kinds),
        weights_among(_stored(graph)),
        has_quantized_values(graph),
    )


def weights_among(stored: Iterable[TensorSpec]) -> list[TensorSpec]:
    """Scalars, and short lists of wide integers, are shapes, axes and limits."""

    def is_weight(spec: TensorSpec) -> bool:
        is_index = not is_float(spec.dtype) and spec.dtype.endswith(("32", "64"))
        return elements_of(spec) > (_LONGEST_LIST if is_index else 1)

    return [
        spec for spec in stored if spec.dtype not in ("string", "undefined") and is_weight(spec)
    ]


def elements_of(spec: TensorSpec) -> int:
    return math.prod(map(int, spec.shape))


def bytes_of(spec: TensorSpec) -> int:
    bits = NARROW_BITS.get(spec.dtype) or 8 * np.dtype(spec.dtype).itemsize
    return -(-elements_of(spec) * bits // 8)


def operator_by_node(graph: Graph) -> dict[str, str]:
    return dict(_operators(graph))


def weight_bytes_by_node(graph: Graph) -> Counter[str]:
    """Of the weights that each node reads, as they are or dequantized."""
    stored = weights_among(_stored(graph))
    behind = {spec.name: {spec} for spec in stored}
    read: dict[str, set[TensorSpec]] = {}
    for node in graphs.nested_nodes(graph.proto.graph.node):
        found = set[TensorSpec]().union(*(behind.get(name, ()) for name in node.input))
        moved = node.input if node.op_type == "Concat" else node.input[:1]
        if node.op_type in _PASS_WEIGHTS_ON and all(name in behind for name in moved):
            behind[node.output[0]] = found
        elif found:
            read.setdefault(node.name, set()).update(found)
    return Counter({name: sum(map(bytes_of, specs)) for name, specs in read.items()})


def _operators(graph: Graph) -> list[tuple[str, str]]:
    """Names and kinds. The nodes that translate one operator count once."""
    found = [(node.name, _kind(node)) for node in graphs.nested_nodes(graph.proto.graph.node)]
    return list(dict.fromkeys(found)) if graph.translated_from else found


def _kind(node: onnx.NodeProto) -> str:
    own = f"{node.domain}.{node.op_type}".lstrip(".")
    return next((mark.value for mark in node.metadata_props if mark.key == USERS_OPERATOR), own)


def _stored(graph: Graph) -> Iterator[TensorSpec]:
    yield from graph.weights
    for part in graphs.all_graphs(graph.proto.graph):
        tensors = {tensor.name: tensor for tensor in part.initializer}
        tensors |= {n.output[0]: n.attribute[0].t for n in part.node if graphs.holds_tensor(n)}
        for name, tensor in tensors.items():
            yield TensorSpec(name, graphs.dtype_name(tensor.data_type), tuple(tensor.dims))
