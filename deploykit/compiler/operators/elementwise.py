"""Operators that work element by element, and so in any axis order."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from tvm import relax, tirx

from deploykit.compiler import dims
from deploykit.compiler.emitter import View, define
from deploykit.compiler.operators.context import Context, Converter, Node, reshaped
from deploykit.compiler.operators.stock import convert_stock
from deploykit.compiler.values import (
    Computed,
    Constant,
    Order,
    Value,
    identity_order,
    order_of,
    scalar,
)
from deploykit.model.graphs import dtype_name, element_type
from deploykit.model.tensors import DLPACK_CODES, is_float

_STOCK = """
    Abs Add And BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Ceil Cos Div Equal Erf Exp Floor Gelu
    Greater GreaterOrEqual HardSigmoid HardSwish IsNaN LeakyRelu Less LessOrEqual Log Mish Mul Neg
    Not Or Reciprocal Round Selu Shrink Sigmoid Sign Sin Softplus Softsign Sqrt Sub Tanh
    ThresholdedRelu Where Xor
"""
# TVM lacks these, or writes them out in formulas that lose every digit of a small argument.
_LIBM = "Acos Acosh Asin Asinh Atan Atanh Cosh Expm1 Log1p Sinh Tan"


def broadcast_shape(shapes: Sequence[dims.Shape]) -> dims.Shape:
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    sizes = [
        [dim for dim in axis if not dims.is_value(dim, 1)] for axis in zip(*padded, strict=True)
    ]
    return tuple(next(filter(dims.is_static, axis), axis[0] if axis else 1) for axis in sizes)


def fitted(context: Context, value: Value, shape: dims.Shape) -> Value:
    """`value`, with each dimension that is not 1 taken to be the one in `shape`."""
    own = zip(value.shape, shape[len(shape) - len(value.shape) :], strict=True)
    return context.emit.assume_shape(value, tuple(1 if dims.is_value(d, 1) else s for d, s in own))


def _aligned(context: Context, inputs: Sequence[Value]) -> tuple[list[Value], Order]:
    """Brings the operands to the axis order of the first one that needs no broadcast."""
    shape = broadcast_shape([value.shape for value in inputs])
    inputs = [fitted(context, value, shape) for value in inputs]
    ranked = [v for v in inputs if isinstance(v, Computed) and len(v.shape) == len(shape)]
    whole = [value for value in ranked if all(map(dims.same, value.shape, shape))]
    order = next((value.order for value in whole + ranked), identity_order(len(shape)))
    if order == identity_order(len(shape)):
        return inputs, order
    return [_in_order(context, value, order) for value in inputs], order


def _in_order(context: Context, value: Value, order: Order) -> Value:
    if not value.shape:
        return value
    if len(value.shape) < len(order):
        value = reshaped(context, value, (1,) * (len(order) - len(value.shape)) + value.shape)
    if isinstance(value, Computed | Constant):
        return value
    # A weight is transposed at build time.
    return context.emit.value(
        context.emit.expr(context.apply("Transpose", value, perm=order)), order
    )


def _stock(context: Context, node: Node) -> list[Value]:
    inputs, order = _aligned(context, [node[i] for i in range(len(node.inputs))])
    return convert_stock(context, replace(node, inputs=inputs), order)


def _binary(operation: Callable[..., Any], context: Context, first: Value, second: Value) -> Value:
    inputs, order = _aligned(context, [first, second])
    operands = [context.emit.operand(value, order) for value in inputs]
    return context.emit.value(operation(*operands), order)


def _variadic(operation: Callable[..., Any]) -> Converter:
    def convert(context: Context, node: Node) -> Value:
        inputs = [node[i] for i in range(len(node.inputs))]
        return functools.reduce(functools.partial(_binary, operation, context), inputs)

    return convert


def _mean(context: Context, node: Node) -> Value:
    total = context.apply("Sum", *(node[i] for i in range(len(node.inputs))))
    return context.apply("Div", total, scalar(len(node.inputs), total.dtype))


def _clip(context: Context, node: Node) -> Value:
    """A bound is the first operand, so that a NaN in the data stays one."""
    result = node[0]
    for index, name, operation in ((1, "min", relax.op.maximum), (2, "max", relax.op.minimum)):
        bound = node.optional(index)
        if name in node.attributes:
            bound = scalar(node.attributes[name], result.dtype)
        if bound is not None:
            result = _binary(operation, context, reshaped(context, bound, []), result)
    return result


def _relu(context: Context, node: Node) -> Value:
    return _binary(relax.op.maximum, context, scalar(0, node[0].dtype), node[0])


def _prelu(context: Context, node: Node) -> Value:
    data, slope = node[0], node[1]
    negative = _binary(relax.op.less, context, data, scalar(0, data.dtype))
    return context.apply("Where", negative, context.apply("Mul", data, slope), data)


def _is_inf(context: Context, node: Node) -> Value:
    signs = {"detect_positive": np.inf, "detect_negative": -np.inf}
    # Nothing equals NaN, which stands for a sign that is not to be detected.
    wanted = [value if node.attributes.get(name, 1) else np.nan for name, value in signs.items()]
    tests = [_binary(relax.op.equal, context, node[0], scalar(v, node[0].dtype)) for v in wanted]
    return context.apply("Or", *tests)


def _bit_shift(context: Context, node: Node) -> Value:
    """A shift by the width or more is undefined to LLVM, and moves every bit out for ONNX."""
    data, amount, apply = node[0], node[1], context.apply
    left, most = (
        node.attributes["direction"] == "LEFT",
        scalar(8 * np.dtype(data.dtype).itemsize - 1, data.dtype),
    )
    beyond = apply(
        "Or", apply("Greater", amount, most), apply("Less", amount, scalar(0, data.dtype))
    )
    operation = relax.op.left_shift if left else relax.op.right_shift
    shifted = _binary(operation, context, data, apply("Where", beyond, most, amount))
    keeps_sign = not left and data.dtype.startswith("int")
    return shifted if keeps_sign else apply("Where", beyond, scalar(0, data.dtype), shifted)


def _modulo(context: Context, node: Node) -> Value | list[Value]:
    if node.attributes.get("fmod") or not is_float(node[0].dtype):
        return _stock(context, node)
    apply, zero = context.apply, scalar(0, node[0].dtype)
    rest = apply("Mod", node[0], node[1], fmod=1)
    opposed = apply("Xor", apply("Less", rest, zero), apply("Less", node[1], zero))
    return apply(
        "Where",
        apply("And", opposed, apply("Not", apply("Equal", rest, zero))),
        apply("Add", rest, node[1]),
        rest,
    )


def _power(context: Context, node: Node) -> Value:
    base, exponent = node[0], node[1]
    if isinstance(exponent, Constant) and not exponent.shape and exponent.array in (1, 2, 3, 4):
        factors = [base] * int(exponent.array)
        return functools.reduce(functools.partial(context.apply, "Mul"), factors)
    working = base.dtype if base.dtype in ("float32", "float64") else "float64"
    operands = [cast(context, value, working) for value in (base, exponent)]
    return cast(context, _binary(relax.op.power, context, *operands), base.dtype)


def _cast(context: Context, node: Node) -> Value:
    data, dtype = node[0], dtype_name(node.attributes["to"])
    if dtype not in DLPACK_CODES or data.dtype not in DLPACK_CODES:
        raise ValueError(f"casting {data.dtype} to {dtype} is not supported")
    if dtype == data.dtype:
        return data
    if dtype == "bool":
        return context.apply("Not", context.apply("Equal", data, scalar(0, data.dtype)))
    # A float that is out of range then wraps around, as it does in ONNX Runtime.
    if is_float(data.dtype) and dtype in ("int8", "uint8", "int16", "uint16", "uint32"):
        data = cast(context, data, "int64" if dtype == "uint32" else "int32")
    order = order_of(data)
    result = context.emit.value(relax.op.astype(context.emit.expr(data, order), dtype), order)
    if not (is_float(data.dtype) and dtype == "int64"):
        return result
    # x86's answer where ONNX defines none. The test also stops LLVM for mips64 from storing all
    # eight bytes when the result is then narrowed to four.
    limit = scalar(np.inf if data.dtype == "float16" else 2.0**63, data.dtype)
    fits = context.apply("Less", context.apply("Abs", data), limit)
    return context.apply("Where", fits, result, scalar(-(2**63), dtype))


def _mapped(context: Context, name: str, data: Value, function: Callable[[Any], Any]) -> Value:
    order = order_of(data)

    def definition(source: View) -> Any:
        def element(*stored: Any) -> Any:
            return function(source(*(stored[order.index(a)] for a in range(len(order)))))

        return define([source.shape[axis] for axis in order], element, name)

    return context.emit.kernel(name, definition, data, order=order)


def _from_libm(context: Context, node: Node) -> Value:
    wide = _at_least_single(context, node[0])
    name = node.proto.op_type.lower() + "f" * (wide.dtype == "float32")
    result = _mapped(
        context, f"by_{name}", wide, lambda x: tirx.call_pure_extern(wide.dtype, name, x)
    )
    return cast(context, result, node[0].dtype)


def _bit_cast(context: Context, node: Node) -> Value:
    data = cast(context, node[0], "uint8") if node[0].dtype == "bool" else node[0]
    dtype = dtype_name(node.attributes["to"])
    if dtype not in DLPACK_CODES or np.dtype(dtype).itemsize != np.dtype(data.dtype).itemsize:
        raise ValueError(f"reading {data.dtype} as {dtype} is not supported")
    if dtype == "bool":
        return cast(context, data, dtype)
    return _mapped(context, "bit_cast", data, lambda x: tirx.reinterpret(dtype, x))


def _exponential_unit(context: Context, node: Node) -> Value:
    apply, data = context.apply, _at_least_single(context, node[0])
    alpha, zero, one = (scalar(v, data.dtype) for v in (node.attributes.get("alpha", 1), 0, 1))
    exponent = apply("Div", data, alpha) if node.proto.op_type == "Celu" else data
    curve = apply("Mul", alpha, apply("Sub", apply("Exp", exponent), one))
    return cast(context, apply("Where", apply("Greater", data, zero), data, curve), node[0].dtype)


def _at_least_single(context: Context, value: Value) -> Value:
    return cast(context, value, "float64" if value.dtype == "float64" else "float32")


def cast(context: Context, value: Value, dtype: str) -> Value:
    return value if value.dtype == dtype else context.apply("Cast", value, to=element_type(dtype))


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(_STOCK.split(), _stock),
    **dict.fromkeys(_LIBM.split(), _from_libm),
    "BitCast": _bit_cast,
    **dict.fromkeys(("Celu", "Elu"), _exponential_unit),
    "BitShift": _bit_shift,
    "Mod": _modulo,
    "Cast": _cast,
    "CastLike": lambda context, node: cast(context, node[0], node[1].dtype),
    "Clip": _clip,
    "IsInf": _is_inf,
    "Max": _variadic(relax.op.maximum),
    "Mean": _mean,
    "Min": _variadic(relax.op.minimum),
    "Pow": _power,
    "PRelu": _prelu,
    "Relu": _relu,
    "Sum": _variadic(relax.op.add),
}
