"""Sequences and optionals inside a graph.

One whose length is known at compile time is only a list of values there. Any other is ragged.
"""

from dataclasses import replace

from deploykit.compiler.building import ragged
from deploykit.compiler.building.checks import checked_indices, sizes_from
from deploykit.compiler.building.context import Context, Converter, Node, normalised_axis, reshaped
from deploykit.compiler.building.looping import Iteration, run_loop
from deploykit.compiler.building.tensor import Tensor
from deploykit.compiler.building.values import (
    Constant,
    Listed,
    Ragged,
    Value,
    from_dims,
    scalar,
)
from deploykit.compiler.operators.slicing import split
from deploykit.compiler.tir import dims
from deploykit.errors import Unsupported
from deploykit.frontend.graphs import dtype_name

MAX_LISTED = 4096
_TRUE = scalar(True, "bool")


def _as_sequence(value: Value) -> Listed | Ragged:
    if not isinstance(value, Listed | Ragged):
        raise Unsupported("it is given a tensor in place of a sequence")
    return value


def _fixed_position(node: Node, index: int, default: int, spare: int = 0) -> int | None:
    """In a list, counted from the front. It may be up to `spare` past the last tensor."""
    sequence = _as_sequence(node[0])
    if isinstance(sequence, Ragged) or not isinstance(node.optional(index), Constant | None):
        return None
    length, position = len(sequence.items), node.integer(index, default)
    if not -length <= position < length + spare:
        raise Unsupported(f"position {position} is out of range for {length} tensors")
    return int(position + length if position < 0 else position)


def _located(context: Context, node: Node, given: Value, spare: int = 0) -> tuple[Ragged, Tensor]:
    """The node's sequence, and a position in it that the device checks."""
    sequence = _as_sequence(node[0])
    if not ragged.shapes_in(sequence):
        raise Unsupported("its sequence is empty")
    length, position = ragged.length_of(sequence), Tensor(context, given).reshape().astype("int64")
    # So that the check takes all that is allowed, and no more, for an index into one more tensor.
    position = position.replaced(position < 0, position - spare)
    checked = checked_indices(context, node.op_type, position.value, dims.plain(length + spare))
    return ragged.joined(context, sequence), Tensor(context, checked)


def _around(context: Context, sequence: Ragged, end: Tensor, start: Tensor) -> list[Ragged]:
    """Its tensors before one position, and those from another on."""
    before = ragged.between(context, sequence, end.like(0), end)
    return [before, ragged.between(context, sequence, start, end.like(ragged.length_of(sequence)))]


def _at(context: Context, node: Node) -> Value:
    if (at := _fixed_position(node, 1, 0)) is not None and isinstance(listed := node[0], Listed):
        return listed.items[at]
    return ragged.tensor_at(context, *_located(context, node, node[1]))


def extended(context: Context, sequence: Value, more: Listed | Ragged) -> Value:
    sequence = _as_sequence(sequence)
    if isinstance(sequence, Listed) and isinstance(more, Listed):
        return Listed(sequence.items + more.items, more.element_dtype)
    return ragged.joined(context, *(part for part in (sequence, more) if ragged.shapes_in(part)))


def _insert(context: Context, node: Node) -> Value:
    new = Listed((node[1],), node[1].dtype)
    if not node.optional(2) or not ragged.shapes_in(_as_sequence(node[0])):
        return extended(context, node[0], new)
    if (at := _fixed_position(node, 2, 0, 1)) is not None and isinstance(listed := node[0], Listed):
        return replace(new, items=(*listed.items[:at], node[1], *listed.items[at:]))
    sequence, position = _located(context, node, node[2], 1)
    before, after = _around(context, sequence, position, position)
    return ragged.joined(context, before, new, after)


def _erase(context: Context, node: Node) -> Value:
    if (at := _fixed_position(node, 1, -1)) is not None and isinstance(listed := node[0], Listed):
        return replace(listed, items=listed.items[:at] + listed.items[at + 1 :])
    sequence, position = _located(context, node, node.optional(1) or from_dims(-1))
    return ragged.joined(context, *_around(context, sequence, position, position + 1))


def concatenated(context: Context, sequence: Listed | Ragged, axis: int, is_new: bool) -> Value:
    """Along one of its tensors' axes or, if `is_new`, along a new one."""
    if isinstance(sequence, Listed):
        if not (items := sequence.items):
            raise Unsupported("its sequence is empty")
        if is_new:
            items = tuple(context.apply("Unsqueeze", item, from_dims([axis])) for item in items)
        return context.apply("Concat", *items, axis=axis)
    rank = len(sequence.common)
    axis = normalised_axis(axis, rank + is_new)
    if not is_new and sequence.common[axis] is None:
        return _concatenated_unevenly(context, sequence, axis)
    whole = Tensor(context, ragged.stacked(context, sequence))
    whole = whole.transpose(*range(1, axis + 1), 0, *range(axis + 1, rank + 1))
    if is_new:
        return whole.value
    shape = whole.shape
    return whole.reshape(
        *shape[:axis], dims.product(shape[axis : axis + 2]), *shape[axis + 2 :]
    ).value


