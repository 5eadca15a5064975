"""Reads weights by name from the files in which users keep them."""

from pathlib import Path

from deploykit.errors import InputError, suggest
from deploykit.model.array_files import read_arrays
from deploykit.model.loading import load_model, to_array
from deploykit.model.params import read_params
from deploykit.model.tensors import Array, Tensors, TensorSpec, format_shape, little_endian


def read_weights(path: Path) -> dict[str, Array]:
    suffix = path.suffix.lower()
    if suffix == ".params":
        return read_params(path)
    if suffix == ".onnx":
        return {tensor.name: to_array(tensor) for tensor in load_model(path).graph.initializer}
    if suffix not in (".npz", ".safetensors"):
        raise InputError(
            f"{path}: unknown kind of weights file", "Use .npz, .safetensors, .params or .onnx."
        )
    return {name: little_endian(array) for name, array in read_arrays(path, None).items()}


def check_weights(given: Tensors, specs: dict[str, TensorSpec], path: Path) -> None:
    if not given:
        raise InputError(f"{path}: it holds no weights")
    for name, array in given.items():
        if name not in specs:
            raise InputError(f"{path}: the model has no weight '{name}'", suggest(name, specs))
        if (array.dtype.name, array.shape) != (specs[name].dtype, specs[name].shape):
            found = f"{array.dtype.name} {format_shape(array.shape)}"
            raise InputError(f"{path}: the model's weight is {specs[name]}, not {found}")
