"""Operators that make a tensor out of a shape or a few numbers."""

from typing import Any

import numpy as np

from deploykit.compiler.building.checks import sizes_from
from deploykit.compiler.building.context import Context, Converter, Node
from deploykit.compiler.building.emitter import define
from deploykit.compiler.building.tensor import Tensor
from deploykit.compiler.building.values import Constant, Value, from_dims
from deploykit.compiler.operators.slicing import count_steps
from deploykit.compiler.tir import dims
from deploykit.data.tensors import is_float
from deploykit.errors import Unsupported
from deploykit.frontend.graphs import dtype_name
from deploykit.frontend.loading import to_array


def _constant(context: Context, node: Node) -> Value:
    """Its forms with plain numbers are folded."""
    if "value" not in node.attributes:
        raise Unsupported("it has no value")
    return Constant(to_array(node.attributes["value"]))


def _constant_of_shape(context: Context, node: Node) -> Value:
    fill = to_array(node.attributes["value"]) if "value" in node.attributes else np.float32(0)
    shape = from_dims(sizes_from(context, "ConstantOfShape", node[0]))
    return context.apply("Expand", Constant(np.asarray(fill).reshape(())), shape)


def _range(context: Context, node: Node) -> Value:
    if node.is_known(2) and dims.is_value(node.integer(2), 0):
        raise Unsupported("its step is 0")
    if node[0].dtype == "int64" and node.is_known(0, 1, 2) and dims.is_static(node.integer(2)):
        return _range_of_dims(context, node.integer(0), node.integer(1), node.integer(2))
    start, limit, step = (Tensor(context, node[i]).reshape() for i in range(3))
    if is_float(start.dtype):
        count = ((limit - start).astype("float64") / step.astype("float64")).apply("Ceil")
    else:
        distance, stride = limit.astype("int64") - start.astype("int64"), step.astype("int64")
        count = (distance * stride.apply("Sign") + abs(stride) - 1) / abs(stride)
    (length,) = sizes_from(context, "Range", count.apply("Max", 0).astype("int64").value)
    return (Tensor.range(context, length).astype(start.dtype) * step + start).value


def _range_of_dims(context: Context, start: dims.Dim, limit: dims.Dim, step: int) -> Value:
    def definition(first: dims.Dim, count: dims.Dim) -> Any:
        return define([count], lambda i: first + i * step, "range")

    bounds = [dims.as_expr(bound) for bound in (start, count_steps(start, limit, step))]
    return context.emit.kernel("range", definition, *bounds)


def _eye_like(context: Context, node: Node) -> Value:
    if len(node[0].shape) != 2:
        raise Unsupported("its input is not a matrix")
    rows, columns = (Tensor.range(context, size) for size in node[0].shape)
    offset: int = node.attributes.get("k", 0)
    ones = (rows.along(0, 2) + offset).equals(columns)
    dtype = dtype_name(node.attributes["dtype"]) if "dtype" in node.attributes else node[0].dtype
    return ones.astype(dtype).value


def _one_hot(context: Context, node: Node) -> Value:
    (depth,) = sizes_from(context, "OneHot", Tensor(context, node[1]).astype("int64").value)
    rank = len(node[0].shape) + 1
    axis, indices = node.axis(-1, rank), Tensor(context, node[0]).astype("int64")
    indices = indices.reshape(*indices.shape[:axis], 1, *indices.shape[axis:])
    classes = Tensor.range(context, depth).along(axis, rank)
    is_hot = indices.equals(classes) | indices.equals(classes - depth)
    values = Tensor(context, node[2])
    return values.take(0).replaced(is_hot, values.take(1)).value


CONVERTERS: dict[str, Converter] = {
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "EyeLike": _eye_like,
    "OneHot": _one_hot,
}
FLOAT32_CONVERTERS: dict[str, Converter] = {"Range": _range}
