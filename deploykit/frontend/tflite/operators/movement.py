"""Operators that make shapes, and those that rearrange, join, split and pad."""

import itertools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from deploykit.errors import Unsupported
from deploykit.frontend.tflite import fixed_point
from deploykit.frontend.tflite.builder import END, Value
from deploykit.frontend.tflite.call import Call, Complex, Operand, Translator, normalised_axis
from deploykit.frontend.tflite.file import Tensor, integers
from deploykit.frontend.tflite.operators.tensor_lists import with_row_written
from deploykit.frontend.tflite.operators.windows import Widths
from deploykit.frontend.tflite.schema import name_of


def by_parts(translate: Callable[[Call], Value]) -> Translator:
    """Lets an operator that only moves elements take complex ones."""

    def on_any(call: Call) -> Operand:
        if not any(isinstance(operand, Complex) for operand in call.operands):
            return translate(call)
        real = [each.real if isinstance(each, Complex) else each for each in call.operands]
        imaginary = [
            each.imaginary if isinstance(each, Complex) else each for each in call.operands
        ]
        return Complex(*(translate(replace(call, operands=part)) for part in (real, imaginary)))

    return on_any


def _any_part(call: Call) -> Value:
    return operand.real if isinstance(operand := call.operands[0], Complex) else call[0]


def _reshape(call: Call) -> Value:
    if call.has(1) and call[1].rank == 1 and call[1].dtype == "int32":
        return call[0].reshape_to(call[1].cast("int64"))
    sizes = integers(call.options("Reshape").newShape)
    # Early converters wrote a scalar's shape so.
    return call[0].reshape(*([] if sizes == [0] else sizes))


def _squeeze(call: Call) -> Value:
    x, listed = call[0], integers(call.options("Squeeze").squeezeDims)
    axes = {normalised_axis(axis, x.rank) for axis in listed}
    return x.squeeze(*sorted(axes or (axis for axis in range(x.rank) if x.fixed(axis) == 1)))


def _transpose(call: Call) -> Value:
    perm = [normalised_axis(axis, call[0].rank) for axis in call.integers(1)]
    if sorted(perm) != list(range(call[0].rank)):
        raise Unsupported(f"{perm} is not an order of its {call[0].rank} axes")
    return call[0].transpose(*perm)


def _concatenation(call: Call) -> Value:
    if call.activation != "NONE":
        raise Unsupported("LiteRT has no kernel for it with a fused activation")
    parts = [_on_scale_of(call.result, x, call.tensor(i)) for i, x in enumerate(call.values)]
    parts = [x if x.rank else x.unsqueeze(0) for x in parts]
    axis = normalised_axis(call.options("Concatenation").axis, parts[0].rank)
    if axis == 0 and parts == call.values and (rows := with_row_written(call)):
        return rows
    return call.builder.concat(parts, axis)


def _on_scale_of(result: Tensor, x: Value, source: Tensor) -> Value:
    """Only for uint8 may the parts have scales of their own."""
    if not (x.dtype == "uint8" and source.is_quantized and result.is_quantized):
        return x
    if (source.scale, source.zero_point) == (result.scale, result.zero_point):
        return x
    ratio = source.scale * (np.float32(1) / result.scale)
    scaled = np.arange(256, dtype=np.float32) * ratio + np.float32(-source.zero_point) * ratio
    table = np.clip(fixed_point.round_away(scaled) + result.zero_point, 0, 255)
    return fixed_point.lookup(x, table.astype(np.uint8), 0)


def _pack(call: Call) -> Value:
    axis = normalised_axis(call.options("Pack").axis, call[0].rank + 1)
    return call.builder.concat([x.unsqueeze(axis) for x in call.values], axis)


def _unpack(call: Call) -> list[Value]:
    axis = normalised_axis(call.options("Unpack").axis, call[0].rank)
    return [call[0].take(index, axis) for index in range(len(call.operator.outputs))]


def _pieces(x: Value, axis: int, lengths: list[int | Value]) -> list[Value]:
    bounds = list(itertools.accumulate(lengths, initial=0))
    return [x.cut(axis, start, end) for start, end in itertools.pairwise(bounds)]


