"""Requantization and tables, which `model/own_operators.py` defines."""

from collections.abc import Callable, Sequence
from typing import Any

from tvm import tirx

from deploykit.compiler.building.broadcasting import (
    broadcast_index,
    broadcast_shape,
    fitted,
    mapped,
)
from deploykit.compiler.building.context import Context, Converter, Node
from deploykit.compiler.building.emitter import Fusion, View, define
from deploykit.compiler.building.tensor import Tensor
from deploykit.compiler.building.values import Computed, Constant, Value, Weight, order_of, scalar
from deploykit.compiler.microkernels.requantization import Requantization
from deploykit.compiler.tir.rounding import ROUNDINGS, wide
from deploykit.frontend.graphs import dtype_name


def requantization_of(node: Node) -> Requantization:
    zero_point, low, high = (node.attributes[name] for name in ("zero_point", "low", "high"))
    dtype = dtype_name(node.attributes["to"])
    return Requantization(node.choice("rounding", *ROUNDINGS), zero_point, low, high, dtype)


def requantized(
    context: Context, x: Value, multiplier: Value, shift: Value, how: Requantization, *offset: Value
) -> Value:
    bits = _number(shift)
    only_shifts = _number(multiplier) == 1 and not offset and not how.rounds_twice
    if only_shifts and x.dtype == "int32" and bits is not None and 2 <= bits <= 30:
        return mapped(context, "requantize", lambda value: how.shifted(value, bits), x)
    if isinstance(multiplier, Computed):
        return _unfused(context, how.of, [x, multiplier, shift, *offset])
    return mapped(context, "requantize", how.of, x, multiplier, shift, *offset)


def _number(value: Value) -> int | None:
    return int(value.array) if isinstance(value, Constant) and not value.shape else None


def shifted_right(x: Tensor, bits: int) -> Tensor:
    """Rounded, and saturated to int32."""
    how = Requantization("up", 0, -(2**31), 2**31 - 1, "int32")
    return x.like(requantized(x.context, x.value, scalar(1, "int32"), scalar(bits, "int32"), how))


def _unfused(context: Context, formula: Callable[..., Any], operands: Sequence[Value]) -> Value:
    """Products of two computed values come in chains, as in Newton's method.

    Each step reads the last several times, so one expression for them all grows exponentially.
    """
    shape = broadcast_shape([operand.shape for operand in operands])

    def definition(*views: View) -> Any:
        def element(*index: Any) -> Any:
            return formula(*(view(*broadcast_index(index, view.shape)) for view in views))

        return define(broadcast_shape([view.shape for view in views]), element, "requantize")

    fitting = [fitted(context, operand, shape) for operand in operands]
    return context.emit.kernel("requantize", definition, *fitting, fusion=Fusion.NEVER)


def looked_up(context: Context, codes: Value, table: Value, first: int) -> Value:
    if isinstance(codes, Constant | Weight):
        return Tensor(context, table).take(Tensor(context, codes).astype("int64") - first).value
    order = order_of(codes)

    def definition(x: View, table: View) -> Any:
        def element(*index: Any) -> Any:
            position = x(*index).astype("int64") - wide(first)
            return table(tirx.min(tirx.max(position, wide(0)), wide(table.shape[0] - 1)))

        return define(x.shape, element, "lookup", order=order)

    return context.emit.kernel("lookup", definition, codes, table, order=order)


def _requantize(context: Context, node: Node) -> Value:
    return requantized(context, node[0], node[1], node[2], requantization_of(node))


OWN_DOMAIN_CONVERTERS: dict[str, Converter] = {"Requantize": _requantize}
