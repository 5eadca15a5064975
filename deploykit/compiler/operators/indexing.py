"""Operators that take indices as data. An index out of range is an error, never a stray read."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tvm
from tvm import te, tirx

from deploykit.compiler import dims
from deploykit.compiler.emitter import View, define
from deploykit.compiler.operators.context import Context, Converter, Node, reshaped
from deploykit.compiler.operators.stock import convert_stock
from deploykit.compiler.schedules import loops
from deploykit.compiler.values import Constant, Value, order_of

_OPAQUE = 8


def _checked(context: Context, node: Node, sizes: Sequence[dims.Dim]) -> Value:
    """The node's indices as int64, counted from the front. `sizes` repeats along them."""
    indices, fault = node[1], f"an index of {node.proto.op_type} is out of range"
    if isinstance(indices, Constant) and dims.is_static(*sizes):
        limits = np.array(sizes).squeeze()
        if ((indices.array < -limits) | (indices.array >= limits)).any():
            raise ValueError(f"an index is out of range for {list(sizes)}")
        return Constant(np.asarray(indices.array.astype(np.int64) % limits))

    def definition(source: te.Tensor, sizes: Sequence[dims.Dim]) -> Any:
        def check(given: Any, result: Any, position: Any, size: Any) -> loops.Stmt:
            index = loops.load(given, position).astype("int64")
            inside = tirx.all(index >= -size, index < size)
            test = tirx.AssertStmt(
                inside, tvm.ir.StringImm("IndexError"), [tvm.ir.StringImm(fault)]
            )
            return loops.sequence(
                [test, loops.store(result, [position], tirx.Select(index < 0, index + size, index))]
            )

        def body(inputs: Any, outputs: Any) -> loops.Stmt:
            return loops.loop(
                dims.plain(source.shape[0] // len(sizes)),
                lambda i: loops.sequence(
                    check(inputs[0], outputs[0], i * len(sizes) + k, dims.as_expr(size))
                    for k, size in enumerate(sizes)
                ),
            )

        return te.extern([source.shape], [source], body, "check_indices", "int64")

    flat = context.emit.expr(reshaped(context, indices, [dims.product(indices.shape)]))
    attributes = {"primfunc_name_hint": "check_indices", "primfunc_attrs": {"op_pattern": _OPAQUE}}
    call = context.emit.builder.call_te(definition, flat, list(sizes), **attributes)
    return reshaped(context, context.emit.value(call), indices.shape)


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


CONVERTERS: dict[str, Converter] = {
    "Gather": _gather,
    **dict.fromkeys(("GatherElements", "Scatter", "ScatterElements"), _along_axis),
    **dict.fromkeys(("GatherND", "ScatterND"), _by_tuples),
}
