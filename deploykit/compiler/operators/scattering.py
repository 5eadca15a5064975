"""Operators that write at indices which are data. Updates are applied one after another."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import tirx

from deploykit.compiler.building.broadcasting import check_same_type
from deploykit.compiler.building.checks import sizes_from
from deploykit.compiler.building.context import Context, Converter, Node, reshaped
from deploykit.compiler.building.emitter import View, define
from deploykit.compiler.building.tensor import Tensor
from deploykit.compiler.building.values import Constant, Value, from_dims, order_of, scalar
from deploykit.compiler.kernels import geometry
from deploykit.compiler.operators.indexing import index_tuples, indices_along_axis
from deploykit.compiler.tir import dims, loops, scalars
from deploykit.data.tensors import Array, is_float
from deploykit.errors import Unsupported

_Combine = Callable[[Any, Any], Any]
_Place = Callable[[Any, list[Any]], list[Any]]
"""Takes the buffer of indices and the index of an update. Gives where in the data that goes."""

_REDUCTIONS: dict[str, _Combine] = {
    "none": lambda _, update: update,
    "add": scalars.add,
    "mul": scalars.multiply,
    "max": scalars.maximum,
    "min": scalars.minimum,
}
_OF_BOOLEANS = _REDUCTIONS | {"add": tirx.Or, "mul": tirx.And, "max": tirx.Or, "min": tirx.And}


def _scattered(
    context: Context, reduction: str, place: _Place, data: Value, indices: Value, updates: Value
) -> Value:
    combine = (_OF_BOOLEANS if data.dtype == "bool" else _REDUCTIONS)[reduction]

    def body(source: Any, chosen: Any, given: Any, result: Any) -> loops.Stmt:
        def copy(index: list[Any]) -> loops.Stmt:
            return loops.store(result, index, loops.load(source, *index))

        def update(index: list[Any]) -> loops.Stmt:
            target = place(chosen, index)
            value = combine(loops.load(result, *target), loops.load(given, *index))
            return loops.store(result, target, value)

        return loops.sequence(
            [loops.nest(list(source.shape), copy), loops.nest(list(given.shape), update)]
        )

    operands = [data, indices, updates]
    return context.emit.routine("scatter", body, operands, [(data.shape, data.dtype)])[0]


def _scatter(context: Context, node: Node, place: _Place, indices: Value, updates: Value) -> Value:
    check_same_type(node[0], updates)
    reduction = node.choice("reduction", *_REDUCTIONS, "mean")
    if dims.is_value(dims.product(updates.shape), 0):
        return node[0]
    if reduction != "mean":
        return _scattered(context, reduction, place, node[0], indices, updates)

    def total(data: Tensor, terms: Tensor) -> Tensor:
        return data.like(_scattered(context, "add", place, data.value, indices, terms.value))

    def ones(like: Tensor) -> Tensor:
        return like.like(1).apply("Expand", from_dims(like.shape))

    dtype = node[0].dtype
    wide = "float64" if is_float(dtype) else "uint64" if dtype.startswith("uint") else "int64"
    data, terms = (Tensor(context, value).astype(wide) for value in (node[0], updates))
    sums, counts = total(data, terms), total(ones(data), ones(terms))
    # An integer mean is rounded down.
    return ((sums if is_float(dtype) else sums - sums % counts) / counts).astype(dtype).value


def _scatter_elements(context: Context, node: Node) -> Value:
    axis, indices = indices_along_axis(context, node)

    def place(chosen: Any, index: list[Any]) -> list[Any]:
        return [*index[:axis], loops.load(chosen, *index), *index[axis + 1 :]]

    return _scatter(
        context, node, place, indices, context.emit.assume_shape(node[2], indices.shape)
    )


def _scatter_tuples(context: Context, node: Node) -> Value:
    indices = index_tuples(context, node, 0)
    *outer, length = indices.shape

    def place(chosen: Any, index: list[Any]) -> list[Any]:
        start = [loops.load(chosen, *index[: len(outer)], k) for k in range(length)]
        return [*start, *index[len(outer) :]]

    updates = context.emit.assume_shape(node[2], (*outer, *node[0].shape[length:]))
    replaces = node.attributes.get("reduction", "none") == "none"
    if replaces and isinstance(indices, Constant) and (box := _box_of(indices.array)):
        return _with_box_replaced(context, node[0], box, updates)
    return _scatter(context, node, place, indices, updates)


def _box_of(tuples: Array) -> list[range] | None:
    """The box that they fill in order, if they do. PyTorch exports an assignment to a slice so."""
    if not tuples.size:
        return None
    places = tuples.reshape(-1, tuples.shape[-1])
    corner, sizes = places[0], places[-1] - places[0] + 1
    if (sizes < 1).any() or math.prod(map(int, sizes)) != len(places):
        return None
    in_order = np.indices(sizes).reshape(len(sizes), -1).T + corner
    box = [range(start, start + size) for start, size in zip(corner, sizes, strict=True)]
    return box if np.array_equal(places, in_order) else None


def _with_box_replaced(context: Context, data: Value, box: list[range], updates: Value) -> Value:
    check_same_type(data, updates)
    updates = reshaped(context, updates, [*map(len, box), *data.shape[len(box) :]])
    cut = {axis: span for axis, span in enumerate(box) if len(span) < data.shape[axis]}
    if not cut:
        return updates
    order = order_of(data)

    def definition(source: View, given: View) -> Any:
        def element(*index: Any) -> Any:
            places, inside = list(index), []
            for axis, span in cut.items():
                places[axis] -= span.start
                inside += [index[axis] >= span.start, index[axis] < span.stop]
            return tirx.if_then_else(tirx.all(*inside), given(*places), source(*index))

        return define(source.shape, element, "scatter", order)

    return context.emit.kernel("scatter", definition, data, updates, order=order)


def _tensor_scatter(context: Context, node: Node) -> Value:
    cache, rank = Tensor(context, node[0]), len(node[0].shape)
    if not (axis := node.axis(-2, rank)):
        raise Unsupported("its axis must not be the batch's")
    capacity, length = cache.shape[axis], node[1].shape[axis]
    shape = (*cache.shape[:axis], length, *cache.shape[axis + 1 :])
    places = Tensor.range(context, length).along(axis, rank)
    if node.optional(2):
        places += cache.like(context.emit.assume_shape(node[2], shape[:1])).along(0, rank)
    if node.choice("mode", "linear", "circular") == "circular":
        places %= capacity
    else:
        # A negative place is out of range too, and does not count from the end.
        places = places.replaced(places < 0, capacity)
    indices, updates = (
        places.apply("Expand", from_dims(shape)),
        context.emit.assume_shape(node[1], shape),
    )
    return cache.apply("ScatterElements", indices, updates, axis=axis).value


def _max_unpool(context: Context, node: Node) -> Value:
    data, kernel = Tensor(context, node[0]), node.attributes["kernel_shape"]
    if node.optional(2):
        shape = sizes_from(context, node.op_type, node[2])
    else:
        rank, shape = len(kernel), list(data.shape[:2])
        strides = geometry.per_axis(node, "strides", rank, 1)
        pads = geometry.per_axis(node, "pads", 2 * rank, 0)
        for i, size in enumerate(data.shape[2:]):
            shape.append(dims.plain((size - 1) * strides[i] + kernel[i] - pads[i] - pads[i + rank]))
    zeros = data.like(scalar(0, data.dtype)).apply("Expand", from_dims([dims.product(shape)]))
    places = data.like(node[1]).reshape(-1)
    return zeros.apply("ScatterElements", places, data.reshape(-1)).reshape(*shape).value


FLOAT32_CONVERTERS: dict[str, Converter] = {
    "MaxUnpool": _max_unpool,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_tuples,
    "TensorScatter": _tensor_scatter,
}
