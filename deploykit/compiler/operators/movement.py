"""Operators that reshape, rearrange or repeat data."""

import itertools
from typing import Any

from tvm import relax, tirx

from deploykit.compiler.building.broadcasting import (
    broadcast_shape,
    check_same_type,
    common_shape,
    fitted,
)
from deploykit.compiler.building.checks import sizes_from
from deploykit.compiler.building.context import (
    Context,
    Converter,
    NeedsValue,
    Node,
    reshaped,
)
from deploykit.compiler.building.emitter import View, define
from deploykit.compiler.building.recipes import Joined, Span
from deploykit.compiler.building.reshaping import orders_for_reshape
from deploykit.compiler.building.tensor import Tensor
from deploykit.compiler.building.values import (
    Computed,
    Order,
    Value,
    from_dims,
    in_memory_order,
    known_entries,
    order_of,
    scalar,
)
from deploykit.compiler.graph.integer_only.neighbours import feeds_only_layers
from deploykit.compiler.tir import dims
from deploykit.errors import Unsupported


def _shape(context: Context, node: Node) -> Value:
    return from_dims(node[0].shape[node.attributes.get("start", 0) : node.attributes.get("end")])


# TVM's kernel for a reshape grows severalfold with each, until LLVM takes minutes over it.
_MOST_SYMBOLIC_DIVISORS = 2


def _reshape(context: Context, node: Node) -> Value:
    data = node[0]
    shape = _known_target(node) if node.is_known(1) else _computed_target(context, node)
    if len(shape) == len(data.shape) and all(map(dims.same, shape, data.shape)):
        return data
    count, wanted = dims.product(data.shape), dims.product(shape)
    if dims.is_static(count, wanted) and count != wanted:
        raise Unsupported(f"it cannot give {list(data.shape)} the shape {shape}")
    if dims.is_value(count, 0) or dims.is_value(wanted, 0):
        # TVM reads a 0 as "keep this dimension".
        return context.apply("Expand", scalar(0, data.dtype), from_dims(shape))
    if not dims.same(count, wanted):
        # The sizes may agree for the inputs that the model is meant for. The VM checks.
        flat = _as_shape(context, data, [count])
        data = context.emit.assume_shape(flat, (wanted,))
    return _as_shape(context, data, shape)


def _as_shape(context: Context, data: Value, shape: list[dims.Dim]) -> Value:
    if sum(not dims.is_static(dim) for dim in data.shape[1:]) > _MOST_SYMBOLIC_DIVISORS:
        return context.emit.view(data, shape)
    read, order = orders_for_reshape(data.shape, order_of(data), tuple(shape))
    stored = relax.ShapeExpr([shape[axis] for axis in order])
    return context.emit.value(relax.op.reshape(context.emit.expr(data, read), stored), order)


def _known_target(node: Node) -> list[dims.Dim]:
    """The shape that a Reshape asks for, with its 0 and -1 worked out."""
    source, shape = node[0].shape, node.integers(1)
    if not node.attributes.get("allowzero"):
        if any(dims.is_value(dim, 0) for dim in shape[len(source) :]):
            raise Unsupported(f"{shape} keeps a dimension that {list(source)} does not have")
        shape = [source[i] if dims.is_value(dim, 0) else dim for i, dim in enumerate(shape)]
    given = [dim for dim in shape if not dims.is_value(dim, -1)]
    has_free = len(given) < len(shape)
    if len(given) < len(shape) - 1 or any(dims.provably(dim < int(has_free)) for dim in given):
        raise Unsupported(f"it cannot give {list(source)} the shape {shape}")
    return [dims.quotient(source, given) if dims.is_value(dim, -1) else dim for dim in shape]


def _computed_target(context: Context, node: Node) -> list[dims.Dim]:
    source, shape = node[0].shape, Tensor(context, node[1])
    rank = _length(shape)
    if not node.attributes.get("allowzero"):
        shape = shape.replaced(shape.equals(0), from_dims([*source, *[0] * rank][:rank]))
    is_free = shape.equals(-1)
    given = shape.replaced(is_free, 1).reduce("Prod", [0]).apply("Max", 1)
    shape = shape.replaced(is_free, shape.like(dims.product(source)) / given)
    sizes = sizes_from(context, "Reshape", shape.value)
    for axis, known in enumerate(known_entries(node[1]).flat):
        if dims.is_value(known, 0) and not node.attributes.get("allowzero"):
            sizes[axis] = source[axis] if axis < len(source) else sizes[axis]
        elif known is not None and dims.provably(known >= 0):
            sizes[axis] = known
    return sizes


