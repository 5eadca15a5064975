"""Finds what is known of a node's results before it runs: types, sizes and constant values."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from deploykit.data.tensors import Array
from deploykit.errors import Unsupported
from deploykit.frontend import graphs
from deploykit.frontend.constants import can_fold, evaluate

OPSET = 21

Shape = tuple[int | None, ...]
"""None for a size that is known only at run time."""

_LONGEST_SHAPE = 64
_LARGEST_FOLDED_GROWTH = 2**20
# Through these, the known entries of a shape stay known. Only so many operands are data.
_SHAPE_ARITHMETIC = dict.fromkeys(("Cast", "Gather", "Reshape", "Slice", "Squeeze", "Unsqueeze"), 1)
_SHAPE_ARITHMETIC |= dict.fromkeys(("Add", "Concat", "Mul", "Sub"), _LONGEST_SHAPE)


@dataclass(eq=False)
class Facts:
    """What is known of a tensor."""

    dtype: str
    dims: Shape | None
    """None if not even its rank is known."""
    array: Array | None = None
    """If it is a constant."""
    entries: Array | None = None
    """If it is a shape of which part is known: its entries, with NaN for the others."""


def infer(
    op_type: str, inputs: Sequence[Facts | None], count: int, attributes: Mapping[str, Any]
) -> list[Facts]:
    """The `count` results of a standard operator. Either all are constants, or none is."""
    names = [f"in{i}" if value else "" for i, value in enumerate(inputs)]
    node = onnx.helper.make_node(op_type, names, [f"out{i}" for i in range(count)], **attributes)
    outputs = _inferred(node, inputs)
    if _should_fold(node, inputs, outputs):
        arrays = [value.array if value else None for value in inputs]
        return [_constant(array) for array in evaluate(node, arrays, OPSET)]
    entries = _known_entries(node, inputs, outputs[0])
    if entries is None:
        return outputs
    if np.isnan(entries).any():
        return [replace(outputs[0], entries=entries)]
    return [_constant(entries.astype(outputs[0].dtype))]


def _constant(array: Array) -> Facts:
    return Facts(array.dtype.name, array.shape, array)


def broadcast(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    axes = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(
        next((size for size in sizes if size not in (1, None)), None if None in sizes else 1)
        for sizes in axes
    )


def type_of(value: Facts) -> onnx.TypeProto:
    return onnx.helper.make_tensor_type_proto(graphs.element_type(value.dtype), value.dims)


def _inferred(node: onnx.NodeProto, inputs: Sequence[Facts | None]) -> list[Facts]:
    given = {name: value for name, value in zip(node.input, inputs, strict=True) if value}
    data = {
        name: onnx.numpy_helper.from_array(value.array)
        for name, value in given.items()
        if value.array is not None and value.array.size <= _LONGEST_SHAPE
    }
    types = {name: type_of(value) for name, value in given.items()}
    schema = onnx.defs.get_schema(node.op_type, OPSET)
    try:
        results = onnx.shape_inference.infer_node_outputs(
            schema, node, types, data, opset_imports=[onnx.helper.make_opsetid("", OPSET)]
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise Unsupported(f"its inputs do not fit it: {str(error).splitlines()[0]}") from error
    return [_described(results[name].tensor_type) for name in node.output]


def _described(tensor: Any) -> Facts:
    sizes = tuple(dim.dim_value if dim.HasField("dim_value") else None for dim in tensor.shape.dim)
    if any(size is not None and size < 0 for size in sizes):
        raise Unsupported("its result would have a negative size")
    return Facts(graphs.dtype_name(tensor.elem_type), sizes if tensor.HasField("shape") else None)


def _elements(value: Facts) -> float:
    if value.dims is None or None in value.dims:
        return math.inf
    return math.prod(size or 0 for size in value.dims)


def _should_fold(
    node: onnx.NodeProto, inputs: Sequence[Facts | None], outputs: Sequence[Facts]
) -> bool:
    operands = [value for value in inputs if value]
    if not can_fold(node) or any(value.array is None for value in operands):
        return False
    return sum(map(_elements, outputs)) <= sum(map(_elements, operands)) + _LARGEST_FOLDED_GROWTH


def _known_entries(
    node: onnx.NodeProto, inputs: Sequence[Facts | None], result: Facts
) -> Array | None:
    """Follows a shape through its arithmetic, so that a free batch leaves other sizes fixed."""
    operands = [value for value in inputs if value]
    if node.op_type not in _SHAPE_ARITHMETIC or result.dtype not in ("int32", "int64"):
        return None
    count = _SHAPE_ARITHMETIC[node.op_type]
    data, settings = operands[:count], operands[count:]
    if any(_elements(value) > _LONGEST_SHAPE or "int" not in value.dtype for value in data):
        return None
    arrays = [_entries_of(value) for value in data]
    if all(np.isnan(array).all() for array in arrays) or any(v.array is None for v in settings):
        return None
    if node.op_type == "Cast":
        return arrays[0]
    with suppress(ValueError):
        return evaluate(node, [*arrays, *(value.array for value in settings)], OPSET)[0]
    return None


def _entries_of(value: Facts) -> Array:
    known = value.entries if value.array is None else value.array
    # A float64 holds smaller integers exactly.
    if known is None or (np.abs(known.astype(np.float64)) > 2**24).any():
        return np.full([size or 0 for size in value.dims or ()], np.nan)
    return known.astype(np.float64)
