"""Where products of float16 are summed in float16, and how far that may move their results.

The compiler keeps within these figures, `verify` allows for them, and `quantize` judges with them.
"""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import onnx

from deploykit.frontend import graphs
from deploykit.frontend.analysis import is_quantized
from deploykit.frontend.preparation import Graph
from deploykit.frontend.traits import traits_of
from deploykit.profile.cpus import enabled_features, vector_unit
from deploykit.profile.schema import Profile

PASS = "Float16"
LONGEST_SUM = 192
"""Terms of one running total. A longer sum is cut into slices, whose totals are added up."""

_TERMS = "deploykit.half_sum"
# The RMS of the relative error of one rounding, over a binade.
_ROUNDING = 0.42 * 2.0**-11
# Winograd's F(2x2) rounds as a direct sum of up to twice the length does, and in its transforms.
_WINOGRAD_LENGTH, _OTHER_ROUNDINGS = 2, 12


def has_half_arithmetic(profile: Profile) -> bool:
    is_aarch64 = profile.architecture.name.startswith("aarch64") and not profile.gpu
    return is_aarch64 and bool(vector_unit(profile)) and "fullfp16" in enabled_features(profile)


def sums_in_float16(profile: Profile, graph: Graph, disabled_passes: Collection[str]) -> bool:
    """A quantized model is verified kernel by kernel, with no room for this rounding."""
    is_allowed = PASS not in disabled_passes and "Schedule" not in disabled_passes
    return has_half_arithmetic(profile) and is_allowed and not is_quantized(graph)


class SumErrors(NamedTuple):
    """A sum is off as if each term, and then the total, had these relative errors (RMS)."""

    of_terms: float
    of_total: float


def errors_of_sum(terms: int) -> SumErrors:
    """Each addition rounds the running total, which climbs to the sum and wanders on the way."""
    length = min(terms, LONGEST_SUM)
    slices = terms / length
    wandering = _WINOGRAD_LENGTH * (length + slices) / 2 + _OTHER_ROUNDINGS
    climbing = (length / slices + slices) / 3
    return SumErrors(_ROUNDING * math.sqrt(wandering), _ROUNDING * math.sqrt(climbing))


def with_half_sums_marked(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy in which each product of float16 says how many terms it sums."""
    marked = onnx.ModelProto.FromString(model.SerializeToString())
    shapes: dict[str, list[int]] = {}
    for graph in graphs.all_graphs(onnx.shape_inference.infer_shapes(model).graph):
        for value in (*graph.input, *graph.value_info, *graph.output):
            if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16:
                shapes[value.name] = [dim.dim_value for dim in value.type.tensor_type.shape.dim]
        for tensor in graph.initializer:
            if tensor.data_type == onnx.TensorProto.FLOAT16:
                shapes[tensor.name] = list(tensor.dims)
    for node in graphs.all_nodes(marked):
        is_product = traits_of(node.op_type).family in ("convolution", "matrix product")
        if is_product and len(node.output) == 1 and node.input[1] in shapes:
            terms = count_terms(node, shapes[node.input[1]] or [0])
            node.metadata_props.add(key=_TERMS, value=str(terms or LONGEST_SUM))
    return marked


def count_terms(product: onnx.NodeProto, weights: Sequence[int]) -> int:
    """In each of its sums, from the shape of its second operand."""
    if product.op_type == "ConvTranspose":
        return weights[0] * math.prod(weights[2:])
    if traits_of(product.op_type).family == "convolution":
        return math.prod(weights[1:])
    return weights[-1] if graphs.attributes(product).get("transB") else weights[-2:][0]


def errors_of(node: onnx.NodeProto) -> SumErrors | None:
    """None unless it is marked."""
    marks = [entry.value for entry in node.metadata_props if entry.key == _TERMS]
    return errors_of_sum(int(marks[0])) if marks else None
