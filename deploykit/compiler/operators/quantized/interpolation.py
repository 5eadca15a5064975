"""Bilinear resizing of bytes, with channels last, by weights that are whole numbers.

For each of `rows` and `columns`, the attributes list every output's `lower` and `upper` neighbour
and the `share` of the upper one, out of 2**`bits`. The sum is rounded once, as `rounding` says.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import tirx

from deploykit.compiler.building.context import Context, Node
from deploykit.compiler.building.emitter import Fusion, View, define
from deploykit.compiler.building.values import Constant, Order, Value, identity_order
from deploykit.compiler.graph.integer_only.neighbours import feeds_only_arg_max
from deploykit.compiler.tir.stages import Expr, named

_ROWS, _COLUMNS = 1, 2
# Each row of a channel is contiguous, so that ArgMax compares vectors of pixels.
_CHANNELS_APART = (0, 1, 3, 2)
_CACHE_LINE_ELEMENTS = 32


def interpolate(context: Context, node: Node) -> Value:
    """Along the rows last, where whole lines of the image share their weights."""
    x, given = node[0], node.attributes
    bits = given["rows_bits"] + given["columns_bits"]
    wide = x.dtype.replace("8", "16") if bits <= 8 else "int32"
    order = _CHANNELS_APART if feeds_only_arg_max(node.proto) else identity_order(4)

    def rounded(total: Expr) -> Expr:
        if not bits:
            return total.astype(x.dtype)
        half, shift = (tirx.const(number, wide) for number in (1 << (bits - 1), bits))
        if given["rounding"] == "away":
            half += total >> tirx.const(np.iinfo(wide).bits - 1, wide)
        return ((total + half) >> shift).astype(x.dtype)

    lines = _along(context, node, x, _COLUMNS, wide, order, lambda total: total)
    return _along(context, node, lines, _ROWS, wide, order, rounded)


def _along(
    context: Context,
    node: Node,
    x: Value,
    axis: int,
    wide: str,
    order: Order,
    finish: Callable[[Expr], Expr],
) -> Value:
    name = "rows" if axis == _ROWS else "columns"
    lower, upper, share = (node.attributes[f"{name}_{key}"] for key in ("lower", "upper", "share"))
    if axis == _COLUMNS and order == _CHANNELS_APART:
        # Lines that are an odd number of cache lines apart do not compete for the same sets.
        extra = (_CACHE_LINE_ELEMENTS - len(share)) % (2 * _CACHE_LINE_ELEMENTS)
        lower, upper, share = (np.pad(each, (0, extra)) for each in (lower, upper, share))
    places = Constant(np.array([lower, upper], np.int32))
    whole = 2 ** node.attributes[f"{name}_bits"]
    weights = Constant(np.array([np.subtract(whole, share), share], np.int16))

    def definition(source: View, places: View, weights: View) -> Any:
        def element(*index: Any) -> Any:
            def term(side: int) -> Expr:
                place = places(side, index[axis]).astype("int64")
                value = source(*index[:axis], place, *index[axis + 1 :])
                return value.astype(wide) * weights(side, index[axis]).astype(wide)

            return named(term(0) + term(1), finish)

        shape = list(source.shape)
        shape[_COLUMNS] = len(node.attributes["columns_share"])
        shape[axis] = len(share)
        return define(shape, element, "interpolate", order)

    fusion = Fusion.AS_BROADCAST if axis == _ROWS else Fusion.NEVER
    return context.emit.kernel(
        "interpolate", definition, x, places, weights, order=order, fusion=fusion
    )
