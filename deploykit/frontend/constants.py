"""Computes a node at build time, for constants and for the weight transform.

onnx.reference does most of the work. It is wrong for several operators and older operator sets,
so only those listed here are folded, and only in their newest form. The tests hold each of them to
what the device computes.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx

from deploykit.data.tensors import Array, is_float, is_half
from deploykit.errors import InputError
from deploykit.frontend import graphs

_MOVING = """
    BitCast Cast Compress Concat Constant ConstantOfShape Expand EyeLike Flatten Gather
    GatherElements GatherND Identity NonZero Reshape Slice Split Squeeze Tile Transpose Trilu
    Unsqueeze Where
"""
_COMPUTING = """
    Abs Add And ArgMax ArgMin BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Ceil Clip Cos
    CumSum Div Equal Exp Expm1 Floor Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual Log Log1p
    MatMul Max Min Mod Mul Neg Not Or Pad Pow Range Reciprocal ReduceMax ReduceMean ReduceMin
    ReduceProd ReduceSum Relu Round ScatterElements ScatterND Sigmoid Sign Sin Sqrt Sub Sum Tanh
    TopK Xor
"""
# No device can run these, so there is no other way to compute them.
_ONLY_FOLDED = "DequantizePacked MelWeightMatrix"
STAY_PACKED = [
    f"gguf:{name}" for name in ("q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "iq4_nl", "mxfp4")
]
"""The formats of DequantizePacked that a device does unpack."""
_FOLDED = frozenset([*_MOVING.split(), *_COMPUTING.split(), *_ONLY_FOLDED.split()])


def can_fold(node: onnx.NodeProto) -> bool:
    """Whether the node can be computed at build time, given constant inputs."""
    if node.op_type == "DequantizePacked" and graphs.attributes(node).get("format") in STAY_PACKED:
        return False
    return not node.domain and node.op_type in _FOLDED


def evaluate(node: onnx.NodeProto, inputs: Sequence[Array | None], opset: int) -> list[Array]:
    """The node's results. As on the device, 16-bit floats are computed in float32."""
    first = inputs[0] if inputs else None
    if first is not None and is_half(first.dtype.name) and node.op_type in _COMPUTING.split():
        wide = [a if a is None or a.dtype != first.dtype else a.astype(np.float32) for a in inputs]
        results = evaluate(node, wide, opset)
        with np.errstate(over="ignore"):
            return [a.astype(first.dtype) if a.dtype == np.float32 else a for a in results]
    try:
        with warnings.catch_warnings(action="ignore"):
            if node.op_type in _CORRECTED:
                return [np.asarray(_CORRECTED[node.op_type](*inputs, **graphs.attributes(node)))]
            return _by_onnx_reference(node, inputs, opset)
    except (IndexError, ZeroDivisionError) as error:
        raise InputError(f"cannot compute {node.op_type} on stored values: {error}") from error


def _by_onnx_reference(
    node: onnx.NodeProto, inputs: Sequence[Array | None], opset: int
) -> list[Array]:
    from onnx.reference import ReferenceEvaluator

    feeds = {name: array for name, array in zip(node.input, inputs, strict=True) if name}
    outputs = [name for name in node.output if name]
    # Only a function makes the evaluator honour the operator set, which in a stored transform may
    # be an old one.
    imports = [onnx.helper.make_opsetid("", opset)]
    function = onnx.helper.make_function("build", "node", list(feeds), outputs, [node], imports)
    results = ReferenceEvaluator(function).run(None, feeds, attributes={})
    by_name = dict(zip(outputs, results, strict=True))
    return [np.asarray(by_name.get(name, 0)) for name in node.output]


def _slice(data: Array, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Array:
    """Going backwards, a start before the first element means that element, unlike in NumPy."""
    index = [slice(None)] * data.ndim
    for i, (start, end) in enumerate(zip(starts, ends, strict=True)):
        axis = i if axes is None else axes[i]
        step = 1 if steps is None else int(steps[i])
        index[axis] = slice(max(int(start), -data.shape[axis]), int(end), step)
    return data[tuple(index)]


def _remainder(dividend: Array, divisor: Array, fmod: int = 0) -> Any:
    if not is_float(divisor.dtype.name) and not divisor.all():
        raise ZeroDivisionError("it divides an integer by zero")
    return np.fmod(dividend, divisor) if fmod else np.mod(dividend, divisor)


def _divide(dividend: Array, divisor: Array) -> Any:
    if is_float(dividend.dtype.name):
        return dividend / divisor
    return (dividend - _remainder(dividend, divisor, fmod=1)) // divisor


def _power(base: Array, exponent: Array) -> Any:
    return np.power(base.astype(np.float64), exponent.astype(np.float64)).astype(base.dtype)


def _reduction(reduce: Callable[..., Any]) -> Callable[..., Any]:
    def compute(
        data: Array, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Any:
        if axes is None or not len(axes):
            axes = () if noop_with_empty_axes else range(data.ndim)
        # Along an outer axis, NumPy keeps one running total, which in float32 drifts.
        wide = np.float64 if is_float(data.dtype.name) else np.int64
        result = reduce(data.astype(wide), tuple(axes), keepdims=bool(keepdims))
        return np.asarray(result).astype(data.dtype)

    return compute


def _mean(data: Array, axes: tuple[int, ...], keepdims: bool) -> Any:
    count = np.prod([data.shape[axis] for axis in axes], dtype=data.dtype)
    return _divide(data.sum(axes, keepdims=keepdims), count)


_CORRECTED: dict[str, Callable[..., Any]] = {
    "Div": _divide,
    "Mod": _remainder,
    "Pow": _power,
    "ReduceMean": _reduction(_mean),
    "ReduceSum": _reduction(np.sum),
    "Slice": _slice,
}
