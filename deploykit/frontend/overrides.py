"""Changes that the user asks for in a model: new weights, and inputs frozen to constants."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import onnx

from deploykit.data.array_files import digest_of, read_arrays
from deploykit.data.input_rules import check_inputs
from deploykit.data.tensors import Array, Tensors, TensorSpec
from deploykit.errors import InputError, suggest
from deploykit.frontend import graphs
from deploykit.frontend.signature import Shapes, input_specs
from deploykit.frontend.weight_files import check_weights, read_weights
from deploykit.support.files import PathLike

FROZEN = "deploykit.frozen_inputs"
"""In a model's metadata, as JSON: the digest of each input that was frozen."""


@dataclass(frozen=True)
class Overrides:
    shapes: Shapes = field(default_factory=dict)
    params: Path | None = None
    constants: Mapping[str, PathLike] = field(default_factory=dict)
    signature: str | None = None
    keeps_random_nodes: bool = False
    outputs: Sequence[str] = ()
    """Values at which to cut the model. With none, it keeps its own outputs."""


def replace_weights(model: onnx.ModelProto, path: Path) -> None:
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    stored |= {n.output[0]: n.attribute[0].t for n in model.graph.node if graphs.holds_tensor(n)}
    specs = {
        n: TensorSpec(n, graphs.dtype_name(t.data_type), tuple(t.dims)) for n, t in stored.items()
    }
    check_weights(given := read_weights(path), specs, path)
    for name, array in given.items():
        stored[name].CopyFrom(onnx.numpy_helper.from_array(array, name))


def cut_at(model: onnx.ModelProto, names: Sequence[str]) -> None:
    """Makes those values the outputs, and drops all that they do not need."""
    graph = model.graph
    made = [name for node in graph.node for name in node.output if name]
    check_has_values(names, [*(value.name for value in (*graph.output, *graph.input)), *made])
    declared = {value.name: value for value in (*graph.input, *graph.value_info, *graph.output)}
    outputs = [declared.get(name) or onnx.ValueInfoProto(name=name) for name in names]
    nodes = graphs.needed_nodes(graphs.sorted_nodes(graph), names)
    used = {*names, *(name for node in nodes for name in graphs.names_read(node))}
    graph.CopyFrom(
        onnx.helper.make_graph(
            nodes,
            graph.name or "cut",
            [value for value in graph.input if value.name in used],
            outputs,
            [tensor for tensor in graph.initializer if tensor.name in used],
        )
    )


def check_has_values(wanted: Sequence[str], names: Sequence[str]) -> None:
    for name in wanted:
        if name not in names:
            raise InputError(f"outputs: the model has no value '{name}'", suggest(name, names))


def freeze_inputs(model: onnx.ModelProto, files: Mapping[str, PathLike]) -> None:
    inputs = {value.name: value for value in model.graph.input}
    frozen = {}
    for name, file in files.items():
        if name not in inputs:
            raise InputError(f"--const: the model has no input '{name}'", suggest(name, inputs))
        if any(tensor.name == name for tensor in model.graph.initializer):
            raise InputError(f"--const: '{name}' is a weight", "Give it a new value with --params.")
        frozen[name] = read_constant(Path(file), inputs[name])
        model.graph.initializer.append(onnx.numpy_helper.from_array(frozen[name], name))
        model.graph.input.remove(inputs[name])
    model.ir_version = max(model.ir_version, 4)
    note_frozen(model, frozen)


def read_constant(file: Path, value: onnx.ValueInfoProto) -> Array:
    name = value.name
    given = {key: array for key, array in read_arrays(file, [name]).items() if key == name}
    is_declared = value.type.tensor_type.HasField("shape") or name not in given
    specs = input_specs([value], {} if is_declared else {name: given[name].shape})
    return check_inputs(given, specs, {}, str(file))[name]


def note_frozen(model: onnx.ModelProto, frozen: Tensors) -> None:
    digests = {name: digest_of(array) for name, array in frozen.items()}
    model.metadata_props.add(key=FROZEN, value=json.dumps(digests))
