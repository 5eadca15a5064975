"""MatMul and Gemm."""

from collections.abc import Sequence
from typing import Any

from deploykit.compiler import dims
from deploykit.compiler.emitter import View
from deploykit.compiler.operators import panels
from deploykit.compiler.operators.context import Context, Converter, Node, reshaped
from deploykit.compiler.operators.elementwise import broadcast_shape, fitted
from deploykit.compiler.values import Value, from_dims, scalar


def _matmul(context: Context, node: Node) -> Value:
    if node[0].dtype != node[1].dtype:
        raise ValueError(f"its inputs have different types, {node[0].dtype} and {node[1].dtype}")
    return matmul(context, node[0], node[1], panels.Product(node[0].dtype))


def matmul(context: Context, left: Value, right: Value, product: panels.Product) -> Value:
    if len(right.shape) == 1:
        column = matmul(context, left, reshaped(context, right, [-1, 1]), product)
        return reshaped(context, column, column.shape[:-1])
    if len(left.shape) == 1:
        row = matmul(context, reshaped(context, left, [1, -1]), right, product)
        return reshaped(context, row, (*row.shape[:-2], row.shape[-1]))

    depth = left.shape[-1] if dims.is_static(left.shape[-1]) else right.shape[-2]
    batch = broadcast_shape([left.shape[:-2], right.shape[:-2]])
    if dims.is_value(depth, 0) or dims.is_value(right.shape[-1], 0):
        shape = from_dims([*batch, left.shape[-2], right.shape[-1]])
        return context.apply("Expand", scalar(0, product.dtype), shape)
    left = context.emit.assume_shape(left, (*left.shape[:-1], depth))
    left = fitted(context, left, (*batch, *left.shape[-2:]))
    right = context.emit.assume_shape(right, (*right.shape[:-2], depth, right.shape[-1]))
    right = fitted(context, right, (*batch, *right.shape[-2:]))
    # With one right-hand matrix for the whole batch, the batch is just more rows.
    batch_rank = len(batch) if len(right.shape) > 2 else 0
    outer = (*batch, left.shape[-2])
    width = panels.panel_width(context, product.dtype, outer[batch_rank:], right.shape[-1])

    def definition(a: View, b: View, outer: Sequence[dims.Dim], columns: dims.Dim) -> Any:
        def term(index: Sequence[Any], _: Any, panel: Any, lane: Any, steps: Sequence[Any]) -> Any:
            a_value = a(*_broadcast(index[:-1], a.shape[:-2]), index[-1], *steps)
            b_value = b(panel, *_broadcast(index[:-1], b.shape[1:-2]), *steps, lane)
            return product(a_value, b_value)

        return panels.panel_reduction(
            "matmul",
            batch=outer[:batch_rank],
            rows=outer[batch_rank:],
            columns=columns,
            width=width,
            extents=a.shape[-1:],
            term=term,
            finish=lambda total, _: total.astype(product.dtype),
            **product.notes,
            **context.cpu.choices.notes,
        )

    operands = (left, panels.packed(context, right, width), list(outer), right.shape[-1])
    return context.emit.kernel("matmul", definition, *operands, **panels.FUSES_WHAT_FOLLOWS)


def _broadcast(index: Sequence[Any], shape: dims.Shape) -> list[Any]:
    own = zip(index[len(index) - len(shape) :], shape, strict=True)
    return [0 if dims.is_value(dim, 1) else i for i, dim in own]


def gemm_operand(context: Context, node: Node, value: Value, flag: str) -> Value:
    return context.apply("Transpose", value, perm=[1, 0]) if node.attributes.get(flag) else value


def _gemm(context: Context, node: Node) -> Value:
    operands = (gemm_operand(context, node, node[i], f) for i, f in enumerate(("transA", "transB")))
    return with_gemm_terms(context, node, context.apply("MatMul", *operands))


def with_gemm_terms(context: Context, node: Node, product: Value) -> Value:
    def scaled(value: Value, factor: str) -> Value:
        amount = node.attributes.get(factor, 1)
        return value if amount == 1 else context.apply("Mul", value, scalar(amount, value.dtype))

    result, bias = scaled(product, "alpha"), node.optional(2)
    if bias is None or node.attributes.get("beta") == 0:
        return result
    return context.apply("Add", result, scaled(bias, "beta"))


CONVERTERS: dict[str, Converter] = {"Gemm": _gemm, "MatMul": _matmul}
