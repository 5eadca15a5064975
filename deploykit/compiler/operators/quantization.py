"""Quantized graphs in their three forms: QDQ, QOperator and dynamic."""

from collections.abc import Sequence

import numpy as np

from deploykit.compiler import dims
from deploykit.compiler.operators import convolution, matmul
from deploykit.compiler.operators.context import (
    Context,
    Converter,
    Node,
    normalised_axis,
    per_channel,
    reshaped,
)
from deploykit.compiler.operators.elementwise import cast
from deploykit.compiler.operators.integer_products import (
    centred,
    integer_convolution,
    integer_matmul,
)
from deploykit.compiler.operators.reduction import reduced
from deploykit.compiler.values import Constant, Value, scalar
from deploykit.model.graphs import dtype_name

_TYPES = ("int8", "uint8", "int16", "uint16")


def _is_single(value: Value | None) -> bool:
    return value is None or dims.is_value(dims.product(value.shape), 1)


def _spread(context: Context, node: Node, value: Value | None) -> Value | None:
    """A scale or zero point, shaped to broadcast against the data."""
    if value is None or _is_single(value):
        return value and reshaped(context, value, [])
    shape = node[0].shape
    axis = node.axis(1, len(shape))
    if block := node.attributes.get("block_size"):
        return context.apply("Gather", value, Constant(np.arange(shape[axis]) // block), axis=axis)
    return reshaped(context, value, [-1] + [1] * (len(shape) - axis - 1))


def quantized(context: Context, steps: Value, zero: Value | None, dtype: str) -> Value:
    """`steps` has been divided by the scale."""
    if dtype not in _TYPES:
        raise ValueError(f"quantizing to {dtype} is not supported")
    rounded = context.apply("Round", cast(context, steps, "float32"))
    if zero is not None:
        rounded = context.apply("Add", rounded, cast(context, zero, "float32"))
    for operator, limit in (("Max", np.iinfo(dtype).min), ("Min", np.iinfo(dtype).max)):
        rounded = context.apply(operator, rounded, scalar(limit, "float32"))
    return cast(context, cast(context, rounded, "int32"), dtype)


def _quantize(context: Context, node: Node) -> Value:
    scale, zero = _spread(context, node, node[1]), _spread(context, node, node.optional(2))
    assert scale is not None
    dtype = zero.dtype if zero else dtype_name(node.attributes.get("output_dtype") or 2)
    return quantized(
        context, context.apply("Div", cast(context, node[0], scale.dtype), scale), zero, dtype
    )


def _dequantize(context: Context, node: Node) -> Value:
    scale, zero = _spread(context, node, node[1]), _spread(context, node, node.optional(2))
    assert scale is not None
    wanted = node.attributes.get("output_dtype")
    if isinstance(node[0], Constant) and "float" in node[0].dtype:
        steps = cast(context, node[0], "float32")
    else:
        steps = cast(context, centred(context, node[0], zero), "float32")
    real = context.apply("Mul", steps, cast(context, scale, "float32"))
    return cast(context, real, dtype_name(wanted) if wanted else scale.dtype)


def _dynamic_quantize(context: Context, node: Node) -> list[Value]:
    data, apply, zero = node[0], context.apply, scalar(0, "float32")

    def extreme(kind: str) -> Value:
        # Row by row first, which the threads share.
        rows = reduced(context, kind, data, [-1] * bool(data.shape))
        return apply(kind, reduced(context, kind, rows, range(len(data.shape)), keep=False), zero)

    low = extreme("Min")
    span = apply("Sub", extreme("Max"), low)
    span = apply("Where", apply("Greater", span, zero), span, scalar(255, "float32"))
    scale = apply("Div", span, scalar(255, "float32"))
    point = quantized(context, apply("Div", apply("Neg", low), scale), None, "uint8")
    return [quantized(context, apply("Div", data, scale), point, "uint8"), scale, point]


def _by_row(context: Context, value: Value | None) -> Value | None:
    """A vector of scales or zero points runs along the left matrix's rows."""
    if value is None or _is_single(value):
        return value and reshaped(context, value, [])
    return reshaped(context, value, [-1, 1]) if len(value.shape) == 1 else value


def _matmul_integer(context: Context, node: Node) -> Value:
    return integer_matmul(
        context, (node[0], _by_row(context, node.optional(2))), (node[1], node.optional(3))
    )


def _rescaled(
    context: Context, total: Value, *scales: Value | None, by: Value | None = None
) -> Value:
    left, right = (cast(context, scale, "float32") for scale in scales if scale)
    factor = context.apply("Mul", left, right)
    factor = context.apply("Div", factor, cast(context, by, "float32")) if by else factor
    return context.apply("Mul", cast(context, total, "float32"), factor)


def _qlinear_matmul(context: Context, node: Node) -> Value:
    total = integer_matmul(context, (node[0], _by_row(context, node[2])), (node[3], node[5]))
    steps = _rescaled(
        context, total, _by_row(context, node[1]), node[4], by=_by_row(context, node[6])
    )
    return quantized(context, steps, _by_row(context, node[7]), node[7].dtype)


def _qlinear_convolution(context: Context, node: Node) -> Value:
    total = integer_convolution(context, node, (node[0], node[2]), (node[3], node[5]))
    total, rank = convolution.with_bias(context, total, node.optional(8)), len(total.shape)
    steps = _rescaled(context, total, node[1], per_channel(context, node[4], rank), by=node[6])
    return quantized(context, steps, node[7], node[7].dtype)


def _integer_sources(context: Context, node: Node, column_axis: int) -> tuple[Node, Node] | None:
    """The DequantizeLinear nodes behind a product's operands, if it can be done on their inputs."""
    left, right = (context.dequantized.get(name) for name in node.proto.input[:2])
    if not left or not right or node[0].dtype != "float32" or not _is_single(left[1]):
        return None
    rank = len(right[0].shape)
    by_column = (
        len(right[1].shape) == 1
        and rank > 1
        and right.axis(1, rank) == normalised_axis(column_axis, rank)
    )
    eight_bit = {left[0].dtype, right[0].dtype} <= {"int8", "uint8"}
    return (left, right) if eight_bit and (_is_single(right[1]) or by_column) else None


def _convolution(context: Context, node: Node) -> Value | Sequence[Value]:
    if not (sources := _integer_sources(context, node, 0)):
        return convolution.CONVERTERS["Conv"](context, node)
    (data, filters), rank = sources, len(node[0].shape)
    total = integer_convolution(
        context, node, (data[0], data.optional(2)), (filters[0], filters.optional(2))
    )
    result = _rescaled(context, total, data[1], per_channel(context, filters[1], rank))
    return convolution.with_bias(context, result, node.optional(2))


def _matrix_product(context: Context, node: Node) -> Value | Sequence[Value]:
    flipped = node.attributes.get("transB")
    sources = _integer_sources(context, node, 0 if flipped else -1)
    if not sources or node.attributes.get("transA"):
        return matmul.CONVERTERS[node.proto.op_type](context, node)
    left, right = sources
    matrix = matmul.gemm_operand(context, node, right[0], "transB")
    total = integer_matmul(
        context, (left[0], _by_row(context, left.optional(2))), (matrix, right.optional(2))
    )
    return matmul.with_gemm_terms(
        context, node, _rescaled(context, total, _by_row(context, left[1]), right[1])
    )


def _qlinear(operator: str, count: int) -> Converter:
    """One of ONNX Runtime's own: triples of data, scale and zero point, then the result's pair."""

    def convert(context: Context, node: Node) -> Value:
        if node.attributes.get("channels_last"):
            raise ValueError("channels_last is not supported; export it without layout changes")
        starts = range(2, len(node.inputs), 3) if not count else range(0, 3 * count, 3)
        operands = [_real(context, *(node.optional(i + k) for k in range(3))) for i in starts]
        attributes = {
            k: v for k, v in node.attributes.items() if k not in ("channels_last", "opset")
        }
        steps = context.apply(
            "Div", context.apply(operator, *operands, **attributes), node[3 * count]
        )
        return quantized(context, steps, node.optional(3 * count + 1), node[starts[0]].dtype)

    return convert


def _real(context: Context, *triple: Value | None) -> Value:
    return context.apply("DequantizeLinear", *filter(None, triple))


def _qgemm(context: Context, node: Node) -> Value:
    left = matmul.gemm_operand(context, node, node[0], "transA"), node[2]
    right = matmul.gemm_operand(context, node, node[3], "transB"), node[5]
    total = integer_matmul(context, left, right)
    total = context.apply("Add", total, node[6]) if node.optional(6) else total
    scale = context.apply("Mul", node[1], scalar(node.attributes.get("alpha", 1), "float32"))
    result = _rescaled(context, total, scale, node[4], by=node.optional(7))
    return quantized(context, result, node[8], node[8].dtype) if node.optional(8) else result


CONVERTERS: dict[str, Converter] = {
    "Conv": _convolution,
    "ConvInteger": lambda context, node: integer_convolution(
        context, node, (node[0], node.optional(2)), (node[1], node.optional(3))
    ),
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": _dynamic_quantize,
    "Gemm": _matrix_product,
    "MatMul": _matrix_product,
    "MatMulInteger": _matmul_integer,
    "QLinearConv": _qlinear_convolution,
    "QLinearMatMul": _qlinear_matmul,
    "QuantizeLinear": _quantize,
}
MICROSOFT_CONVERTERS: dict[str, Converter] = {
    **{f"QLinear{name}": _qlinear(name, 2) for name in ("Add", "Mul")},
    **{
        f"QLinear{name}": _qlinear(name, 1)
        for name in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid")
    },
    "DequantizeLinear": _dequantize,
    "QGemm": _qgemm,
    "QLinearConcat": _qlinear("Concat", 0),
    "QuantizeLinear": _quantize,
}
