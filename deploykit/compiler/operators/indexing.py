"""Operators that read at indices which are data."""

from typing import Any

from deploykit.compiler.building.checks import checked_indices
from deploykit.compiler.building.context import Context, Converter, Node, normalised_axis, reshaped
from deploykit.compiler.building.emitter import Fusion, View, define
from deploykit.compiler.building.tensor import Tensor
from deploykit.compiler.building.values import (
    Computed,
    Constant,
    Value,
    Weight,
    from_dims,
    identity_order,
    order_of,
)
from deploykit.compiler.operators.slicing import sliced
from deploykit.compiler.tir import dims
from deploykit.errors import Unsupported


def _gather(context: Context, node: Node) -> Value:
    data, axis = node[0], node.axis(0, len(node[0].shape))
    indices = checked_indices(context, node.op_type, node[1], data.shape[axis])
    if isinstance(indices, Constant) and not indices.shape and isinstance(data, Computed):
        return _one_slice(context, data, int(indices.array), axis)
    return gathered(context, data, indices, axis, is_fixed=isinstance(node[1], Constant | Weight))


def _one_slice(context: Context, data: Value, index: int, axis: int) -> Value:
    rank, before, after = len(data.shape), data.shape[:axis], data.shape[axis + 1 :]
    firsts = [index if other == axis else 0 for other in range(rank)]
    part = sliced(context, data, firsts, [1] * rank, [*before, 1, *after])
    return reshaped(context, part, [*before, *after])


def gathered(
    context: Context, data: Value, indices: Value, axis: int, is_fixed: bool = False
) -> Value:
    """For indices that are in range, and count from the front."""
    order = order_of(data)
    if len(indices.shape) != 1:
        order = identity_order(len(data.shape) + len(indices.shape) - 1)

    def definition(source: View, chosen: View) -> Any:
        end = axis + len(chosen.shape)
        shape = (*source.shape[:axis], *chosen.shape, *source.shape[axis + 1 :])

        def element(*index: Any) -> Any:
            return source(*index[:axis], chosen(*index[axis:end]), *index[end:])

        return define(shape, element, "gather", order)

    # With fixed indices it only moves data, as in a Resize, which TVM cannot tell.
    fusion = Fusion.AS_MOVEMENT if is_fixed else None
    return context.emit.kernel("gather", definition, data, indices, order=order, fusion=fusion)


def indices_along_axis(context: Context, node: Node) -> tuple[int, Value]:
    """The axis of a GatherElements or ScatterElements, and its indices, which stay in the data."""
    data, axis = node[0], node.axis(0, len(node[0].shape))
    if len(node[1].shape) != len(data.shape):
        raise Unsupported("its indices and its data have different ranks")
    shape = [
        size if a == axis else dims.smaller(size, data.shape[a])
        for a, size in enumerate(node[1].shape)
    ]
    indices = checked_indices(context, node.op_type, node[1], data.shape[axis])
    if any(dims.provably(size < given) for size, given in zip(shape, indices.shape, strict=True)):
        raise Unsupported("its indices are longer than its data on another axis")
    # There and back, so that the VM checks symbolic sizes, and they keep their names.
    checked = context.emit.assume_shape(indices, tuple(shape))
    return axis, context.emit.assume_shape(checked, indices.shape)


def _gather_elements(context: Context, node: Node) -> Value:
    axis, indices = indices_along_axis(context, node)

    def definition(source: View, chosen: View) -> Any:
        def element(*index: Any) -> Any:
            return source(*index[:axis], chosen(*index), *index[axis + 1 :])

        return define(chosen.shape, element, "gather_elements")

    return context.emit.kernel("gather_elements", definition, node[0], indices)


def index_tuples(context: Context, node: Node, batch_rank: int) -> Value:
    """The indices of a GatherND or ScatterND, whose last axis holds a place in the data."""
    data, indices = node[0], node[1]
    length = indices.shape[-1] if indices.shape else None
    if not isinstance(length, int) or batch_rank + length > len(data.shape):
        raise Unsupported("the last axis of its indices must be fixed, and suit its data's rank")
    shape = (*data.shape[:batch_rank], *indices.shape[batch_rank:])
    indices = context.emit.assume_shape(indices, shape)
    sizes = data.shape[batch_rank : batch_rank + length]
    return checked_indices(context, node.op_type, indices, *sizes) if sizes else indices


def _gather_tuples(context: Context, node: Node) -> Value:
    batch_rank = node.attributes.get("batch_dims", 0)

    def definition(source: View, tuples: View) -> Any:
        *outer, length = tuples.shape

        def element(*index: Any) -> Any:
            place = [tuples(*index[: len(outer)], k) for k in range(length)]
            return source(*index[:batch_rank], *place, *index[len(outer) :])

        return define([*outer, *source.shape[batch_rank + length :]], element, "gather_nd")

    tuples = index_tuples(context, node, batch_rank)
    return context.emit.kernel("gather_nd", definition, node[0], tuples)


def _reverse_sequence(context: Context, node: Node) -> Value:
    data, rank = Tensor(context, node[0]), len(node[0].shape)
    batch = normalised_axis(node.attributes.get("batch_axis", 1), rank)
    time = normalised_axis(node.attributes.get("time_axis", 0), rank)
    steps = Tensor.range(context, data.shape[time]).along(time, rank)
    lasts = Tensor(context, node[1]).along(batch, rank) - 1
    places = (lasts - steps).replaced(steps > lasts, steps).apply("Expand", from_dims(data.shape))
    return data.apply("GatherElements", places, axis=time).value


CONVERTERS: dict[str, Converter] = {
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_tuples,
    "ReverseSequence": _reverse_sequence,
}
