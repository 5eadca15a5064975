"""ONNX's sequences, for the interpreter, which holds one as an array of objects."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from deploykit.data.tensors import Array

Attributes = Mapping[str, Any]


def _packed(items: Sequence[Array]) -> Array:
    sequence = np.empty(len(items), object)
    for position, item in enumerate(items):
        sequence[position] = item
    return sequence


def _insert(_: Attributes, sequence: Array, item: Array, position: Array | None = None) -> Array:
    items = list(sequence)
    items.insert(len(items) if position is None else position.item(), item)
    return _packed(items)


def _erase(_: Attributes, sequence: Array, position: Array | None = None) -> Array:
    return np.delete(sequence, -1 if position is None else position.item())


def _split(attributes: Attributes, x: Array, split: Array | None = None) -> Array:
    axis = attributes.get("axis", 0)
    if split is None and not attributes.get("keepdims", 1):
        return _packed([np.asarray(part) for part in np.moveaxis(x, axis, 0)])
    if split is not None and split.ndim:
        return _packed(np.split(x, np.cumsum(split)[:-1], axis))
    length = 1 if split is None else split.item()
    return _packed(np.split(x, range(length, x.shape[axis], length), axis))


def _concat(attributes: Attributes, sequence: Array) -> Array:
    if attributes.get("new_axis"):
        return np.stack(list(sequence), attributes["axis"])
    return np.concatenate(list(sequence), attributes["axis"])


OPERATORS: dict[str, Callable[..., Array]] = {
    "ConcatFromSequence": _concat,
    "SequenceAt": lambda _, sequence, position: sequence[position.item()],
    "SequenceConstruct": lambda _, *items: _packed(items),
    "SequenceEmpty": lambda _: _packed([]),
    "SequenceErase": _erase,
    "SequenceInsert": _insert,
    "SequenceLength": lambda _, sequence: np.array(len(sequence), np.int64),
    "SplitToSequence": _split,
}
