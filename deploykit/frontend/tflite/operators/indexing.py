"""Slices, gathers and scatters."""

import numpy as np

from deploykit.data.tensors import is_float
from deploykit.errors import Unsupported
from deploykit.frontend.tflite import fixed_point, floats
from deploykit.frontend.tflite.builder import END, Value
from deploykit.frontend.tflite.call import Call, Translator, normalised_axis
from deploykit.frontend.tflite.operators.movement import by_parts

_SEGMENT_REDUCTIONS = {"MAX": "max", "MIN": "min", "PROD": "mul", "SUM": "add"}


def _slice(call: Call) -> Value:
    x = call[0]
    for axis, (start, length) in enumerate(zip(call.entries(1), call.entries(2), strict=True)):
        if isinstance(length, Value):
            x = x.cut(axis, start, (length < 0).select(END, start + length))
        elif start == 0 and length in (-1, x.shape[axis]):
            continue
        elif length < 0:
            x = x.cut(axis, start, END)
        elif isinstance(start, Value):
            # Unlike a Slice from there, this has a shape that is known.
            x = x.take(call.builder.arange(length) + start, axis)
        else:
            x = x.cut(axis, start, start + length)
    return x


def _strided_slice(call: Call) -> Value:
    x, options = call[0], call.options("StridedSlice")
    begins, ends, strides = call.entries(1), call.entries(2), call.integers(3)
    if 0 in strides:
        raise Unsupported("it has a stride of 0")
    axis = 0
    for entry, (begin, end, stride) in enumerate(zip(begins, ends, strides, strict=True)):
        bit = 1 << entry
        if options.ellipsisMask & bit:
            later = range(entry + 1, len(strides))
            axis = x.rank - sum(not options.newAxisMask & (1 << other) for other in later)
            continue
        if options.newAxisMask & bit:
            x, axis = x.unsqueeze(axis), axis + 1
            continue
        normalised_axis(axis, x.rank)
        if options.shrinkAxisMask & bit:
            x = x.take(_shrunk_index(0 if options.beginMask & bit else begin, x.shape[axis]), axis)
            continue
        if stride < 0:
            # Going backwards, ONNX keeps the first element even if the start lies before it.
            x, begin, stride = x.cut(axis, -1, -END, -1), -1 - begin, -stride
            end = -end if options.offset else -1 - end
        if options.beginMask & bit:
            begin = 0
        if options.endMask & bit:
            end = END
        elif options.offset:
            end = _from_start(begin, x.size(axis)) + end
        if (begin, end, stride) != (0, END, 1):
            x = x.cut(axis, begin, end, stride)
        axis += 1
    return x


def _shrunk_index(index: int | Value, size: int | None) -> int | Value:
    """One that lies before the first element stands for it."""
    if size is None:
        return index
    return index.apply("Max", -size) if isinstance(index, Value) else max(index, -size)


def _from_start(index: int | Value, size: int | Value) -> int | Value:
    if isinstance(index, Value):
        return (index < 0).select(index + size, index)
    return index + size if index < 0 else index


def _gather(call: Call) -> Value:
    x, indices, options = call[0], call[1], call.options("Gather")
    if indices.dtype not in ("int32", "int64"):
        indices = indices.cast("int32")
    axis = normalised_axis(options.axis, x.rank)
    batch_axes = options.batchDims + indices.rank * (options.batchDims < 0)
    if not batch_axes:
        return x.take(indices, axis)
    if not 0 < batch_axes <= min(axis, indices.rank):
        raise Unsupported("its batch_dims do not suit its inputs")
    # GatherND wants the indexed axis straight after those of the batch.
    skipped, after = range(batch_axes, axis), range(axis + 1, x.rank)
    moved = x.transpose(*range(batch_axes), axis, *skipped, *after)
    found = moved.apply("GatherND", indices.cast("int64").unsqueeze(-1), batch_dims=batch_axes)
    end = indices.rank + len(skipped)
    order = *range(indices.rank, end), *range(batch_axes, indices.rank), *range(end, found.rank)
    return found.transpose(*range(batch_axes), *order)


def _embedding_lookup(call: Call) -> Value:
    table, rows = call.tensor(1), call[1].take(call[0])
    if call.result.dtype == table.dtype:
        return rows
    if not is_float(call.result.dtype):
        raise call.unsupported_types()
    if table.scales.size > 1:
        if table.quantized_axis:
            raise Unsupported("its table must have one scale, or one for each row")
        scales = call.builder.constant(fixed_point.per_axis(table.scales, table, call[1]))
        scale = scales.take(call[0])
    else:
        scale = call.builder.constant(table.scale)
    return (rows.cast("int8").cast("float32") * scale).cast(call.result.dtype)


