"""Reads the attributes of ai.onnx.ml's operators, which hold a classical model's weights."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from deploykit.data.tensors import Array
from deploykit.errors import Unsupported

ML = "ai.onnx.ml"
Attributes = Mapping[str, Any]


def numbers(attributes: Attributes, *names: str, dtype: str | None = None) -> Array:
    """The first of those lists or tensors that is given, flat. Empty if none is."""
    name = next((name for name in names if name in attributes), None)
    if name is None:
        return np.zeros(0, dtype or "float32")
    given = attributes[name]
    try:
        if isinstance(given, onnx.TensorProto):
            array = onnx.numpy_helper.to_array(given)
        else:
            array = np.array(given)
            # A list of floats holds float32, which Python has widened.
            array = array.astype(np.float32) if array.dtype.kind == "f" else array
    except (ValueError, TypeError, KeyError) as error:
        raise Unsupported(f"its '{name}' is damaged: {error}") from error
    if array.dtype.kind not in "fiu":
        raise Unsupported(f"its '{name}' does not hold numbers")
    return array.astype(dtype or array.dtype).ravel()


def sized(attributes: Attributes, count: int, *names: str, dtype: str | None = None) -> Array:
    """As `numbers`, and there must be `count` of them."""
    array = numbers(attributes, *names, dtype=dtype)
    if len(array) != count:
        raise Unsupported(f"its '{names[0]}' has {len(array)} entries, not {count}")
    return array


def matrix(attributes: Attributes, name: str, row_count: int) -> Array:
    values = numbers(attributes, name, dtype="float32")
    if row_count < 1 or not len(values) or len(values) % row_count:
        raise Unsupported(f"its '{name}' has {len(values)} entries, for {row_count} rows")
    return values.reshape(row_count, -1)


def class_labels(attributes: Attributes) -> Array:
    """Names have become numbers by now, in `classifiers`."""
    labels = numbers(attributes, "classlabels_int64s", "classlabels_ints", dtype="int64")
    if not len(labels):
        raise Unsupported("it has no class labels that are numbers")
    return labels


def label_mapping(attributes: Attributes) -> tuple[Array, Array]:
    """A LabelEncoder's keys, and the value of each."""
    keys = numbers(attributes, "keys_tensor", "keys_int64s", "keys_floats")
    if not len(keys):
        raise Unsupported("it has no keys that are numbers")
    return keys, sized(attributes, len(keys), "values_tensor", "values_int64s", "values_floats")
