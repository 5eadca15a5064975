"""Reads an ONNX file, and says plainly what is wrong with a bad one."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from deploykit.data.tensors import Array
from deploykit.errors import InputError
from deploykit.frontend.foreign_files import refuse_foreign_file
from deploykit.frontend.graphs import all_graphs, all_nodes
from deploykit.support.files import check_readable

MAX_PROTOBUF_BYTES = 2**31 - 1
MAX_SPARSE_BYTES = 2**30
"""Of all of a model's sparse tensors, once their zeros are written out."""


def load_model(path: Path) -> onnx.ModelProto:
    """The model, with any external data read in and any sparse tensor written out."""
    check_readable(path, "model", MAX_PROTOBUF_BYTES)
    refuse_foreign_file(path)
    hint = "Export or download it again."
    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except DecodeError as error:
        raise InputError(f"{path}: not an ONNX model, or a truncated one", hint) from error
    # A file cut between two fields still parses. The operator sets are stored after the graph.
    if not model.graph.output or not model.opset_import:
        raise InputError(f"{path}: not an ONNX model, or a truncated one", hint)
    for tensor in _stored_tensors(model):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            _read_external_data(tensor, path)
    _densify(model, path)
    return model


def external_files(path: Path) -> list[Path]:
    """The files that hold a model's external data. A file that is no ONNX model has none."""
    check_readable(path, "model", MAX_PROTOBUF_BYTES)
    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except DecodeError:
        return []
    stored = (t for t in _stored_tensors(model) if t.data_location == onnx.TensorProto.EXTERNAL)
    return sorted({path.parent / _location(tensor) for tensor in stored})


def to_array(tensor: onnx.TensorProto) -> Array:
    try:
        return onnx.numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"the data of tensor '{tensor.name}' is damaged: {error}") from error


def _stored_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    for graph in all_graphs(model.graph):
        yield from graph.initializer
    for node in all_nodes(model):
        yield from (item.t for item in node.attribute if item.HasField("t"))
    for _, sparse in _sparse_tensors(model):
        yield from (sparse.values, sparse.indices)


def _sparse_tensors(model: onnx.ModelProto) -> Iterator[tuple[str, onnx.SparseTensorProto]]:
    for graph in all_graphs(model.graph):
        yield from ((sparse.values.name, sparse) for sparse in graph.sparse_initializer)
    for node in all_nodes(model):
        for item in node.attribute:
            if item.name == "sparse_value":
                yield node.name or "".join(node.output), item.sparse_tensor


def _densify(model: onnx.ModelProto, path: Path) -> None:
    total = 0
    for name, sparse in _sparse_tensors(model):
        total += abs(math.prod(sparse.dims)) * to_array(sparse.values).itemsize
        if total > MAX_SPARSE_BYTES:
            raise InputError(
                f"{path}: with '{name}', its sparse tensors stand for {total:,} bytes, "
                f"and the limit is {MAX_SPARSE_BYTES:,}"
            )
    for graph in all_graphs(model.graph):
        graph.initializer.extend(_dense(sparse) for sparse in graph.sparse_initializer)
        graph.ClearField("sparse_initializer")
    for node in all_nodes(model):
        for item in node.attribute:
            if item.name == "sparse_value":
                item.CopyFrom(onnx.helper.make_attribute("value", _dense(item.sparse_tensor)))


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    name, values, indices = sparse.values.name, to_array(sparse.values), to_array(sparse.indices)
    try:
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        if indices.ndim == 2:
            dense[tuple(indices.T)] = values
        else:
            dense.reshape(-1)[indices] = values
    except (IndexError, ValueError) as error:
        raise InputError(f"the sparse tensor '{name}' is damaged: {error}") from error
    return onnx.numpy_helper.from_array(dense, name)


def _location(tensor: onnx.TensorProto) -> Path:
    fields = {entry.key: entry.value for entry in tensor.external_data}
    return Path(fields.get("location", "").replace("\\", "/"))


def _read_external_data(tensor: onnx.TensorProto, model_path: Path) -> None:
    # onnx's own loader refuses symbolic links, which is what a model hub's cache consists of.
    fields = {entry.key: entry.value for entry in tensor.external_data}
    location = _location(tensor)
    if location.is_absolute() or ".." in location.parts:
        raise InputError(f"{model_path}: its external data '{location}' is outside its folder")
    path = model_path.parent / location
    if not path.exists():
        raise InputError(
            f"{model_path}: its external data file {path} is missing",
            "The model keeps its weights there. Copy that file together with the model.",
        )
    check_readable(path, "model's external data")
    numbers = fields.get("offset", "0"), fields.get("length", "0")
    if not all(number.isdecimal() for number in numbers):
        raise InputError(f"{model_path}: the external data entry of '{tensor.name}' is damaged")
    offset, length = map(int, numbers)
    if "length" not in fields:
        length = _stored_bytes(tensor)
    if (size := path.stat().st_size) < offset + length:
        raise InputError(
            f"{path}: the external data is truncated: it has {size:,} bytes, "
            f"and '{tensor.name}' ends at {offset + length:,}"
        )
    with path.open("rb") as file:
        file.seek(offset)
        tensor.raw_data = file.read(length)
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def _stored_bytes(tensor: onnx.TensorProto) -> int:
    if tensor.data_type not in onnx.helper.get_all_tensor_dtypes():
        raise InputError(f"tensor '{tensor.name}' has the unknown type {tensor.data_type}")
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    # Types narrower than a byte are packed, and have their width in their name.
    narrow = re.match(r"(?:u?int|float)([246])(?!\d)", dtype.name)
    bits = int(narrow[1]) if narrow else 8 * dtype.itemsize
    return -(-abs(math.prod(tensor.dims)) * bits // 8)
