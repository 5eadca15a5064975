"""Reductions and softmax, done in whatever axis order the data already has."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tvm import relax, tirx

from deploykit.compiler.building.broadcasting import mapped
from deploykit.compiler.building.context import Context, Converter, Node
from deploykit.compiler.building.tensor import Tensor
from deploykit.compiler.building.values import Value, from_dims, order_of
from deploykit.compiler.tir import dims, scalars
from deploykit.data.tensors import is_float
from deploykit.errors import Unsupported

_MOST_PACKED_PLACES = 2**23

_Reduction = Callable[[Tensor, Sequence[int], bool], Tensor]


def reduction_kernel(operation: Any, data: Tensor, axes: Sequence[int], keep: bool) -> Tensor:
    """`operation` is one of Relax's. Its maximum and minimum may lose a NaN or an infinity."""
    if not axes:
        return data
    order, emit = order_of(data.value), data.context.emit
    call = operation(emit.expr(data.value, order), [order.index(axis) for axis in axes], keep)
    if not keep:
        kept = [axis for axis in order if axis not in axes]
        order = tuple(sorted(kept).index(axis) for axis in kept)
    return data.like(emit.value(call, order))


def _mean(data: Tensor, axes: Sequence[int], keep: bool) -> Tensor:
    if is_float(data.dtype):
        return reduction_kernel(relax.op.mean, data, axes, keep)
    count = data.like(from_dims(dims.product(data.shape[axis] for axis in axes)))
    return (data.astype("int64").reduce("Sum", axes, keep) / count).astype(data.dtype)


def _sort_keys(data: Tensor, largest: bool) -> Tensor:
    """Integers that are ordered as the data is, with NaN beyond the end that is sought."""
    if not is_float(data.dtype):
        return data.astype("uint8") if data.dtype == "bool" else data
    keys = mapped(data.context, "sort_key", lambda x: scalars.sort_key(x, largest), data.value)
    return data.like(keys)


def _extreme(largest: bool) -> _Reduction:
    def reduce(data: Tensor, axes: Sequence[int], keep: bool) -> Tensor:
        if not axes:
            return data
        operation = relax.op.max if largest else relax.op.min
        best = reduction_kernel(operation, _sort_keys(data, largest), axes, keep)
        if not is_float(data.dtype):
            return best.astype(data.dtype)

        def restore(key: Any) -> Any:
            return scalars.from_sort_key(key, data.dtype)

        return data.like(mapped(data.context, "extreme", restore, best.value))

    return reduce


def _in_floats(reduce: _Reduction) -> _Reduction:
    def through_floats(data: Tensor, axes: Sequence[int], keep: bool) -> Tensor:
        wide = data if is_float(data.dtype) else data.astype("float64")
        return reduce(wide, axes, keep).astype(data.dtype)

    return through_floats


def _log_sum_exp(data: Tensor, axes: Sequence[int], keep: bool) -> Tensor:
    top = data.reduce("Max", axes)
    shift = top.replaced(top.apply("IsInf"), 0)
    total = (data - shift).apply("Exp").reduce("Sum", axes, keep).apply("Log")
    return total + shift.reshape(*total.shape)


_REDUCTIONS: dict[str, _Reduction] = {
    "ReduceL1": lambda data, *how: abs(data).reduce("Sum", *how),
    "ReduceL2": _in_floats(lambda data, *how: (data * data).reduce("Sum", *how).apply("Sqrt")),
    "ReduceLogSum": _in_floats(lambda data, *how: data.reduce("Sum", *how).apply("Log")),
    "ReduceLogSumExp": _in_floats(_log_sum_exp),
    "ReduceMax": _extreme(largest=True),
    "ReduceMean": _mean,
    "ReduceMin": _extreme(largest=False),
    "ReduceProd": functools.partial(reduction_kernel, relax.op.prod),
    "ReduceSum": functools.partial(reduction_kernel, relax.op.sum),
    "ReduceSumSquare": lambda data, *how: (data * data).reduce("Sum", *how),
}


def axes_of(node: Node) -> list[int]:
    rank = len(node[0].shape)
    axes = sorted(set(node.axes(1, rank)))
    return axes if axes or node.attributes.get("noop_with_empty_axes") else list(range(rank))


def _reduce(context: Context, node: Node) -> Value:
    keep = bool(node.attributes.get("keepdims", 1))
    return _REDUCTIONS[node.op_type](Tensor(context, node[0]), axes_of(node), keep).value


def _global_pool(context: Context, node: Node) -> Value:
    data = Tensor(context, node[0])
    axes = range(2, len(data.shape))
    if node.op_type != "GlobalLpPool":
        return data.reduce("Max" if node.op_type == "GlobalMaxPool" else "Mean", axes).value
    return lp_norm(node, data, lambda powers: powers.reduce("Sum", axes)).value