def _split(call: Call) -> list[Value]:
    x, count = call[1], len(call.operator.outputs)
    axis = normalised_axis(call.integers(0)[0], x.rank)
    if (x.shape[axis] or 0) % count:
        raise Unsupported(f"{x.shape[axis]} elements do not make {count} equal parts")
    return _pieces(x, axis, [x.size(axis) // count] * count)


def _split_v(call: Call) -> list[Value]:
    x, lengths = call[0], call.entries(1)
    axis = normalised_axis(call.integers(2)[0], x.rank)
    if -1 in lengths:
        lengths[lengths.index(-1)] = x.size(axis) - 1 - sum(lengths)
    return _pieces(x, axis, lengths)


def _pairs(call: Call, index: int) -> list[Widths]:
    entries = call.entries(index)
    return list(zip(entries[::2], entries[1::2], strict=True))


def _zero_of(tensor: Tensor) -> int:
    return tensor.zero_point if tensor.is_quantized else 0


def _pad(call: Call) -> Value:
    return call[0].pad(_pairs(call, 1), call[2].reshape() if call.has(2) else _zero_of(call.result))


def _mirror_pad(call: Call) -> Value:
    x = call[0]
    repeats_edge = int(name_of("MirrorPadMode", call.options("MirrorPad").mode) == "SYMMETRIC")
    for axis, (before, after) in enumerate(_pairs(call, 1)):
        if (before, after) != (0, 0):
            size = x.size(axis)
            places = call.builder.arange(before + size + after) - before
            places = (places < 0).select(-places - repeats_edge, places)
            x = x.take((places < size).select(places, size * 2 + (repeats_edge - 2) - places), axis)
    return x


def _reverse(call: Call) -> Value:
    x = call[0]
    for axis in call.integers(1):
        x = x.cut(normalised_axis(axis, x.rank), -1, -END, -1)
    return x


def _reverse_sequence(call: Call) -> Value:
    x, options = call[0], call.options("ReverseSequence")
    axis = normalised_axis(options.seqDim, x.rank)
    places = _along(call.builder.arange(x.size(axis)), axis, x.rank)
    lengths = _along(call[1].cast("int64"), normalised_axis(options.batchDim, x.rank), x.rank)
    sources = (places < lengths).select(lengths - 1 - places, places)
    return x.apply("GatherElements", sources.apply("Expand", x.sizes()), axis=axis)


def _along(vector: Value, axis: int, rank: int) -> Value:
    return vector.unsqueeze(*(other for other in range(rank) if other != axis))


def _depth_to_space(call: Call) -> Value:
    x, block = call[0], call.options("DepthToSpace").blockSize
    batch, height, width, depth = map(x.size, range(4))
    depth = depth // max(1, block * block)
    blocks = x.reshape(batch, height, width, block, block, depth).transpose(0, 1, 3, 2, 4, 5)
    return blocks.reshape(batch, height * block, width * block, depth)


def _space_to_depth(call: Call) -> Value:
    x, block = call[0], max(1, call.options("SpaceToDepth").blockSize)
    batch, height, width, depth = map(x.size, range(4))
    blocks = x.reshape(batch, height // block, block, width // block, block, depth)
    moved = blocks.transpose(0, 1, 3, 2, 4, 5)
    return moved.reshape(batch, height // block, width // block, depth * block * block)


def _blocks(call: Call) -> list[int]:
    if min(blocks := call.integers(1)) < 1 or len(blocks) != call[0].rank - 2:
        raise Unsupported("it needs a positive block size for each spatial axis")
    return blocks


def _space_to_batch(call: Call) -> Value:
    blocks = _blocks(call)
    x = call[0].pad([(0, 0), *_pairs(call, 2), (0, 0)], _zero_of(call.result))
    sizes = [x.size(axis) // block for axis, block in enumerate(blocks, 1)]
    split = x.reshape(x.size(0), *itertools.chain(*zip(sizes, blocks, strict=True)), x.size(-1))
    last = split.rank - 1
    moved = split.transpose(*range(2, last, 2), 0, *range(1, last, 2), last)
    return moved.reshape(x.size(0) * int(np.prod(blocks)), *sizes, x.size(-1))


def _batch_to_space(call: Call) -> Value:
    x, blocks = call[0], _blocks(call)
    count, batch = len(blocks), x.size(0) // int(np.prod(blocks))
    sizes = [x.size(axis) for axis in range(1, count + 1)]
    split = x.reshape(*blocks, batch, *sizes, x.size(-1))
    pairs = ((count + 1 + axis, axis) for axis in range(count))
    moved = split.transpose(count, *itertools.chain(*pairs), split.rank - 1)
    whole = [size * block for size, block in zip(sizes, blocks, strict=True)]
    result = moved.reshape(batch, *whole, x.size(-1))
    for axis, (before, after) in enumerate(_pairs(call, 2)):
        if (before, after) != (0, 0):
            result = result.cut(axis + 1, before, whole[axis] - after)
    return result


def _broadcast_arguments(call: Call) -> Value:
    rank = max(call[0].fixed(0), call[1].fixed(0))
    a, b = (x.pad([(rank - x.fixed(0), 0)], 1) for x in call.values)
    return a.equals(1).select(b, a)


def _range(call: Call) -> Value:
    start, limit, step = (x.reshape() for x in call.values)
    if "int" in start.dtype:
        return start.apply("Range", limit, step)
    # LiteRT counts in float32, and adds each step to the value before.
    count = abs((limit - start) / step).apply("Ceil").cast("int64")
    steps = call.builder.arange(count).equals(0).select(start, step)
    return steps.apply("CumSum", steps.indices(0))


def _is_diagonal(rows: Value, columns: Value) -> Value:
    return rows.unsqueeze(1).equals(columns)


def _matrix_diagonal(call: Call) -> Value:
    places = call.builder.arange(call[0].size(-1))
    return _is_diagonal(places, places).select(call[0].unsqueeze(-1), 0)


def _matrix_set_diagonal(call: Call) -> Value:
    x, diagonal = call.values
    rows, columns = (call.builder.arange(x.size(axis)) for axis in (-2, -1))
    by_row = diagonal.take(rows.apply("Min", diagonal.size(-1) - 1), -1)
    return _is_diagonal(rows, columns).select(by_row.unsqueeze(-1), x)


TRANSLATORS: dict[str, Translator] = {
    "BATCH_TO_SPACE_ND": _batch_to_space,
    "BROADCAST_ARGS": _broadcast_arguments,
    "BROADCAST_TO": by_parts(lambda call: call.builder.full(call[1], call[0])),
    "CONCATENATION": by_parts(_concatenation),
    "DEPTH_TO_SPACE": _depth_to_space,
    "EXPAND_DIMS": by_parts(lambda call: call[0].unsqueeze(call.integers(1)[0])),
    "FILL": lambda call: call.builder.full(call[0], call[1]),
    "MATRIX_DIAG": _matrix_diagonal,
    "MATRIX_SET_DIAG": _matrix_set_diagonal,
    "MIRROR_PAD": _mirror_pad,
    "PACK": by_parts(_pack),
    "PAD": _pad,
    "PADV2": _pad,
    "RANGE": _range,
    "RANK": lambda call: call.builder.constant(_any_part(call).rank, "int32"),
    "RESHAPE": by_parts(_reshape),
    "REVERSE_SEQUENCE": _reverse_sequence,
    "REVERSE_V2": _reverse,
    "SHAPE": lambda call: _any_part(call).sizes().cast(call.result.dtype),
    "SPACE_TO_BATCH_ND": _space_to_batch,
    "SPACE_TO_DEPTH": _space_to_depth,
    "SPLIT": _split,
    "SPLIT_V": _split_v,
    "SQUEEZE": by_parts(_squeeze),
    "TILE": lambda call: call[0].apply("Tile", call[1].cast("int64")),
    "TRANSPOSE": by_parts(_transpose),
    "UNPACK": _unpack,
    "ZEROS_LIKE": lambda call: call.builder.full(call[0].sizes(), call[0].like(0)),
}
