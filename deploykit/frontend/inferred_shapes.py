"""The types and shapes of a graph's values, as far as ONNX's inference finds them."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import onnx

from deploykit.data.tensors import TensorSpec
from deploykit.frontend import graphs
from deploykit.frontend.own_operators import has_own_operators, in_standard_operators
from deploykit.frontend.preparation import Graph

ANY_RANK = ("...",)


def inferred_specs(graph: Graph, sizes: Mapping[str, int] | None = None) -> dict[str, TensorSpec]:
    """Of the top-level values. `sizes` fixes symbolic dimensions, and '?' is an unknown one."""
    model = onnx.ModelProto.FromString(graph.proto.SerializeToString())
    model = in_standard_operators(model) if has_own_operators(model) else model
    symbols = {dim for spec in graph.inputs for dim in spec.shape}
    for value in (*model.graph.input, *model.graph.output):
        for dim in value.type.tensor_type.shape.dim:
            if sizes and dim.dim_param in sizes:
                dim.dim_value = sizes[dim.dim_param]
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    specs = {
        tensor.name: TensorSpec(tensor.name, graphs.dtype_name(tensor.data_type), (*tensor.dims,))
        for tensor in model.graph.initializer
    }
    for value in (*model.graph.output, *model.graph.value_info, *model.graph.input):
        spec = graphs.spec_of(value)
        shape = tuple(d if isinstance(d, int) or d in symbols else "?" for d in spec.shape)
        has_rank = value.type.tensor_type.HasField("shape")
        specs[spec.name] = replace(spec, shape=shape if has_rank else ANY_RANK)
    return specs


def output_specs(graph: Graph) -> list[TensorSpec]:
    specs = inferred_specs(graph)
    return [specs[name] for name in graph.output_names]
