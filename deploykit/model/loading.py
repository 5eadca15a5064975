"""Reads an ONNX file, and says plainly what is wrong with a bad one."""

from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from deploykit.errors import InputError
from deploykit.model.graphs import all_graphs
from deploykit.model.legacy import refuse_graph_executor_file
from deploykit.model.tensors import Array
from deploykit.support.files import check_readable

MAX_PROTOBUF_BYTES = 2**31 - 1


def load_model(path: Path) -> onnx.ModelProto:
    """The model, with any external data read in."""
    check_readable(path, "model", MAX_PROTOBUF_BYTES)
    refuse_graph_executor_file(path)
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
    return model


def to_array(tensor: onnx.TensorProto) -> Array:
    try:
        return onnx.numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"the data of tensor '{tensor.name}' is damaged: {error}") from error


def _stored_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    nodes = [node for function in model.functions for node in function.node]
    for graph in all_graphs(model.graph):
        yield from graph.initializer
        nodes += graph.node
    yield from (item.t for node in nodes for item in node.attribute if item.HasField("t"))


def _read_external_data(tensor: onnx.TensorProto, model_path: Path) -> None:
    # onnx's own loader refuses symbolic links, which is what a model hub's cache consists of.
    fields = {entry.key: entry.value for entry in tensor.external_data}
    location = Path(fields.get("location", "").replace("\\", "/"))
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
    if (size := path.stat().st_size) < offset + length:
        raise InputError(
            f"{path}: the external data is truncated: it has {size:,} bytes, "
            f"and '{tensor.name}' ends at {offset + length:,}"
        )
    with path.open("rb") as file:
        file.seek(offset)
        tensor.raw_data = file.read(length if "length" in fields else -1)
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")