def _length(vector: Tensor) -> int:
    if not dims.is_static(length := dims.product(vector.shape)):
        raise NeedsValue("the rank of its result is not known until it runs")
    return int(length)


def _flatten(context: Context, node: Node) -> Value:
    shape, axis = node[0].shape, node.attributes.get("axis", 1)
    if abs(axis) > len(shape):
        raise Unsupported(f"axis {axis} is out of range for {len(shape)} dimensions")
    return reshaped(context, node[0], [dims.product(shape[:axis]), dims.product(shape[axis:])])


def _squeeze(context: Context, node: Node) -> Value:
    shape = node[0].shape
    if not node.is_known(1):
        axes = Tensor(context, node[1])
        kept = _other_axes(axes, len(shape))
        return _reshaped_to(node, axes.like(from_dims(list(shape))).take(kept))
    dropped = node.axes(1, len(shape))
    if not dropped:
        dropped = [axis for axis, dim in enumerate(shape) if context.is_one(dim)]
    return reshaped(context, node[0], [d for axis, d in enumerate(shape) if axis not in dropped])


def _unsqueeze(context: Context, node: Node) -> Value:
    shape = list(node[0].shape)
    if not node.is_known(1):
        axes = Tensor(context, node[1])
        rank = len(shape) + _length(axes)
        ones = axes.like(from_dims([1] * rank))
        if not shape:
            return reshaped(context, node[0], [1] * rank)
        target = ones.apply("ScatterElements", _other_axes(axes, rank), from_dims(shape))
        return _reshaped_to(node, target)
    for axis in sorted(node.axes(1, len(shape) + len(node.integers(1)))):
        shape.insert(axis, 1)
    return reshaped(context, node[0], shape)


def _other_axes(axes: Tensor, rank: int) -> Tensor:
    """Those of so many that are not among `axes`, which the device computes."""
    named = axes.like(from_dims([0] * rank)).apply(
        "ScatterElements", axes.reshape(-1), from_dims([1] * _length(axes))
    )
    others = Tensor.range(axes.context, rank).apply("Compress", named.equals(0))
    return axes.like(axes.context.emit.assume_shape(others.value, (rank - _length(axes),)))


def _reshaped_to(node: Node, shape: Tensor) -> Value:
    sizes = sizes_from(shape.context, node.op_type, shape.value) if shape.shape[0] else []
    return reshaped(shape.context, node[0], sizes)


def _transpose(context: Context, node: Node) -> Value:
    data = node[0]
    perm = list(node.attributes.get("perm", reversed(range(len(data.shape)))))
    if sorted(perm) != list(range(len(data.shape))):
        raise Unsupported(f"{perm} is not a permutation of {len(data.shape)} axes")
    order = order_of(data)
    return Computed(context.emit.expr(data, order), tuple(perm.index(axis) for axis in order))


def _concat(context: Context, node: Node) -> Value:
    parts = node.operands
    check_same_type(*parts)
    axis = node.axis(0, len(parts[0].shape))
    if any(len(part.shape) != len(parts[0].shape) for part in parts):
        raise Unsupported("its inputs have different ranks")
    parts = [part for part in parts if not dims.is_value(part.shape[axis], 0)] or parts[:1]
    common = broadcast_shape([(*part.shape[:axis], 1, *part.shape[axis + 1 :]) for part in parts])
    order = order_of(next((part for part in parts if isinstance(part, Computed)), parts[0]))
    parts = [
        context.emit.assume_shape(part, (*common[:axis], part.shape[axis], *common[axis + 1 :]))
        for part in parts
    ]
    if len(parts) == 1:
        return parts[0]

    def definition(*sources: View) -> Any:
        ends = list(itertools.accumulate((source.shape[axis] for source in sources), initial=0))

        # A balanced tree of tests. TVM's chain of them takes its simplifier exponential time.
        def pick(index: tuple[Any, ...], low: int, high: int) -> Any:
            if high - low == 1:
                return sources[low](*index[:axis], index[axis] - ends[low], *index[axis + 1 :])
            middle = (low + high) // 2
            halves = pick(index, low, middle), pick(index, middle, high)
            return tirx.if_then_else(index[axis] < ends[middle], *halves)

        shape = (*sources[0].shape[:axis], ends[-1], *sources[0].shape[axis + 1 :])
        return define(shape, lambda *index: pick(index, 0, len(sources)), "concat", order)

    result = context.emit.kernel("concat", definition, *parts, order=order)
    if feeds_only_layers(node.proto) and axis == order[-1] and dims.is_static(result.shape[axis]):
        spans = [span for part in parts for span in _spans_of(context, part, order)]
        context.emit.leave_recipe(result, Joined(tuple(spans)))
    return result


