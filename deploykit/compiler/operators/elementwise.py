"""Operators that work element by element."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import tirx

from deploykit.compiler.building.broadcasting import check_same_type, mapped
from deploykit.compiler.building.checks import checked_divisor
from deploykit.compiler.building.context import Context, Converter, Node, cast, reshaped
from deploykit.compiler.building.tensor import Tensor
from deploykit.compiler.building.values import Constant, Value
from deploykit.compiler.tir import scalars
from deploykit.compiler.tir.activations import ACTIVATIONS, parameters_of
from deploykit.data.tensors import DLPACK_CODES, is_float, is_half
from deploykit.errors import Unsupported
from deploykit.frontend.graphs import dtype_name
from deploykit.frontend.translated import DETAIL, is_marked

_Formula = Callable[..., Any]

# TVM lacks these, or writes them out in formulas that lose every digit of a small argument.
_FROM_LIBM = "Acos Asin Asinh Atan Atanh Cosh Erf Expm1 Log1p Sinh Tan"


def _acosh(x: Any) -> Any:
    """musl's gives a number for some negative arguments."""
    outside = scalars.less(x, scalars.number(1, x))
    return tirx.Select(outside, scalars.number(math.nan, x), scalars.libm("acosh", x))


_OF_FLOATS: dict[str, _Formula] = {
    **{name: functools.partial(scalars.libm, name.lower()) for name in _FROM_LIBM.split()},
    "Acosh": _acosh,
    "Ceil": tirx.ceil,
    "Cos": tirx.cos,
    "Exp": tirx.exp,
    "Floor": tirx.floor,
    "Log": tirx.log,
    "Reciprocal": lambda x: scalars.number(1, x) / x,
    "Round": tirx.nearbyint,
    "Sin": tirx.sin,
    "Sqrt": tirx.sqrt,
}
_OF_ANY_TYPE: dict[str, _Formula] = {
    "Abs": scalars.absolute,
    "Add": scalars.add,
    "And": tirx.And,
    "BitwiseAnd": tirx.bitwise_and,
    "BitwiseNot": tirx.bitwise_not,
    "BitwiseOr": tirx.bitwise_or,
    "BitwiseXor": tirx.bitwise_xor,
    "Equal": scalars.equal,
    "Greater": lambda a, b: scalars.less(b, a),
    "GreaterOrEqual": lambda a, b: scalars.less_or_equal(b, a),
    "IsNaN": scalars.is_nan,
    "Less": scalars.less,
    "LessOrEqual": scalars.less_or_equal,
    "Mul": scalars.multiply,
    "Neg": scalars.negative,
    "Not": scalars.logical_not,
    "Or": tirx.Or,
    "PRelu": lambda x, slope: tirx.Select(
        scalars.less(x, scalars.number(0, x)), scalars.multiply(x, slope), x
    ),
    "Sign": scalars.sign,
    "Sub": scalars.subtract,
    "Xor": tirx.bitwise_xor,
}
_ARITHMETIC = {"Add": tirx.Add, "Mul": tirx.Mul, "Sub": tirx.Sub}


def _applied(context: Context, node: Node, formula: _Formula, *inputs: Value) -> Value:
    check_same_type(*inputs)
    return mapped(context, node.op_type.lower(), formula, *inputs)


def _of_any_type(context: Context, node: Node) -> Value:
    formula = _OF_ANY_TYPE[node.op_type]
    # Our own nodes take 64 bits so as not to overflow. Only the user's may count on wrapping.
    is_ours = not node.proto.name or is_marked(node.proto, DETAIL)
    if is_ours and node[0].dtype == "int64" and node.op_type in _ARITHMETIC:
        formula = functools.partial(scalars.without_overflow, _ARITHMETIC[node.op_type])
    return _applied(context, node, formula, *node.operands)


def _through_floats(context: Context, node: Node, formula: _Formula) -> Value:
    """Erf and Shrink also take integers."""
    data = node[0] if is_float(node[0].dtype) else cast(context, node[0], "float64")
    return cast(context, _applied(context, node, formula, data), node[0].dtype)


def _activation(context: Context, node: Node) -> Value:
    function = ACTIVATIONS[node.op_type]
    if node.op_type == "Relu":
        return _applied(context, node, function, node[0])
    node.choice("approximate", "none", "tanh")
    given = {name: v for name, v in node.attributes.items() if name in parameters_of(function)}
    return _through_floats(context, node, functools.partial(function, **given))


def _variadic(formula: _Formula) -> Converter:
    def convert(context: Context, node: Node) -> Value:
        return functools.reduce(functools.partial(_applied, context, node, formula), node.operands)

    return convert


def _sum(context: Context, node: Node) -> Value:
    first, *others = (Tensor(context, value) for value in node.operands)
    total = sum(others, first)
    return (total / len(node.inputs)).value if node.op_type == "Mean" else total.value


