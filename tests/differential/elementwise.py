"""Recipes for operators that work element by element."""

import numpy as np

from deploykit.data.tensors import DLPACK_CODES, is_float
from deploykit.frontend.graphs import element_type
from differential.oracle import Kind, Rejected
from differential.recipes import is_finite, recipe


@recipe(Kind.JUMPS, "Abs BitwiseNot Ceil Floor IsNaN Neg Not Round Sign")
def exact_unary(g, op):
    g.add(op, g.data(op))


@recipe(Kind.ROUNDS, "Acos Acosh Asin Asinh Atan Atanh Cos Cosh Erf Exp Log Mish Reciprocal Relu")
@recipe(Kind.ROUNDS, "Sigmoid Sin Sinh Softplus Softsign Sqrt Tan Tanh")
def smooth_unary(g, op):
    x = g.data(op)
    # In float64, ONNX Runtime makes 0 of a small sigmoid.
    g.add(op, x, disputed=(op, x.dtype) == ("Sigmoid", "float64"))


@recipe(Kind.ROUNDS, "Celu Elu HardSigmoid HardSwish LeakyRelu Selu Swish")
def activation(g, op):
    numbers = {name: g.pick(None, 0.1, 0.5, 2.0) for name in ("alpha", "beta", "gamma")}
    # ONNX Runtime computes exp(x) - 1, which loses a small x.
    g.add(op, g.data(op), slack=5e-7 if op in ("Celu", "Elu", "Selu") else 0, **numbers)


@recipe(Kind.SUMS, "Gelu")
def gelu(g, op):
    g.add(op, g.data(op), approximate=g.pick("none", "tanh"))


@recipe(Kind.JUMPS, "IsInf Shrink ThresholdedRelu")
def threshold(g, op):
    x = g.data(op, types=["float32"] if op == "Shrink" else None)
    numbers = {name: g.pick(None, 0.0, 0.5, 2.0) for name in ("alpha", "lambd", "bias")}
    g.add(op, x, detect_negative=g.flag(), detect_positive=g.flag(), **numbers)


def operands(g, op):
    x = g.data(op)
    other = x if g.chance(0.1) else g.broadcast_to(x.shape, x.dtype)
    return g.pick((x, other), (other, x))


@recipe(Kind.JUMPS, "And BitwiseAnd BitwiseOr BitwiseXor Equal Greater GreaterOrEqual Less")
@recipe(Kind.JUMPS, "LessOrEqual Or Xor")
@recipe(Kind.ROUNDS, "Add Mul Sub")
def binary(g, op):
    g.add(op, *operands(g, op))


@recipe(Kind.ROUNDS, "Div")
@recipe(Kind.JUMPS, "Mod")
def division(g, op):
    x, divisor = operands(g, op)
    if not is_float(x.dtype):
        # The least integer over -1 crashes ONNX Runtime.
        traps = (x.array == np.iinfo(x.dtype).min) & (divisor.array == -1)
        if not divisor.array.all() or traps.any():
            divisor = g.given(np.where(np.isin(divisor.array, (0, -1)), 3, divisor.array))
    fmod = 1 if is_float(x.dtype) else g.flag()
    # ONNX Runtime takes the remainder of 64-bit integers in float64.
    g.add(op, x, divisor, fmod=fmod, disputed=op == "Mod" and x.dtype.endswith("int64"))


@recipe(Kind.ROUNDS, "PRelu")
def prelu(g, op):
    x = g.data(op)
    slope = g.broadcast_to(x.shape, x.dtype)
    # At 0 the slope is not used, by the standard. ONNX Runtime multiplies by it.
    if not is_finite(slope):
        raise Rejected
    g.add(op, x, slope)


@recipe(Kind.JUMPS, "BitShift")
def shift(g, op):
    x = g.data(op)
    amounts = g.random.integers(0, 8 * x.array.itemsize + 2, x.shape[-1:]).astype(x.dtype)
    g.add(op, x, g.given(amounts), direction=g.pick("LEFT", "RIGHT"))


@recipe(Kind.ROUNDS, "Max Min")
@recipe(Kind.SUMS, "Mean Sum")
def variadic(g, op):
    x = g.data(op)
    make = g.broadcast_to if g.opset >= 8 else g.beside
    inputs = [x, *(make(x.shape, x.dtype) for _ in range(g.integer(0, 3)))]
    g.add(op, *g.pick(inputs, inputs[::-1]))


@recipe(Kind.ROUNDS, "Pow")
def power(g, op):
    x = g.data(op, types=[dtype for dtype in g.types(op) if is_float(dtype)])
    dtype = g.pick(x.dtype, x.dtype, "int64") if g.opset >= 12 else x.dtype
    exponents = [0, 1, 2, 3, 4, 5, -1, -2, 0.5, -0.5, 1.5]
    shape = g.pick((), (), x.shape[-1:])
    g.add(op, x, g.setting(g.random.choice(exponents, shape), dtype, 0.6))


@recipe(Kind.ROUNDS, "Clip")
def clip(g, op):
    x = g.data(op)
    low, high = g.pick(None, 0.0, 1.0, 5.0), g.pick(None, 0.0, 2.0, 6.0)
    # Where a bound is absent, ONNX Runtime clips an infinity to the largest number.
    if None in (low, high) and not is_finite(x):
        low, high = 0.0, 6.0
    if g.opset < 11:
        g.add(op, x, min=low, max=high)
    else:
        g.add(op, x, *(None if b is None else g.setting(b, x.dtype, 0.6) for b in (low, high)))


@recipe(Kind.MOVES, "Where")
def where(g, op):
    x = g.data(op, index=1)
    pair = x, g.broadcast_to(x.shape, x.dtype)
    g.add(op, g.broadcast_to(x.shape, "bool"), *g.pick(pair, pair[::-1]))


@recipe(Kind.JUMPS, "Cast CastLike")
def cast(g, op):
    x, dtype = g.data(op), g.pick(*DLPACK_CODES)
    if is_float(x.dtype) and "int" in dtype:
        wide, limits = x.array.astype(np.float64), np.iinfo(dtype)
        if not ((wide >= limits.min) & (wide < limits.max)).all():
            raise Rejected("ONNX leaves it undefined")
    # Some of these round twice in ONNX Runtime, and some in TVM.
    if dtype == "bfloat16" and x.dtype not in ("float32", "bool", "int8", "uint8"):
        raise Rejected
    others = [g.fresh([2], dtype)] if op == "CastLike" else []
    g.add(op, x, *others, to=element_type(dtype), disputed=dtype == "float16")


@recipe(Kind.JUMPS, "BitCast")
def bit_cast(g, op):
    x = g.data(op, types=["int8", "uint16", "int32", "uint32", "int64"])
    fitting = [d for d in DLPACK_CODES if np.dtype(d).itemsize == x.array.itemsize]
    g.add(op, x, to=element_type(g.pick(*(dtype for dtype in fitting if "int" in dtype))))