def _spans_of(context: Context, part: Value, order: Order) -> tuple[Span, ...]:
    arranged = context.emit.arranged(part, order)
    if not isinstance(recipe := context.emit.recipe_of(arranged), Joined):
        return (Span(in_memory_order(arranged), 0, part.shape[order[-1]]),)
    context.emit.follow_recipe(arranged)
    return recipe.spans


def _expand(context: Context, node: Node) -> Value:
    data, wanted = node[0], tuple(sizes_from(context, "Expand", node[1]))
    _check_broadcasts(wanted, data.shape)
    shape = common_shape(context, [data.shape, wanted])
    source = context.emit.expr(fitted(context, data, shape))
    return context.emit.value(relax.op.broadcast_to(source, relax.ShapeExpr(shape)))


def _check_broadcasts(wanted: dims.Shape, shape: dims.Shape) -> None:
    for size, dim in zip(reversed(wanted), reversed(shape), strict=False):
        if dims.is_static(size, dim) and size != dim and 1 not in (size, dim):
            raise Unsupported(f"it cannot expand a dimension of {dim} to {size}")


def _tile(context: Context, node: Node) -> Value:
    data, repeats = node[0], sizes_from(context, "Tile", node[1])
    if len(repeats) != len(data.shape):
        raise Unsupported(f"it has {len(repeats)} repeats for {len(data.shape)} axes")
    # Each axis gains one before it, along which the data is broadcast.
    spaced = [size for dim in data.shape for size in (1, dim)]
    repeated = [size for pair in zip(repeats, data.shape, strict=True) for size in pair]
    expanded = context.apply("Expand", reshaped(context, data, spaced), from_dims(repeated))
    shape = map(dims.product, zip(repeats, data.shape, strict=True))
    return reshaped(context, expanded, list(shape))


def _triangle(context: Context, node: Node) -> Value:
    data, order = node[0], order_of(node[0])
    if len(data.shape) < 2:
        raise Unsupported("its input is not a matrix")
    diagonal = reshaped(context, node.optional(1) or from_dims(0), [])

    def definition(source: View, k: View) -> Any:
        def element(*index: Any) -> Any:
            offset = index[-1] - index[-2]
            kept = offset >= k() if node.attributes.get("upper", 1) else offset <= k()
            return tirx.Select(kept, source(*index), tirx.const(0, source.dtype))

        return define(source.shape, element, "trilu", order)

    return context.emit.kernel("trilu", definition, data, diagonal, order=order)


def _blocks(node: Node) -> tuple[int, bool]:
    """The size of a block, and whether its pixels lie within each channel."""
    if (block := node.attributes["blocksize"]) < 1 or len(node[0].shape) != 4:
        raise Unsupported("it takes an image of 4 axes, and a positive block size")
    return block, node.choice("mode", "DCR", "CRD") == "CRD"


def _space_to_depth(context: Context, node: Node) -> Value:
    block, channels_first = _blocks(node)
    batch, channels, height, width = node[0].shape
    rows, columns = dims.quotient([height], [block]), dims.quotient([width], [block])
    cells = Tensor(context, node[0]).reshape(batch, channels, rows, block, columns, block)
    perm = (0, 1, 3, 5, 2, 4) if channels_first else (0, 3, 5, 1, 2, 4)
    return cells.transpose(*perm).reshape(batch, channels * block**2, rows, columns).value


def _depth_to_space(context: Context, node: Node) -> Value:
    block, channels_first = _blocks(node)
    batch, depth, height, width = node[0].shape
    channels, data = dims.quotient([depth], [block**2]), Tensor(context, node[0])
    if channels_first:
        cells = data.reshape(batch, channels, block, block, height, width)
    else:
        cells = data.reshape(batch, block, block, channels, height, width)
    perm = (0, 1, 4, 2, 5, 3) if channels_first else (0, 3, 4, 1, 5, 2)
    return cells.transpose(*perm).reshape(batch, channels, height * block, width * block).value


CONVERTERS: dict[str, Converter] = {
    "Concat": _concat,
    "DepthToSpace": _depth_to_space,
    "Expand": _expand,
    "Flatten": _flatten,
    "Identity": lambda context, node: node[0],
    "Reshape": _reshape,
    "Shape": _shape,
    "Size": lambda context, node: from_dims(dims.product(node[0].shape)),
    "SpaceToDepth": _space_to_depth,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Trilu": _triangle,
    "Unsqueeze": _unsqueeze,
}
