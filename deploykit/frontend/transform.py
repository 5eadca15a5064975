"""The transform from a model's source weights to the packed ones that its kernels read.

It is stored as an ONNX model: data that can be read safely and by any later release. Its inputs are
the source weights under their ONNX names, and its outputs are the entries of model.params.
"""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
import onnx

from deploykit.data.tensors import Array, Tensors
from deploykit.errors import InputError
from deploykit.frontend import (
    bounded_sums,
    constant_filters,
    dead_filters,
    graphs,
    low_bit,
    paired_weights,
    quantized_weights,
)
from deploykit.frontend.constants import evaluate
from deploykit.frontend.loading import to_array

DOMAIN = "deploykit"
DOMAIN_VERSION = 1
PACK_PANELS = "PackPanels"
FIXED_POINT = "FixedPoint"
PACK_DOT_PRODUCTS = "PackDotProducts"
PACK_ROTATED = "PackRotated"
PACK_PAIRS = "PackPairs"
PACK_UNSATURATED = "PackUnsaturated"
PACK_COLUMNS = "PackColumns"
PACK_CODES = "PackCodes"
SORT_FILTERS = "SortFilters"
REQUANTIZE_BIAS = "RequantizeBias"
BOUND_SUMS = "BoundSums"
SETTLE_FILTERS = "SettleFilters"


def apply_transform(transform: onnx.ModelProto, weights: Tensors) -> dict[str, Array]:
    graph = transform.graph
    opset = graphs.opsets(transform)[""]
    values = {**weights, **{tensor.name: to_array(tensor) for tensor in graph.initializer}}
    readers_left = Counter(name for node in graph.node for name in node.input)
    readers_left.update(output.name for output in graph.output)
    for node in graph.node:
        if node.domain == DOMAIN:
            operands = [values[name] for name in node.input]
            results = _OWN_STEPS[node.op_type](*operands, **graphs.attributes(node))
        else:
            results = evaluate(node, [values[name] if name else None for name in node.input], opset)
        values.update(zip(node.output, results, strict=False))
        readers_left.subtract(node.input)
        for name in node.input:
            if not readers_left[name]:
                values.pop(name, None)
    packed = {}
    for spec in map(graphs.spec_of, graph.output):
        if values[spec.name].shape != spec.shape:
            raise ValueError(f"{spec} came out with the shape {values[spec.name].shape}")
        packed[spec.name] = values[spec.name].astype(spec.dtype, copy=False)
    return packed


def packs_equally(first: onnx.ModelProto, second: onnx.ModelProto) -> bool:
    """Whether two transforms give the same packed weights, however each is written."""
    if first.graph == second.graph:
        return True
    kinds = [[value.type for value in model.graph.output] for model in (first, second)]
    if first.graph.input != second.graph.input or kinds[0] != kinds[1]:
        return False
    random = np.random.default_rng(0)
    weights = {}
    for spec in map(graphs.spec_of, first.graph.input):
        shape = tuple(map(int, spec.shape))
        weights[spec.name] = np.asarray(random.uniform(1, 100, shape)).astype(spec.dtype)
    try:
        packed = [apply_transform(model, weights).values() for model in (first, second)]
    except InputError:
        return False
    return all(a.tobytes() == b.tobytes() for a, b in zip(*packed, strict=True))


def packed_shape(shape: Sequence[int], width: int, groups: int) -> tuple[int, ...]:
    return (groups * -(-shape[-1] // groups // width), *shape[:-1], width)


def pack_panels(weight: Array, width: int, groups: int) -> Array:
    """[..., columns] to [panel, ..., width]. Each group's last panel is filled with zeros."""
    grouped = weight.reshape(-1, groups, weight.shape[-1] // groups)
    padded = np.pad(grouped, [(0, 0), (0, 0), (0, -grouped.shape[-1] % width)])
    panels = padded.reshape(len(padded), -1, width).transpose(1, 0, 2)
    return np.ascontiguousarray(panels).reshape(packed_shape(weight.shape, width, groups))


_OWN_STEPS: dict[str, Callable[..., list[Array]]] = {
    PACK_PANELS: lambda weight, **options: [pack_panels(weight, **options)],
    FIXED_POINT: quantized_weights.fixed_point,
    PACK_DOT_PRODUCTS: quantized_weights.pack_dot_products,
    PACK_ROTATED: quantized_weights.pack_rotated,
    PACK_PAIRS: quantized_weights.pack_pairs,
    PACK_UNSATURATED: paired_weights.pack_unsaturated,
    PACK_COLUMNS: quantized_weights.pack_columns,
    PACK_CODES: low_bit.pack_codes,
    SORT_FILTERS: dead_filters.sort_filters,
    REQUANTIZE_BIAS: dead_filters.requantize_bias,
    BOUND_SUMS: bounded_sums.bound_sums,
    SETTLE_FILTERS: constant_filters.settle_filters,
}