def lp_norm(node: Node, data: Tensor, add_up: Callable[[Tensor], Tensor]) -> Tensor:
    if (p := node.attributes.get("p", 2)) < 1:
        raise Unsupported(f"its 'p' is {p}, and must be at least 1")
    total = add_up(abs(data).apply("Pow", p))
    return total.apply("Sqrt") if p == 2 else total.apply("Pow", 1 / p)


def _place_of_extreme(context: Context, node: Node) -> Value:
    """As in NumPy, a NaN wins."""
    largest, rank = node.op_type == "ArgMax", len(node[0].shape)
    axis, keys = node.axis(0, rank), _sort_keys(Tensor(context, node[0]), largest)
    if dims.is_value(keys.shape[axis], 0):
        raise Unsupported("its axis is empty")
    keep = bool(node.attributes.get("keepdims", 1))
    if keys.dtype in ("int8", "uint8") and dims.provably(keys.shape[axis] <= _MOST_PACKED_PLACES):
        counts_down = largest != bool(node.attributes.get("select_last_index"))
        return _place_by_packing(keys, axis, keep, largest, counts_down).value
    is_best = keys.equals(keys.reduce("Max" if largest else "Min", [axis]))
    places = Tensor.range(context, keys.shape[axis]).astype("int32").along(axis, rank)
    kind, never = ("Max", 0) if node.attributes.get("select_last_index") else ("Min", 2**31 - 1)
    candidates = places.like(never).replaced(is_best, places)
    return candidates.reduce(kind, [axis], keep).astype("int64").value


def _place_by_packing(
    data: Tensor, axis: int, keep: bool, largest: bool, counts_down: bool
) -> Tensor:
    """Each byte gets its place in the bits below it, so that one reduction finds both."""
    length = data.shape[axis]
    is_short = dims.provably(length <= 256)
    wide = data.dtype.replace("8", "16") if is_short else "int32"
    last = 255 if is_short else _MOST_PACKED_PLACES - 1
    places = Tensor.range(data.context, length)
    places = (last - places if counts_down else places).astype(wide).along(axis, len(data.shape))

    def packed(byte: Any, place: Any) -> Any:
        return (byte.astype(wide) << tirx.const(last.bit_length(), wide)) | place

    def unpacked(key: Any) -> Any:
        place = key.astype("int64") & last
        return last - place if counts_down else place

    keys = data.like(mapped(data.context, "pack", packed, data.value, places.value))
    best = keys.reduce("Max" if largest else "Min", [axis], keep)
    return data.like(mapped(data.context, "place", unpacked, best.value))


def _softmax(data: Tensor, axis: int) -> Tensor:
    order, emit = order_of(data.value), data.context.emit
    call = relax.op.nn.softmax(emit.expr(data.value, order), order.index(axis))
    return data.like(emit.value(call, order))


def _log_softmax(data: Tensor, axis: int) -> Tensor:
    """The largest term, a 1, is left out of the sum, which would otherwise swallow a small loss."""
    shifted = data - data.reduce("Max", [axis])
    is_top = shifted.equals(0)
    others = shifted.apply("Exp").replaced(is_top, 0).reduce("Sum", [axis])
    ties = is_top.astype("int32").reduce("Sum", [axis]) - 1
    return shifted - (others + ties.astype(data.dtype)).apply("Log1p")


def _hardmax(data: Tensor, axis: int) -> Tensor:
    places = Tensor.range(data.context, data.shape[axis]).along(axis, len(data.shape))
    return data.apply("ArgMax", axis=axis).equals(places).astype(data.dtype)


_ALONG_AXIS = {"Hardmax": _hardmax, "LogSoftmax": _log_softmax, "Softmax": _softmax}


def _along_axis(context: Context, node: Node) -> Value:
    data, shape = Tensor(context, node[0]), node[0].shape
    axis, operator = node.axis(-1, len(shape)), node.op_type.removeprefix("Flat")
    if dims.is_value(dims.product(shape), 0):
        return context.apply("Expand", data.like(0).value, from_dims(shape))
    if operator != node.op_type:
        # It runs over `axis` and all that follow, as one.
        data = data.reshape(*shape[:axis], dims.product(shape[axis:]))
    return _ALONG_AXIS[operator](data, axis).reshape(*shape).value


FLOAT32_CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(_REDUCTIONS, _reduce),
    **dict.fromkeys(_ALONG_AXIS, _along_axis),
    **dict.fromkeys(("ArgMax", "ArgMin"), _place_of_extreme),
    **dict.fromkeys(("GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool"), _global_pool),
}
OWN_DOMAIN_CONVERTERS: dict[str, Converter] = {f"Flat{name}": _along_axis for name in _ALONG_AXIS}
