"""Operators that take indices as data. An index out of range is an error, never a stray read."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from tvm import tirx

from deploykit.compiler import dims
from deploykit.compiler.emitter import View, define
from deploykit.compiler.operators.context import Context, Converter, Node, reshaped
from deploykit.compiler.operators.elementwise import cast
from deploykit.compiler.operators.stock import convert_stock
from deploykit.compiler.schedules import loops
from deploykit.compiler.values import Constant, Value, from_dims, order_of


def _checked(context: Context, node: Node, sizes: Sequence[dims.Dim]) -> Value:
    """The node's indices as int64, counted from the front. `sizes` repeats along them."""
    indices, fault = node[1], f"an index of {node.proto.op_type} is out of range"
    if isinstance(indices, Constant) and dims.is_static(*sizes):
        limits = np.array(sizes).squeeze()
        if ((indices.array < -limits) | (indices.array >= limits)).any():
            raise ValueError(f"an index is out of range for {list(sizes)}")
        return Constant(np.asarray(indices.array.astype(np.int64) % limits))

    def check(source: Any, limits: Any, result: Any) -> loops.Stmt:
        def one(position: Any) -> loops.Stmt:
            index = loops.load(source, position).astype("int64")
            size = loops.load(limits, position % len(sizes))
            inside = loops.require(tirx.all(index >= -size, index < size), "IndexError", fault)
            counted = tirx.Select(index < 0, index + size, index)
            return loops.sequence([inside, loops.store(result, [position], counted)])

        return loops.loop(source.shape[0], one)

    flat = reshaped(context, indices, [dims.product(indices.shape)])
    operands = [flat, from_dims(list(sizes))]
    (checked,) = context.emit.routine("check_indices", check, operands, [(flat.shape, "int64")])
    return reshaped(context, checked, indices.shape)


def _gather(context: Context, node: Node) -> Value:
    data, axis = node[0], node.axis(0, len(node[0].shape))
    indices = _checked(context, node, [data.shape[axis]])
    rank = len(data.shape) + len(indices.shape) - 1
    order = order_of(data) if rank == len(data.shape) else tuple(range(rank))

    def definition(source: View, chosen: View) -> Any:
        end = axis + len(chosen.shape)
        shape = (*source.shape[:axis], *chosen.shape, *source.shape[axis + 1 :])

        def element(*stored: Any) -> Any:
            index = [stored[order.index(a)] for a in range(rank)]
            return source(*index[:axis], chosen(*index[axis:end]), *index[end:])

        return define([shape[a] for a in order], element, "gather")

    return context.emit.kernel("gather", definition, data, indices, order=order)


def _along_axis(context: Context, node: Node) -> list[Value]:
    indices = _checked(context, node, [node[0].shape[node.axis(0, len(node[0].shape))]])
    return convert_stock(context, replace(node, inputs=[node[0], indices, *node.inputs[2:]]))


def _by_tuples(context: Context, node: Node) -> list[Value]:
    first = node.attributes.get("batch_dims", 0)
    indices = _checked(context, node, node[0].shape[first : first + node[1].shape[-1]])
    return convert_stock(context, replace(node, inputs=[node[0], indices, *node.inputs[2:]]))


def _one_hot(context: Context, node: Node) -> Value:
    apply, (depth,) = context.apply, node.integers(1) or []
    depth, rank = dims.plain(depth), len(node[0].shape) + 1
    axis, indices = node.axis(-1, rank), cast(context, node[0], "int64")
    indices = reshaped(context, indices, [*indices.shape[:axis], 1, *indices.shape[axis:]])
    classes = apply("Range", *map(from_dims, (0, depth, 1)))
    classes = reshaped(context, classes, [depth] + [1] * (rank - axis - 1))
    from_end = apply("Equal", indices, apply("Sub", classes, from_dims(depth)))
    hot = apply("Or", apply("Equal", indices, classes), from_end)
    return apply("Where", hot, *(apply("Gather", node[2], from_dims(i)) for i in (1, 0)))


def _reverse_sequence(context: Context, node: Node) -> Value:
    data, apply = node[0], context.apply
    batch, time = node.attributes.get("batch_axis", 1), node.attributes.get("time_axis", 0)

    def along(vector: Value, axis: int) -> Value:
        return reshaped(context, vector, [-1] + [1] * (len(data.shape) - axis - 1))

    steps = along(apply("Range", *map(from_dims, (0, data.shape[time], 1))), time)
    lasts = apply("Sub", along(node[1], batch), from_dims(1))
    places = apply("Where", apply("Greater", steps, lasts), steps, apply("Sub", lasts, steps))
    return apply("GatherElements", data, apply("Expand", places, from_dims(data.shape)), axis=time)


CONVERTERS: dict[str, Converter] = {
    "OneHot": _one_hot,
    "ReverseSequence": _reverse_sequence,
    "Gather": _gather,
    **dict.fromkeys(("GatherElements", "Scatter", "ScatterElements"), _along_axis),
    **dict.fromkeys(("GatherND", "ScatterND"), _by_tuples),
}
