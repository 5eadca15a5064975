"""MatMul and Gemm."""

from collections.abc import Sequence
from typing import Any

from deploykit.compiler.building.broadcasting import (
    broadcast_index,
    check_same_type,
    common_shape,
    fitted,
)
from deploykit.compiler.building.context import Context, Converter, Node, cast, reshaped
from deploykit.compiler.building.emitter import Fusion, View
from deploykit.compiler.building.tensor import Tensor
from deploykit.compiler.building.values import Value, from_dims, scalar
from deploykit.compiler.kernels.gemm import definition as gemm
from deploykit.compiler.tir import dims
from deploykit.data.tensors import is_float
from deploykit.errors import Unsupported


def _matmul(context: Context, node: Node) -> Value:
    return cast(context, _wide_product(context, node[0], node[1]), node[0].dtype)


def _wide_product(context: Context, left: Value, right: Value, is_scaled: bool = False) -> Value:
    """Of 16-bit floats, it is left in the type of its sums. Unscaled, it might overflow float16."""
    check_same_type(left, right)
    if not left.shape or not right.shape:
        raise Unsupported("it takes no scalars")
    dtype = gemm.accumulator_type(left.dtype) if is_scaled else left.dtype
    depth = right.shape[-2:][0]
    return matmul(context, left, right, gemm.product_of(context, dtype, depth))


def matmul(context: Context, left: Value, right: Value, product: gemm.Product) -> Value:
    if len(right.shape) == 1:
        column = matmul(context, left, reshaped(context, right, [-1, 1]), product)
        return reshaped(context, column, column.shape[:-1])
    if len(left.shape) == 1:
        row = matmul(context, reshaped(context, left, [1, -1]), right, product)
        return reshaped(context, row, (*row.shape[:-2], row.shape[-1]))

    depth = left.shape[-1] if dims.is_static(left.shape[-1]) else right.shape[-2]
    batch = common_shape(context, [left.shape[:-2], right.shape[:-2]])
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
    nr = gemm.panel_width(context, product.dtype, outer[batch_rank:], right.shape[-1])

    def definition(a: View, b: View, outer: Sequence[dims.Dim], columns: dims.Dim) -> Any:
        def term(index: Sequence[Any], _: Any, panel: Any, lane: Any, steps: Sequence[Any]) -> Any:
            a_value = a(*broadcast_index(index[:-1], a.shape[:-2]), index[-1], *steps)
            b_value = b(panel, *broadcast_index(index[:-1], b.shape[1:-2]), *steps, lane)
            return product(a_value, b_value)

        return gemm.panel_reduction(
            context,
            "matmul",
            batch=outer[:batch_rank],
            rows=outer[batch_rank:],
            columns=columns,
            nr=nr,
            extents=a.shape[-1:],
            term=term,
            product=product,
        )

    operands = (left, gemm.packed(context, right, nr), list(outer), right.shape[-1])
    return context.emit.kernel("matmul", definition, *operands, fusion=Fusion.TAKES_EPILOGUE)


def gemm_operand(context: Context, node: Node, value: Value, flag: str) -> Value:
    rank = len(value.shape)
    if rank < 2 or not node.attributes.get(flag):
        return value
    return context.apply("Transpose", value, perm=[*range(rank - 2), rank - 1, rank - 2])


def _gemm(context: Context, node: Node) -> Value:
    left = gemm_operand(context, node, node[0], "transA")
    right = gemm_operand(context, node, node[1], "transB")
    product = _wide_product(context, left, right, node.attributes.get("alpha", 1) != 1)
    result = with_gemm_terms(context, node, product)
    return cast(context, result, node[0].dtype)


def with_gemm_terms(context: Context, node: Node, product: Value) -> Value:
    alpha, beta = (node.attributes.get(name, 1) for name in ("alpha", "beta"))
    result = Tensor(context, product)
    if not is_float(result.dtype) and (alpha % 1 or beta % 1):
        result = result.astype("float64")
    if alpha != 1:
        result *= alpha
    if (given := node.optional(2)) and beta != 0:
        bias = result.like(given).astype(result.dtype)
        result += bias if beta == 1 else bias * beta
    return result.value


CONVERTERS: dict[str, Converter] = {"Gemm": _gemm, "MatMul": _matmul}
