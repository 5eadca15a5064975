"""Makes a translated model's variables into inputs and outputs, so that a device can carry them."""

import json
from dataclasses import replace

import onnx

from deploykit.data.tensors import Array, TensorSpec
from deploykit.frontend import graphs
from deploykit.frontend.loading import to_array
from deploykit.frontend.preparation import Graph, Model, split_model
from deploykit.frontend.translated import STATE, Translated, metadata_of

_INITIAL = "deploykit.initial/"
"""Starts the name of the constant, which no node reads, that keeps a variable's initial value."""


def variable_pairs(model: onnx.ModelProto) -> dict[str, str]:
    """For each variable, the value that a run starts with and the one that it ends with."""
    listed = json.loads(metadata_of(model).get(STATE, "[]"))
    return {variable["initial"]: variable["final"] for variable in listed}


def exposed(model: onnx.ModelProto) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """A copy whose last inputs and outputs are its variables, and their initial values."""
    result = onnx.ModelProto()
    result.CopyFrom(model)
    stored = {tensor.name: tensor for tensor in result.graph.initializer}
    initial = {}
    for name, final in variable_pairs(model).items():
        initial[name] = array = to_array(stored[name])
        result.graph.initializer.remove(stored[name])
        spec = TensorSpec(name, array.dtype.name, array.shape)
        result.graph.input.append(graphs.value_info(spec))
        result.graph.output.append(onnx.ValueInfoProto(name=final))
    return result, initial


def with_variables(model: Model) -> Model:
    """The model with variables in its graph. Its source, which references run, stays as it is."""
    if not isinstance(model.source, Translated) or not variable_pairs(model.source.model):
        return model
    proto, initial = exposed(model.source.model)
    graph, weights = split_model(proto, {})
    for name, array in initial.items():
        graph.proto.graph.initializer.append(onnx.numpy_helper.from_array(array, _INITIAL + name))
    return replace(model, graph=graph, weights=weights)


def variables_of(graph: Graph) -> dict[str, Array]:
    """The initial values of those that `with_variables` made its last inputs and outputs."""
    return {
        tensor.name.removeprefix(_INITIAL): to_array(tensor)
        for tensor in graph.proto.graph.initializer
        if tensor.name.startswith(_INITIAL)
    }
