"""Converts a state between its two ends, where they differ in type, scale or zero point.

The result is one more output of the graph, so the user's own keeps its scale.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from deploykit.data.quantization import Quantization
from deploykit.data.state import Conversion
from deploykit.data.tensors import TensorSpec, is_float
from deploykit.errors import InputError
from deploykit.frontend import graphs
from deploykit.frontend.inferred_shapes import output_specs
from deploykit.frontend.preparation import Graph
from deploykit.frontend.quantized_ends import quantized_ends
from deploykit.frontend.translated import mark_as_added

_CONVERTED = "deploykit.next/"
_FIRST_OPSET_WITH_16_BITS = 21
_CONTRIB = "com.microsoft"
_HINT = "Export the model with that state in floats, or as one tensor for each scale."


def converted_name(state_input: str) -> str:
    return _CONVERTED + state_input


def is_converted(output: str) -> bool:
    return output.startswith(_CONVERTED)


def input_quantization(graph: Graph, spec: TensorSpec) -> Quantization | None:
    """The one whose zero point the state starts at."""
    found = quantized_ends(graph.proto).get(spec.name)
    if not found:
        return None
    by_channel = any(len(each.zero_points) > 1 for each in found)
    has_free_size = any(isinstance(dim, str) for dim in spec.shape)
    is_ambiguous = len({each.zero_points for each in found}) > 1
    if is_ambiguous or (by_channel and (has_free_size or not _fits(found[0], spec))):
        raise InputError(f"--state: the parts of input {spec} differ in their zero points", _HINT)
    return found[0]


def needed_conversion(graph: Graph, spec: TensorSpec, output: TensorSpec) -> Conversion | None:
    """None if the output's bits can be fed back as they are, or if nothing relates their types."""
    ends = quantized_ends(graph.proto)
    taken, given = ends.get(spec.name, ()), ends.get(output.name, ())
    if taken and given:
        unscaled = not all(each.scales for each in (*taken, *given))
        zeros = {(each.zero_points, each.dtype) for each in (*taken, *given)}
        if set(taken) == set(given) or (unscaled and len(zeros) == 1):
            return None
    else:
        are_numbers = (taken or is_float(spec.dtype)) and (given or is_float(output.dtype))
        if spec.dtype == output.dtype or not are_numbers:
            return None
    for end, found in ((spec, taken), (output, given)):
        if len(found) > 1 or not all(each.scales and _fits(each, spec) for each in found):
            raise InputError(
                f"--state: '{output.name}' must be rescaled to feed '{spec.name}', "
                f"but '{end.name}' has no single scale",
                _HINT,
            )
    return Conversion(given[0] if given else None, taken[0] if taken else None, spec.dtype)


def with_conversions(graph: Graph, pairs: Mapping[str, str]) -> Graph:
    """The graph with a last output for each pair that needs one."""
    present = graph.output_names
    pairs = {name: output for name, output in pairs.items() if converted_name(name) not in present}
    if not pairs:
        return graph
    inputs = {spec.name: spec for spec in graph.inputs}
    outputs = {spec.name: spec for spec in output_specs(graph)}
    model = onnx.ModelProto()
    model.CopyFrom(graph.proto)
    for name, output in pairs.items():
        if conversion := needed_conversion(graph, inputs[name], outputs[output]):
            _append(model, conversion, output, converted_name(name))
    return Graph(model)


def _fits(quantization: Quantization, spec: TensorSpec) -> bool:
    """Whether it has one scale, or one for each channel of the state. A moved copy's may not."""
    channels = max(len(quantization.scales), len(quantization.zero_points))
    return channels == 1 or spec.shape[quantization.axis :][:1] == (channels,)


def _append(model: onnx.ModelProto, conversion: Conversion, output: str, result: str) -> None:
    graph, value = model.graph, output

    def emit(op_type: str, *constants: Any, **attributes: Any) -> None:
        nonlocal value
        name = f"{result}:{len(graph.node)}"
        operands = [f"{name}:{position}" for position in range(len(constants))]
        graph.initializer.extend(map(onnx.numpy_helper.from_array, constants, operands))
        node = onnx.helper.make_node(op_type, [value, *operands], [name], name, **attributes)
        mark_as_added(node)
        graph.node.append(node)
        value = name

    def emit_scaling(op_type: str, quantization: Quantization) -> None:
        scales, zero_points = np.broadcast_arrays(
            np.array(quantization.scales, np.float32),
            np.array(quantization.zero_points, quantization.dtype),
        )
        attributes: dict[str, Any] = {"axis": quantization.axis} if scales.size > 1 else {}
        opsets = graphs.opsets(model)
        if zero_points.itemsize == 2 and opsets.get("", 0) < _FIRST_OPSET_WITH_16_BITS:
            attributes["domain"] = _CONTRIB
            if _CONTRIB not in opsets:
                model.opset_import.add(domain=_CONTRIB, version=1)
        emit(op_type, scales.squeeze(), zero_points.squeeze(), **attributes)

    if conversion.output:
        emit_scaling("DequantizeLinear", conversion.output)
    elif conversion.input:
        emit("Cast", to=onnx.TensorProto.FLOAT)
    if conversion.input:
        emit_scaling("QuantizeLinear", conversion.input)
    else:
        emit("Cast", to=graphs.element_type(conversion.dtype))
    graph.node[-1].output[0] = result
    graph.output.append(onnx.ValueInfoProto(name=result))
