"""Evaluates shape arithmetic at compile time, though some dimensions are only symbols."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from tvm import tirx

from deploykit.compiler.building.values import (
    Computed,
    Constant,
    Symbolic,
    Value,
    from_dims,
    known_entries,
    object_array,
)
from deploykit.compiler.graph.editing import LATEST_OPSET
from deploykit.compiler.tir import dims
from deploykit.data.tensors import Array
from deploykit.frontend.constants import evaluate
from deploykit.frontend.graphs import attributes
from deploykit.frontend.traits import movers, traits_of

# A longer tensor is no shape, and is cheaper to compute on the device.
_LONGEST = 64
# Operators that only move entries, and which of their inputs hold those entries.
_MOVERS = {name: slice(*traits_of(name).moved) for name in movers("rearranges", "selects", "joins")}


def _divide(dividend: dims.Dim, divisor: dims.Dim) -> dims.Dim:
    if dims.provably(dividend >= 0) and dims.provably(divisor >= 0):
        return dims.quotient([dividend], [divisor])
    return tirx.truncdiv(dims.as_expr(dividend), dims.as_expr(_never_zero(divisor)))


def _remainder(dividend: dims.Dim, divisor: dims.Dim) -> dims.Dim:
    return dividend % _never_zero(divisor)


def _never_zero(divisor: dims.Dim) -> dims.Dim:
    """An empty tensor must not make the device trap."""
    if dims.is_static(divisor):
        return divisor
    return tirx.Select(tirx.EQ(divisor, dims.as_expr(0)), dims.as_expr(1), divisor)


_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _divide,
    "Mod": _remainder,
    "Min": dims.smaller,
    "Max": dims.larger,
}
_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
}
_SHAPE_TYPES = {onnx.TensorProto.INT32: "int32", onnx.TensorProto.INT64: "int64"}


def evaluate_symbolic(node: onnx.NodeProto, inputs: Sequence[Value | None]) -> list[Value] | None:
    """None if the node has to run on the device."""
    known = [value for value in inputs if isinstance(value, Constant | Symbolic)]
    if len(known) != sum(value is not None for value in inputs):
        return None
    if any(value.array.size > _LONGEST for value in known):
        return None
    dtype = next(value.dtype for value in known if isinstance(value, Symbolic))
    if node.op_type in _MOVERS:
        moved = _move(node, inputs)
        return None if moved is None else [from_dims(entries, dtype) for entries in moved]
    arrays, options = [object_array(value.array) for value in known], attributes(node)
    if node.op_type == "Cast" and options["to"] in _SHAPE_TYPES:
        # No size, and so nothing that an exporter computes from sizes, overflows int32.
        return [from_dims(arrays[0], _SHAPE_TYPES[options["to"]])]
    if any(value.dtype != dtype for value in known):
        return None
    if node.op_type in ("Div", "Mod") and any(dims.is_value(d, 0) for d in arrays[1].flat):
        return None
    if node.op_type in _ARITHMETIC and not options.get("fmod"):
        combine = np.frompyfunc(_ARITHMETIC[node.op_type], 2, 1)
        result = functools.reduce(lambda a, b: object_array(combine(a, b)), arrays)
        return [from_dims(result, dtype)]
    if node.op_type == "Neg":
        return [from_dims(np.frompyfunc(operator.neg, 1, 1)(arrays[0]), dtype)]
    if node.op_type == "ReduceProd" and arrays[0].ndim == 1 and len(arrays) == 1:
        total = dims.product(arrays[0])
        return [from_dims([total] if options.get("keepdims", 1) else total, dtype)]
    if node.op_type == "Equal" or node.op_type in _COMPARISONS:
        compare = _COMPARISONS.get(node.op_type)
        decide = functools.partial(_decided, compare) if compare else _equal
        answers = object_array(np.frompyfunc(decide, 2, 1)(*arrays))
        if all(answer is not None for answer in answers.flat):
            return [Constant(answers.astype(bool))]
    return None


def with_known_entries(
    node: onnx.NodeProto, inputs: Sequence[Value | None], results: Sequence[Value]
) -> Sequence[Value]:
    """One computed entry among sizes or scales need not hide the others from the compiler."""
    if not all(isinstance(value, Computed) and _may_be_shape(value) for value in results):
        return results
    moved: list[Array] | None = None
    if node.op_type == "Cast" and isinstance(source := inputs[0], Computed):
        is_whole = {source.dtype, results[0].dtype} <= set(_SHAPE_TYPES.values())
        moved = [source.known] if is_whole and source.known is not None else None
    elif node.op_type in _MOVERS and node.op_type != "Where":
        moved = _move(node, inputs)
    if not moved:
        return results
    return [
        replace(value, known=entries) if isinstance(value, Computed) else value
        for value, entries in zip(results, moved, strict=True)
    ]


def _may_be_shape(value: Value) -> bool:
    is_short = dims.is_static(*value.shape) and math.prod(value.shape) <= _LONGEST
    return is_short and value.dtype in (*_SHAPE_TYPES.values(), "float32")


def _decided(compare: Callable[[Any, Any], Any], first: dims.Dim, second: dims.Dim) -> bool | None:
    condition = compare(first, second)
    if isinstance(condition, bool) or dims.provably(condition):
        return condition is not False
    return False if dims.provably(tirx.Not(condition)) else None


def _equal(first: dims.Dim, second: dims.Dim) -> bool | None:
    if dims.same(first, second):
        return True
    return False if dims.provably(first < second) or dims.provably(first > second) else None


def _move(node: onnx.NodeProto, inputs: Sequence[Value | None]) -> list[Array] | None:
    """Runs the operator on each entry's position in a table, and looks the results up.

    An entry that only the device knows is None.
    """
    moved = range(len(inputs))[_MOVERS[node.op_type]]
    table: list[dims.Dim] = []
    arrays: list[Array | None] = []
    for index, value in enumerate(inputs):
        if index in moved and value and _may_be_shape(value):
            entries = known_entries(value)
            arrays.append(np.arange(entries.size).reshape(value.shape) + len(table))
            table += entries.flat
        elif index in moved or not isinstance(value, Constant | None):
            return None
        else:
            arrays.append(value.array if value else None)
    if all(entry is None for entry in table):
        return None
    if (
        node.op_type in ("Expand", "Tile")
        and math.prod(np.asarray(arrays[1]).ravel().tolist()) > _LONGEST
    ):
        return None
    try:
        positions = evaluate(node, arrays, LATEST_OPSET)
    except Exception:  # The converter says what is wrong with the node.
        return None
    return [object_array(object_array(table)[found]) for found in positions]
