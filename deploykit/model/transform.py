"""The transform from a model's source weights to the packed ones that its kernels read.

It is stored as an ONNX model: data that can be read safely and by any later release. Its inputs are
the source weights under their ONNX names, and its outputs are the entries of model.params.
"""

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from deploykit.model import graphs
from deploykit.model.loading import to_array
from deploykit.model.tensors import Array, Tensors

DOMAIN = "deploykit"
DOMAIN_VERSION = 1
PACK_PANELS = "PackPanels"


def apply_transform(transform: onnx.ModelProto, weights: Tensors) -> dict[str, Array]:
    graph, opsets = transform.graph, graphs.opsets(transform)
    values = {**weights, **{tensor.name: to_array(tensor) for tensor in graph.initializer}}
    readers_left = Counter(name for node in graph.node for name in node.input)
    readers_left.update(output.name for output in graph.output)
    for node in graph.node:
        results = evaluate(node, [values[name] if name else None for name in node.input], opsets)
        values.update(zip(node.output, results, strict=False))
        readers_left.subtract(node.input)
        for name in node.input:
            if not readers_left[name]:
                values.pop(name, None)
    specs = map(graphs.spec_of, graph.output)
    return {s.name: values[s.name].astype(s.dtype, copy=False) for s in specs}


def evaluate(
    node: onnx.NodeProto, inputs: Sequence[Array | None], opsets: Mapping[str, int]
) -> list[Array]:
    """Computes one node at build time."""
    if (node.domain, node.op_type) == (DOMAIN, PACK_PANELS):
        return [pack_panels(np.asarray(inputs[0]), **graphs.attributes(node))]
    from onnx.reference import ReferenceEvaluator

    feeds = {name: array for name, array in zip(node.input, inputs, strict=True) if name}
    # Only a function makes the evaluator honour an old operator set.
    outputs = [name for name in node.output if name]
    imports = [onnx.helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    function = onnx.helper.make_function("build", "node", list(feeds), outputs, [node], imports)
    with warnings.catch_warnings(action="ignore"):
        results = ReferenceEvaluator(function).run(None, feeds, attributes={})
    by_name = dict(zip(outputs, results, strict=True))
    return [np.asarray(by_name.get(name, 0)) for name in node.output]


def packed_shape(shape: Sequence[int], width: int, groups: int) -> tuple[int, ...]:
    return (groups * -(-shape[-1] // groups // width), *shape[:-1], width)


def pack_panels(weight: Array, width: int, groups: int) -> Array:
    """[..., columns] to [panel, ..., width]. Each group's last panel is filled with zeros."""
    grouped = weight.reshape(-1, groups, weight.shape[-1] // groups)
    padded = np.pad(grouped, [(0, 0), (0, 0), (0, -grouped.shape[-1] % width)])
    panels = padded.reshape(len(padded), -1, width).transpose(1, 0, 2)
    return np.ascontiguousarray(panels).reshape(packed_shape(weight.shape, width, groups))