def _one_hot(call: Call) -> Value:
    indices, depth = call[0].cast("int64"), call.entries(1)[0]
    axis = normalised_axis(call.options("OneHot").axis, indices.rank + 1)
    classes = call.builder.arange(depth).unsqueeze(*range(1, indices.rank + 1 - axis))
    return indices.unsqueeze(axis).equals(classes).select(call[2].reshape(), call[3].reshape())


def _scatter_nd(call: Call) -> Value:
    indices, updates, sizes = call.values
    zeros = call.builder.full(sizes, updates.like(0))
    return zeros.apply("ScatterND", indices.cast("int64"), updates, reduction="add")


def _sparse_to_dense(call: Call) -> Value:
    indices, sizes, values, default = call.values
    places = indices.cast("int64").reshape(-1, sizes.fixed(0))
    updates = call.builder.full(call.builder.vector([places.size(0)]), values)
    return call.builder.full(sizes, default.reshape()).apply("ScatterND", places, updates)


def _segment_reduction(call: Call) -> Value:
    x, segments = call[0], call[1].cast("int64")
    reduction = _SEGMENT_REDUCTIONS[call.kind.rpartition("_")[2]]
    count = call.entries(2)[0] if call.has(2) else segments.reduce("Max", [0], keep=False) + 1
    limits = np.finfo(x.dtype) if is_float(x.dtype) else np.iinfo(x.dtype)
    start = {"max": limits.min, "min": limits.max, "mul": 1, "add": 0}[reduction]
    if reduction in ("max", "min"):
        x = floats.without_nan(x, start)
    # Negative segments go into a last row, which is dropped.
    sizes = call.builder.vector([count + 1, *map(x.size, range(segments.rank, x.rank))])
    places = (segments < 0).select(count, segments).unsqueeze(-1)
    rows = call.builder.full(sizes, x.like(start)).apply(
        "ScatterND", places, x, reduction=reduction
    )
    return rows.cut(0, 0, count)


def _dynamic_update_slice(call: Call) -> Value:
    """A start is moved back as far as it takes for the update to fit."""
    x, update = call[0], call[1]
    spread, inside = update, call.builder.constant(True)
    for axis, start in enumerate(call.entries(2)):
        if x.shape[axis] is not None and x.shape[axis] == update.shape[axis]:
            continue
        size, length = x.size(axis), update.size(axis)
        places = call.builder.arange(size)
        places = places - places.like(start).apply("Min", size - length).apply("Max", 0)
        within = places.apply("Min", length - 1).apply("Max", 0)
        spread = spread.take(within, axis)
        inside = inside.apply("And", within.equals(places).unsqueeze(*range(1, x.rank - axis)))
    return inside.select(spread, x)


def _where(call: Call) -> Value:
    return call[0].cast("bool").apply("NonZero").transpose(1, 0)


def _unique(call: Call) -> list[Value]:
    values, _, places = call.builder.node("Unique", [call[0]], 3, sorted=0)
    places.refine(call[0].shape)
    return [values, places.cast(call.operator.outputs[1].dtype)]


def _bucketize(call: Call) -> Value:
    x, given = call[0], call.options("Bucketize").boundaries
    x = x if is_float(x.dtype) else x.cast("float32")
    is_below = x.unsqueeze(-1) < np.asarray(() if given is None else given)
    return is_below.apply("Not").cast("int32").reduce("Sum", [-1], keep=False)


TRANSLATORS: dict[str, Translator] = {
    **{f"UNSORTED_SEGMENT_{name}": _segment_reduction for name in _SEGMENT_REDUCTIONS},
    "BUCKETIZE": _bucketize,
    "DYNAMIC_UPDATE_SLICE": _dynamic_update_slice,
    "EMBEDDING_LOOKUP": _embedding_lookup,
    "GATHER": _gather,
    "GATHER_ND": lambda call: call[0].apply("GatherND", call[1].cast("int64")),
    "ONE_HOT": _one_hot,
    "SCATTER_ND": _scatter_nd,
    "SEGMENT_SUM": _segment_reduction,
    "SLICE": by_parts(_slice),
    "SPARSE_TO_DENSE": _sparse_to_dense,
    "STRIDED_SLICE": by_parts(_strided_slice),
    "UNIQUE": _unique,
    "WHERE": _where,
}
