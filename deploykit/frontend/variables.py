"""Makes a model's variables into inputs and outputs, so that a device can carry them.

They are those of a TFLite file, the generator of random numbers, and the older rows of a sliding
window. Users see none of them.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace

import onnx

from deploykit.data.tensors import Array, Tensors, TensorSpec
from deploykit.frontend import graphs
from deploykit.frontend.loading import to_array
from deploykit.frontend.preparation import Graph, Model, split_model
from deploykit.frontend.quantized_ends import note_ends, quantized_ends
from deploykit.frontend.state_conversion import is_converted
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
    source = model.source.model if isinstance(model.source, Translated) else model.source
    if not isinstance(source, onnx.ModelProto) or not variable_pairs(source):
        return model
    proto, initial = exposed(source)
    # These have the sizes that the user fixed.
    declare_inputs(proto, model.graph.inputs)
    graph, weights = split_model(proto, {})
    note_ends(graph.proto, quantized_ends(model.graph.proto))
    for name, array in initial.items():
        graph.proto.graph.initializer.append(onnx.numpy_helper.from_array(array, _INITIAL + name))
    return replace(model, graph=graph, weights=weights)


def declare_inputs(model: onnx.ModelProto, specs: Iterable[TensorSpec]) -> None:
    declared = {spec.name: spec for spec in specs}
    for value in model.graph.input:
        if value.name in declared:
            value.CopyFrom(graphs.value_info(declared[value.name]))


def add_variable(model: onnx.ModelProto, name: str, initial: Array, final: str) -> None:
    model.graph.initializer.append(onnx.numpy_helper.from_array(initial, name))
    model.ir_version = max(model.ir_version, 4)
    list_variables(model, variable_pairs(model) | {name: final})


def list_variables(model: onnx.ModelProto, pairs: Mapping[str, str]) -> None:
    """Makes them the model's `variable_pairs`."""
    metadata = metadata_of(model)
    names = {each["initial"]: each["name"] for each in json.loads(metadata.get(STATE, "[]"))}
    listed = [{"name": names.get(a, a), "initial": a, "final": b} for a, b in pairs.items()]
    if listed or names:
        onnx.helper.set_model_props(model, {**metadata, STATE: json.dumps(listed)})


def with_initial_values(graph: Graph, values: Tensors) -> Graph:
    """A copy in which those of its variables start otherwise."""
    proto = onnx.ModelProto()
    proto.CopyFrom(graph.proto)
    stored = {tensor.name: tensor for tensor in proto.graph.initializer}
    for name, array in values.items():
        stored[_INITIAL + name].CopyFrom(onnx.numpy_helper.from_array(array, _INITIAL + name))
    return Graph(proto)


def variables_of(graph: Graph) -> dict[str, Array]:
    """The initial values of those that `with_variables` made its last inputs and outputs."""
    return {
        tensor.name.removeprefix(_INITIAL): to_array(tensor)
        for tensor in graph.proto.graph.initializer
        if tensor.name.startswith(_INITIAL)
    }


def public_inputs(graph: Graph) -> list[TensorSpec]:
    """Those that the user's file has."""
    variables = variables_of(graph)
    return [spec for spec in graph.inputs if spec.name not in variables]


def public_outputs(graph: Graph) -> list[str]:
    """The names of those that the user's file has. They come first."""
    finals = variable_pairs(graph.proto).values()
    return [name for name in graph.output_names if name not in finals and not is_converted(name)]


def whole_model(graph: Graph, weights: Tensors) -> onnx.ModelProto:
    """The model that the graph was prepared from, for a reference to run."""
    model = onnx.ModelProto()
    model.CopyFrom(graph.proto)
    del model.graph.input[len(public_inputs(graph)) :]
    del model.graph.output[len(public_outputs(graph)) :]
    for tensor in model.graph.initializer:
        tensor.name = tensor.name.removeprefix(_INITIAL)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(w, n) for n, w in weights.items())
    return model
