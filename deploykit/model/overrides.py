"""Changes that the user asks for in a model: new weights, and inputs frozen to constants."""

from collections.abc import Mapping
from pathlib import Path

import onnx

from deploykit.errors import InputError, suggest
from deploykit.model import graphs
from deploykit.model.array_files import read_arrays
from deploykit.model.signature import check_inputs, input_specs
from deploykit.model.tensors import TensorSpec
from deploykit.model.weight_files import check_weights, read_weights
from deploykit.support.files import PathLike


def replace_weights(model: onnx.ModelProto, path: Path) -> None:
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    stored |= {n.output[0]: n.attribute[0].t for n in model.graph.node if graphs.holds_tensor(n)}
    specs = {
        n: TensorSpec(n, graphs.dtype_name(t.data_type), tuple(t.dims)) for n, t in stored.items()
    }
    check_weights(given := read_weights(path), specs, path)
    for name, array in given.items():
        stored[name].CopyFrom(onnx.numpy_helper.from_array(array, name))


def freeze_inputs(model: onnx.ModelProto, files: Mapping[str, PathLike]) -> None:
    inputs = {value.name: value for value in model.graph.input}
    for name, file in files.items():
        if name not in inputs:
            raise InputError(f"--const: the model has no input '{name}'", suggest(name, inputs))
        if any(tensor.name == name for tensor in model.graph.initializer):
            raise InputError(f"--const: '{name}' is a weight", "Give it a new value with --params.")
        given = {key: a for key, a in read_arrays(Path(file), [name]).items() if key == name}
        declared = inputs[name].type.tensor_type.HasField("shape") or name not in given
        specs = input_specs([inputs[name]], {} if declared else {name: given[name].shape})
        array = check_inputs(given, specs, {}, str(file))[name]
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        model.graph.input.remove(inputs[name])
    model.ir_version = max(model.ir_version, 4)
