"""Reads and writes weights by name, in the files in which users keep them."""

from pathlib import Path

import numpy as np
import onnx

from deploykit.data.array_files import SAFETENSORS_TYPES, read_arrays, write_npz
from deploykit.data.legacy import refuse_graph_executor_file
from deploykit.data.params import read_params, write_params
from deploykit.data.tensors import (
    DLPACK_CODES,
    STORED_CODES,
    Array,
    Tensors,
    TensorSpec,
    format_shape,
    little_endian,
)
from deploykit.errors import InputError, suggest
from deploykit.frontend import graphs
from deploykit.frontend.loading import MAX_PROTOBUF_BYTES, load_model, to_array
from deploykit.frontend.tflite.file import read_stored_tensors
from deploykit.support.files import replacing

_TYPES = {
    ".params": set(STORED_CODES),
    ".npz": {*DLPACK_CODES, "complex64", "complex128"},
    ".safetensors": set(SAFETENSORS_TYPES.values()),
    ".onnx": {graphs.dtype_name(kind) for kind in onnx.helper.get_all_tensor_dtypes()} - {"string"},
}


def read_weights(path: Path) -> dict[str, Array]:
    refuse_graph_executor_file(path)
    if path.suffix.lower() == ".tflite":
        weights = read_stored_tensors(path)
    elif (suffix := _suffix(path)) == ".params":
        weights = read_params(path)
    elif suffix == ".onnx":
        weights = {tensor.name: to_array(tensor) for tensor in load_model(path).graph.initializer}
    else:
        weights = read_arrays(path, None)
    for name, array in weights.items():
        if not isinstance(array, np.ndarray) or not any(
            array.dtype.name in known for known in _TYPES.values()
        ):
            raise InputError(f"{path}: '{name}' is not an array of numbers")
    return {name: little_endian(array) for name, array in weights.items()}


def write_weights(path: Path, weights: Tensors) -> None:
    suffix = _suffix(path)
    for name, array in weights.items():
        if array.dtype.name not in _TYPES[suffix]:
            others = " or ".join(
                other for other, known in _TYPES.items() if array.dtype.name in known
            )
            raise InputError(
                f"{path}: {suffix} has no {array.dtype.name}, which '{name}' is", f"Use {others}."
            )
        if name in {".onnx": [""], ".safetensors": ["__metadata__"]}.get(suffix, []) or (
            suffix == ".npz" and "\0" in name
        ):
            raise InputError(f"{path}: {suffix} cannot hold the name {name!r}")
    if suffix == ".npz":
        write_npz(path, weights, exact=True)
        return
    with replacing(path) as draft:
        {".params": write_params, ".safetensors": _write_safetensors, ".onnx": _write_onnx}[suffix](
            draft, weights
        )


def _suffix(path: Path) -> str:
    if path.suffix.lower() not in _TYPES:
        raise InputError(
            f"{path}: unknown kind of weights file", "Use .npz, .safetensors, .params or .onnx."
        )
    return path.suffix.lower()


def _write_safetensors(path: Path, weights: Tensors) -> None:
    import safetensors.numpy

    path.write_bytes(safetensors.numpy.save(dict(weights)))


def _write_onnx(path: Path, weights: Tensors) -> None:
    """A model with no nodes, whose outputs are its initializers."""
    if not weights or sum(array.nbytes + 2**10 for array in weights.values()) > MAX_PROTOBUF_BYTES:
        raise InputError(
            "an ONNX file holds at least one weight, and at most 2 GB", "Use .safetensors."
        )
    tensors = [onnx.numpy_helper.from_array(array, name) for name, array in weights.items()]
    outputs = [onnx.helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in tensors]
    model = onnx.helper.make_model(onnx.helper.make_graph([], "weights", [], outputs, tensors))
    path.write_bytes(model.SerializeToString())


def check_weights(given: Tensors, specs: dict[str, TensorSpec], path: Path) -> None:
    if not given:
        raise InputError(f"{path}: it holds no weights")
    for name, array in given.items():
        if name not in specs:
            raise InputError(f"{path}: the model has no weight '{name}'", suggest(name, specs))
        if (array.dtype.name, array.shape) != (specs[name].dtype, specs[name].shape):
            found = f"{array.dtype.name} {format_shape(array.shape)}"
            raise InputError(f"{path}: the model's weight is {specs[name]}, not {found}")
