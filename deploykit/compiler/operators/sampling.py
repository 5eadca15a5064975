"""GridSample: for each axis, tables of the places that a point reads and of their weights."""

import functools
import itertools
import operator
from typing import Any

from tvm import tirx

from deploykit.compiler.building.context import Context, Converter, Node
from deploykit.compiler.building.emitter import Fusion, View, define
from deploykit.compiler.building.tensor import Tensor
from deploykit.compiler.building.values import Value
from deploykit.compiler.operators.resizing import cubic_weight
from deploykit.compiler.tir import dims
from deploykit.errors import Unsupported

# Further out than any image, and still an int32.
_FAR = 2**30
_OUTSIDE = -1


def _taps(node: Node, point: Tensor, size: dims.Dim) -> list[tuple[Tensor, Tensor]]:
    """Places along an axis and their weights, for coordinates from -1 to 1."""
    mode = node.choice("mode", "linear", "nearest", "cubic")
    if node.attributes.get("align_corners"):
        position = (point + 1) / 2 * (size - 1)
    else:
        position = ((point + 1) * size - 1) / 2
    position = position.clip(-_FAR, _FAR)
    base = position.apply("Round" if mode == "nearest" else "Floor")
    fraction = position - base
    if mode == "nearest":
        weights = {0: fraction * 0 + 1}
    elif mode == "linear":
        weights = {0: 1 - fraction, 1: fraction}
    else:
        weights = {k: cubic_weight(abs(fraction - k), -0.75) for k in range(-1, 3)}
    first = base.replaced(base.apply("IsNaN"), 0).astype("int32")
    return [(_padded(node, first + k, size), weight) for k, weight in weights.items()]


def _padded(node: Node, place: Tensor, size: dims.Dim) -> Tensor:
    padding = node.choice("padding_mode", "zeros", "border", "reflection")
    if padding == "zeros":
        return place.replaced((place < 0) | (place > size - 1), _OUTSIDE)
    if padding == "border":
        return place.clip(0, size - 1)
    if node.attributes.get("align_corners"):
        period = mirror = place.like(dims.larger(dims.plain(2 * size - 2), 1))
    else:
        period, mirror = place.like(2 * size), place.like(2 * size - 1)
    folded = place % period
    return folded.apply("Min", mirror - folded)


def _grid_sample(context: Context, node: Node) -> Value:
    data, rank = node[0], len(node[0].shape) - 2
    if rank < 1 or len(node[1].shape) != rank + 2:
        raise Unsupported("its grid does not suit its input")
    shape = (data.shape[0], *node[1].shape[1:-1], rank)
    grid = Tensor(context, context.emit.assume_shape(node[1], shape))
    # The grid lists the last axis first.
    axes = [_taps(node, grid.take(-1 - a, -1), data.shape[2 + a]) for a in range(rank)]
    wide = "float64" if "float64" in (data.dtype, grid.dtype) else "float32"
    count = len(axes[0])

    def definition(source: View, *tables: View) -> Any:
        def element(batch: Any, channel: Any, *point: Any) -> Any:
            read = [table(batch, *point) for table in tables]
            taps = list(zip(read[::2], read[1::2], strict=True))
            terms = []
            for chosen in itertools.product(*(taps[a * count :][:count] for a in range(rank))):
                places, weights = zip(*chosen, strict=True)
                value = source(batch, channel, *(tirx.max(p, 0).astype("int64") for p in places))
                inside = tirx.all(*(place != _OUTSIDE for place in places))
                term = tirx.Select(inside, value, tirx.const(0, source.dtype))
                if count > 1:
                    term = functools.reduce(operator.mul, weights).astype(wide) * term.astype(wide)
                terms.append(term)
            return functools.reduce(operator.add, terms).astype(source.dtype)

        return define([*source.shape[:2], *tables[0].shape[1:]], element, "grid_sample")

    tables = [table.value for taps in axes for tap in taps for table in tap]
    # Fused, the tables would be computed again for each channel.
    return context.emit.kernel("grid_sample", definition, data, *tables, fusion=Fusion.NEVER)


FLOAT32_CONVERTERS: dict[str, Converter] = {"GridSample": _grid_sample}