def _concatenated_unevenly(context: Context, sequence: Ragged, axis: int) -> Value:
    """With that axis first, the tensors need only follow one another."""
    perm = [axis, *(other for other in range(len(sequence.common)) if other != axis)]

    def body(number: Value, _: list[Value]) -> Iteration:
        item = ragged.tensor_at(context, sequence, Tensor(context, number))
        return Iteration(_TRUE, [], [context.apply("Transpose", item, perm=perm)])

    moved = sequence
    if axis:
        (moved,) = run_loop(context, from_dims(ragged.length_of(sequence)), _TRUE, [], body)[1]
    total = Tensor(context, moved.shapes).take(1, axis=1).reduce("Sum", [0])
    (length,) = sizes_from(context, "ConcatFromSequence", total.value)
    others = ragged.largest_sizes(context, moved)[1:]
    whole = reshaped(context, moved.elements, [length, *others])
    return context.apply("Transpose", whole, perm=[perm.index(a) for a in range(len(perm))])


def _concat(context: Context, node: Node) -> Value:
    is_new = bool(node.attributes.get("new_axis"))
    return concatenated(context, _as_sequence(node[0]), node.attributes["axis"], is_new)


def _split(context: Context, node: Node) -> Value:
    data, axis = node[0], node.axis(0, len(node[0].shape))
    length, given = data.shape[axis], node.optional(1) or from_dims(1)
    if given.shape and dims.is_static(*given.shape):
        sizes = sizes_from(context, node.op_type, given)
        return Listed(tuple(split(context, data, axis, sizes)), data.dtype)
    drops_axis = not node.optional(1) and not node.attributes.get("keepdims", 1)
    if isinstance(given, Constant) and (part := node.integer(1, 1)) < 1:
        raise Unsupported(f"it cuts an axis into parts of {part}")
    if not isinstance(given, Constant) or not dims.is_static(length) or length > MAX_LISTED * part:
        return _split_on_device(context, Tensor(context, data), axis, given, drops_axis)
    sizes = [min(part, length - start) for start in range(0, length, part)]
    items = split(context, data, axis, sizes)
    if drops_axis:
        shape = [*data.shape[:axis], *data.shape[axis + 1 :]]
        items = [reshaped(context, item, shape) for item in items]
    return Listed(tuple(items), data.dtype)


def _split_on_device(
    context: Context, data: Tensor, axis: int, given: Value, drops_axis: bool
) -> Ragged:
    length, parts = data.shape[axis], Tensor(context, given).astype("int64")
    if given.shape:
        count = parts.like(given.shape[0])
        (total,) = sizes_from(context, "SplitToSequence", parts.reduce("Sum", [0]).value)
        shape = (*data.shape[:axis], total, *data.shape[axis + 1 :])
        data = data.like(context.emit.assume_shape(data.value, shape))
    else:
        count = (parts + length - 1) / parts
    is_single = isinstance(given, Constant) and given.array.item() == 1

    def body(number: Value, states: list[Value]) -> Iteration:
        start = Tensor(context, states[0])
        if given.shape:
            size = parts.take(start.like(number))
        else:
            size = parts if is_single else parts.apply("Min", start.like(length) - start)
        (extent,) = sizes_from(context, "SplitToSequence", size.value)
        item = data.take(start if drops_axis else Tensor.range(context, extent) + start, axis)
        return Iteration(_TRUE, [(start + size).value], [item.value])

    return run_loop(context, count.value, _TRUE, [from_dims(0)], body)[1][0]


def _is_present(value: Value | None) -> bool:
    return value is not None and not (isinstance(value, Listed) and value.is_absent)


def _get_element(context: Context, node: Node) -> Value:
    if not _is_present(node[0]):
        raise Unsupported("its optional is empty")
    return node[0]


CONVERTERS: dict[str, Converter] = {
    "ConcatFromSequence": _concat,
    "Optional": lambda _, node: node.optional(0) or Listed((), "float32", is_absent=True),
    "OptionalGetElement": _get_element,
    "OptionalHasElement": lambda _, node: scalar(_is_present(node.optional(0)), "bool"),
    "SequenceAt": _at,
    "SequenceConstruct": lambda _, node: Listed(tuple(node.operands), node[0].dtype),
    "SequenceEmpty": lambda _, node: Listed((), dtype_name(node.attributes.get("dtype", 1))),
    "SequenceErase": _erase,
    "SequenceInsert": _insert,
    "SequenceLength": lambda _, node: from_dims(ragged.length_of(_as_sequence(node[0]))),
    "SplitToSequence": _split,
}
