"""Finds the scales and zero points of a model's integer inputs and outputs."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict

import numpy as np
import onnx

from deploykit.data.quantization import Ends, Quantization
from deploykit.data.tensors import Array, Tensors
from deploykit.frontend import graphs
from deploykit.frontend.loading import to_array
from deploykit.frontend.traits import operators_where, traits_of
from deploykit.frontend.translated import metadata_of

Scales = Mapping[str, tuple[float, int]]
"""The scale and zero point of each quantized input and output."""

_ENDS = "deploykit.quantized_ends"
_TYPES = ("int8", "uint8", "int16", "uint16")
# The operands whose integers each operator hands on as they are.
_MOVED: dict[str, slice] = {
    **{name: slice(*traits_of(name).moved) for name in operators_where(lambda t: t.moves)},
    **dict.fromkeys(("Clip", "Pad", "Resize"), slice(1)),
    **dict.fromkeys(("Max", "Min"), slice(None)),
    **dict.fromkeys(("ScatterElements", "ScatterND"), slice(0, 3, 2)),
}


def quantized_ends(model: onnx.ModelProto) -> Ends:
    """What `note_ends` recorded."""
    return {
        name: [
            Quantization(tuple(q["scales"]), tuple(q["zero_points"]), q["dtype"], q["axis"])
            for q in listed
        ]
        for name, listed in json.loads(metadata_of(model).get(_ENDS, "{}")).items()
    }


def scales_of(model: onnx.ModelProto) -> Scales:
    """Of the inputs and outputs that have one scale and one zero point."""
    return {
        name: (first.scales[0], first.zero_points[0])
        for name, (first, *others) in quantized_ends(model).items()
        if not others and len(first.scales) == len(first.zero_points) == 1
    }


def note_ends(model: onnx.ModelProto, ends: Ends) -> None:
    if ends:
        text = json.dumps({name: list(map(asdict, found)) for name, found in ends.items()})
        onnx.helper.set_model_props(model, {**metadata_of(model), _ENDS: text})


def find_ends(model: onnx.ModelProto, weights: Tensors) -> Ends:
    """An ONNX model states them in the nodes that read or make each end, or a moved copy of it."""
    nodes = list(graphs.nested_nodes(model.graph.node))
    stored: dict[str, Array | onnx.TensorProto] = dict(weights)
    for graph in graphs.all_graphs(model.graph):
        stored |= {tensor.name: tensor for tensor in graph.initializer}
    stored |= {node.output[0]: node.attribute[0].t for node in nodes if graphs.holds_tensor(node)}
    uses = defaultdict(list)
    copies = defaultdict(list)
    for node in nodes:
        for name, scale, zero_point in _quantized_values(node):
            uses[name].append((node, scale, zero_point))
        for first, second in _copies(node):
            if first and second and first not in stored and second not in stored:
                copies[first].append(second)
                copies[second].append(first)

    ends = {}
    for end in (*model.graph.input, *model.graph.output) if uses else ():
        dtype = graphs.spec_of(end).dtype
        if end.name in stored or dtype not in (*_TYPES, "undefined"):
            continue
        alike = _reached(end.name, copies)
        found = (_quantization(*use, stored, dtype) for name in alike for use in uses[name])
        if distinct := _distinct(list(filter(None, found))):
            ends[end.name] = distinct
    return ends


def _quantized_values(node: onnx.NodeProto) -> Iterator[tuple[str, str, str]]:
    """The names of each, of its scale and of its zero point. An absent one is empty."""
    inputs, traits = defaultdict(str, enumerate(node.input)), traits_of(node.op_type)
    for values, scale, zero_point in traits.quantized_among(len(node.input)):
        yield inputs[values], "" if scale is None else inputs[scale], inputs[zero_point]
    result = traits.result_scale
    if result is not None and inputs[result] and node.output:
        yield node.output[0], inputs[result], inputs[result + 1]


def _copies(node: onnx.NodeProto) -> Iterator[tuple[str, str]]:
    """Pairs of values whose integers mean the same."""
    if node.op_type in _MOVED:
        results = node.output if node.op_type == "Split" else node.output[:1]
        yield from ((x, y) for x in node.input[_MOVED[node.op_type]] for y in results)
    for body in graphs.subgraphs(node):
        # A Loop's body has a count and a flag before the rest.
        for outer, inner in ((node.input, body.input), (node.output, body.output)):
            yield from zip(reversed(outer), (value.name for value in reversed(inner)), strict=False)


def _reached(start: str, neighbours: Mapping[str, Sequence[str]]) -> list[str]:
    reached, waiting = {start: None}, [start]
    while waiting:
        new = [name for name in neighbours.get(waiting.pop(), ()) if name not in reached]
        reached |= dict.fromkeys(new)
        waiting += new
    return list(reached)


def _quantization(
    node: onnx.NodeProto,
    scale: str,
    zero_point: str,
    stored: Mapping[str, Array | onnx.TensorProto],
    dtype: str,
) -> Quantization | None:
    """None if the model computes it at run time."""

    def values(name: str) -> Array:
        found = stored[name]
        array = to_array(found) if isinstance(found, onnx.TensorProto) else found
        distinct = np.unique(array)
        return distinct if distinct.size == 1 else array.ravel()

    if any(name and name not in stored for name in (scale, zero_point)):
        return None
    attributes = graphs.attributes(node)
    zero_points = values(zero_point) if zero_point else np.zeros(1, int)
    if zero_point:
        dtype = zero_points.dtype.name
    elif node.op_type == "QuantizeLinear":
        dtype = graphs.dtype_name(attributes.get("output_dtype") or onnx.TensorProto.UINT8)
    scales = values(scale).astype(np.float32) if scale else np.zeros(0)
    if dtype not in _TYPES or not np.all((scales > 0) & np.isfinite(scales)):
        return None
    axis = attributes.get("axis", 1) if max(scales.size, zero_points.size) > 1 else 0
    return Quantization(tuple(scales.tolist()), tuple(zero_points.tolist()), dtype, axis)


def _distinct(found: Sequence[Quantization]) -> list[Quantization]:
    """A bare zero point says nothing new beside a scale with the same one."""
    scaled = {each.zero_points for each in found if each.scales}
    return list(dict.fromkeys(q for q in found if q.scales or q.zero_points not in scaled))
