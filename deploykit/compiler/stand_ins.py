"""Made-up values for the tensors and attributes of a reproducer.

Only what the lists here name is kept: it gives a model its form, and was not learned from data.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import onnx

from deploykit.data.tensors import Array, is_float
from deploykit.frontend import graphs
from deploykit.frontend.data_dependence import DataDependence
from deploykit.frontend.preparation import Graph

LONGEST_KEPT = 64
_PLAIN_NUMBERS = (0, 0.5, 1, 2, 3, 6, math.inf)
_CLASSICAL = "ai.onnx.ml"

# Integers of the other operators are axes, modes and sizes.
_KEPT_CLASSICAL_INTEGERS = {
    *("aggregate_function", "max_map", "multi_class", "n_supports", "n_targets", "one_class"),
    *("post_transform", "targets", "zeros"),
}
_KEPT_TEXTS_AND_LISTS = {
    *("activation", "activations", "aggregate_function", "approximate", "auto_pad", "cast_to"),
    *("coordinate_transformation_mode", "direction", "equation", "format", "kernel_type", "mode"),
    *("keep_aspect_ratio_policy", "map_form", "nearest_mode", "norm", "padding_mode", "reduction"),
    *("post_transform", "round_mode", "rounding", "update_rule"),
    *("axes", "dilations", "directions", "ends", "kernel_shape", "output_padding", "output_shape"),
    *("paddings", "pads", "perm", "pooled_shape", "qkv_hidden_sizes", "scales", "shape", "split"),
    *("scan_input_axes", "scan_input_directions", "scan_output_axes", "scan_output_directions"),
    *("starts", "strides"),
    # How trees branch, and how many there are of each part.
    *("class_nodeids", "class_treeids", "nodes_falseleafs", "nodes_falsenodeids", "nodes_modes"),
    *("nodes_nodeids", "nodes_treeids", "nodes_trueleafs", "nodes_truenodeids", "target_nodeids"),
    *("target_treeids", "tree_roots", "inputdimensions", "ngram_counts", "vectors_per_class"),
}
# Each value must stay within the range that these have.
_POSITIONS = {
    *("class_ids", "leaf_targetids", "ngram_indexes", "nodes_featureids", "target_ids"),
    "nodes_missing_value_tracks_true",
}
_SETTINGS = ("activation_alpha", "activation_beta", "kernel_params")

# Where ONNX's own types do not show that an operand is a size, an axis or an index.
_OTHER_SIZE_OPERANDS: dict[str, Sequence[int]] = {
    "OneHot": (1,),
    "Range": (0, 1, 2),
    "Requantize": (2,),
    "Resize": (1, 2),
    "Split": (1,),
    "Upsample": (1,),
}
_SHAPE_ARITHMETIC = {
    *("Add", "Cast", "Ceil", "Concat", "Constant", "ConstantOfShape", "Div", "Equal", "Expand"),
    *("Floor", "Gather", "Identity", "Max", "Min", "Mod", "Mul", "Neg", "Range", "ReduceProd"),
    *("Reshape", "Slice", "Split", "Squeeze", "Sub", "Transpose", "Unsqueeze", "Where"),
}


def size_values(graph: Graph) -> set[str]:
    """The values that are sizes, axes or indices, or from which those are computed."""
    from_data, opsets = DataDependence(graph).values, graphs.opsets(graph.proto)
    stored = {
        tensor.name: tensor.data_type
        for part in graphs.all_graphs(graph.proto.graph)
        for tensor in part.initializer
    }
    nodes = list(graphs.nested_nodes(graph.proto.graph.node))
    stored |= {n.output[0]: n.attribute[0].t.data_type for n in nodes if graphs.holds_tensor(n)}
    sizes: set[str] = set()
    for node in reversed(nodes):
        positions = _size_positions(node, opsets)
        sizes.update(name for position, name in enumerate(node.input) if position in positions)
        if node.op_type not in _SHAPE_ARITHMETIC or sizes.isdisjoint(node.output):
            continue
        # Beside the data, only an int64 is taken for a size. A float there was learned.
        meets_data = not from_data.isdisjoint(node.input)
        sizes.update(
            name
            for name in node.input
            if not meets_data or name in from_data or stored.get(name) == onnx.TensorProto.INT64
        )
    return sizes


def _size_positions(node: onnx.NodeProto, opsets: dict[str, int]) -> Collection[int]:
    positions = set(_OTHER_SIZE_OPERANDS.get(node.op_type, ()))
    if onnx.defs.has(node.op_type, opsets.get(node.domain, 1), node.domain):
        schema = onnx.defs.get_schema(node.op_type, opsets.get(node.domain, 1), node.domain)
        for position, operand in enumerate(schema.inputs):
            if set(operand.types) - {"tensor(int32)"} == {"tensor(int64)"}:
                positions.add(position)
    return positions


def small_stand_in(array: Array) -> Array:
    """Ones, which are valid as scales, divisors and zero points. A plain number stays."""
    if array.dtype.kind in "OSU":
        return np.full(array.shape, "", object)
    is_plain = array.size == 1 and abs(array.astype(np.float64).item()) in _PLAIN_NUMBERS
    return array if is_plain else np.ones_like(array)


def attribute_stand_in(node: onnx.NodeProto, item: onnx.AttributeProto) -> onnx.AttributeProto:
    """For any attribute but a graph."""
    value: Any = onnx.helper.get_attribute_value(item)
    is_kept = item.name in _KEPT_TEXTS_AND_LISTS
    if item.type == item.INT:
        if node.domain == _CLASSICAL and item.name not in _KEPT_CLASSICAL_INTEGERS:
            value = -1
    elif item.type == item.FLOAT:
        value = 0.0 if node.domain == _CLASSICAL and math.isfinite(value) else _one_digit(value)
    elif item.type == item.STRING:
        value = value if is_kept else b""
    elif item.type == item.STRINGS:
        value = value if is_kept else [str(number).encode() for number in range(len(value))]
    elif item.type in (item.INTS, item.FLOATS):
        value = value if is_kept else _list_stand_in(item.name, np.array(value)).tolist()
    elif item.type == item.TENSOR:
        array = onnx.numpy_helper.to_array(value)
        if not is_kept:
            array = small_stand_in(array) if array.size == 1 else _list_stand_in(item.name, array)
        value = onnx.numpy_helper.from_array(array)
    else:
        return onnx.AttributeProto(name=item.name, type=item.type)
    return onnx.helper.make_attribute(item.name, value, attr_type=item.type)


def _list_stand_in(name: str, array: Array) -> Array:
    """Distinct numbers, as keys and classes must be."""
    numbers = np.arange(array.size).reshape(array.shape)
    if array.dtype.kind in "OSU":
        return numbers.astype(str).astype(object)
    if name in _SETTINGS:
        return np.array([_one_digit(number) for number in array])
    if name in _POSITIONS:
        return np.asarray(numbers % (array.max(initial=0) + 1), array.dtype)
    if is_float(array.dtype.name):
        # A NaN ends each set of a tree's categories.
        return np.where(np.isnan(array), np.nan, numbers + 1).astype(array.dtype)
    return numbers.astype(array.dtype)


def _one_digit(number: float) -> float:
    """Enough for an epsilon or a slope to act as it did."""
    return float(f"{number:.0e}")