def _clip(context: Context, node: Node) -> Value:
    result = node[0]
    for index, formula in ((1, scalars.maximum), (2, scalars.minimum)):
        if bound := node.optional(index):
            if context.backend.maximum_keeps_nan and _is_largest_float(bound):
                formula = functools.partial(_by_instruction, formula.__name__)
            result = _applied(context, node, formula, result, reshaped(context, bound, []))
    return result


def _is_largest_float(bound: Value) -> bool:
    """Of either sign. Such a bound keeps a TFLite layer's results finite."""
    if not isinstance(bound, Constant) or bound.dtype != "float32":
        return False
    return bool((abs(bound.array) == np.finfo(np.float32).max).all())


def _by_instruction(name: str, x: Any, bound: Any) -> Any:
    return tirx.call_llvm_pure_intrin("float32", f"llvm.{name}", x, bound)


def _where(context: Context, node: Node) -> Value:
    check_same_type(node[1], node[2])
    return mapped(context, "where", tirx.Select, node[0], node[1], node[2])


def _is_inf(context: Context, node: Node) -> Value:
    signs = {"detect_positive": math.inf, "detect_negative": -math.inf}
    # Nothing equals NaN, which stands for a sign that is not to be detected.
    wanted = [value if node.attributes.get(name, 1) else math.nan for name, value in signs.items()]
    data = Tensor(context, node[0])
    return (data.equals(wanted[0]) | data.equals(wanted[1])).value


def _bit_shift(context: Context, node: Node) -> Value:
    left = node.choice("direction", "LEFT", "RIGHT") == "LEFT"
    return _applied(context, node, functools.partial(scalars.shift, left=left), node[0], node[1])


def _division(context: Context, node: Node) -> Value:
    if node.op_type == "Div":
        formula = scalars.divide
    elif node.attributes.get("fmod"):
        formula = scalars.truncated_remainder
    else:
        formula = scalars.floored_remainder
    divisor = node[1]
    if not is_float(divisor.dtype):
        divisor = checked_divisor(context, node.op_type, divisor)
    return _applied(context, node, formula, node[0], divisor)


def _power(context: Context, node: Node) -> Value:
    base, exponent = node[0], node[1]
    if isinstance(exponent, Constant) and not exponent.shape and exponent.array in (1, 2, 3, 4):
        count = int(exponent.array)
        if count == 1:
            return base
        return _applied(
            context, node, lambda x: functools.reduce(scalars.multiply, [x] * count), base
        )
    is_narrow = base.dtype == "float32" or is_half(base.dtype)
    # Whether a large integer is odd decides the sign, and float32 cannot tell.
    working = "float32" if is_narrow and is_float(exponent.dtype) else "float64"
    operands = [cast(context, value, working) for value in (base, exponent)]
    return cast(context, _applied(context, node, tirx.power, *operands), base.dtype)


def _target_type(node: Node) -> str:
    dtype = dtype_name(node.attributes.get("to", 0))
    if dtype not in DLPACK_CODES or node[0].dtype not in DLPACK_CODES:
        raise Unsupported(f"converting {node[0].dtype} to {dtype} is not supported")
    return dtype


def _cast(context: Context, node: Node) -> Value:
    dtype = _target_type(node)
    if dtype == node[0].dtype:
        return node[0]
    return mapped(context, "cast", lambda x: scalars.cast(x, dtype), node[0], widens=False)


def _bit_cast(context: Context, node: Node) -> Value:
    dtype = _target_type(node)
    data = cast(context, node[0], "uint8") if node[0].dtype == "bool" else node[0]
    if np.dtype(dtype).itemsize != np.dtype(data.dtype).itemsize:
        raise Unsupported(f"{data.dtype} and {dtype} have different widths")
    if dtype in ("bool", data.dtype):
        return cast(context, data, dtype)

    def reinterpreted(x: Any) -> Any:
        # TVM takes a reinterpreted integer 0 for a null pointer.
        return tirx.reinterpret(dtype, x if is_float(data.dtype) else scalars.opaque(x))

    return mapped(context, "bit_cast", reinterpreted, data, widens=False)


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(_OF_ANY_TYPE, _of_any_type),
    **dict.fromkeys(_OF_FLOATS, lambda c, node: _through_floats(c, node, _OF_FLOATS[node.op_type])),
    **dict.fromkeys(ACTIVATIONS.keys() - {"Affine", "ScaledTanh"}, _activation),
    "BitCast": _bit_cast,
    "BitShift": _bit_shift,
    "Cast": _cast,
    "CastLike": lambda context, node: cast(context, node[0], node[1].dtype),
    "Clip": _clip,
    "Div": _division,
    "IsInf": _is_inf,
    "Max": _variadic(scalars.maximum),
    "Min": _variadic(scalars.minimum),
    "Mod": _division,
    "Pow": _power,
    "Where": _where,
}
FLOAT32_CONVERTERS: dict[str, Converter] = {"Mean": _sum, "Sum": _sum}
