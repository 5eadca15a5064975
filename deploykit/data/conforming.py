"""Gives a dataset's array the type and the shape of an input, where there is only one way to."""

import math
from collections.abc import Sequence

import numpy as np

from deploykit.data.tensors import Array, TensorSpec, format_shape, is_float
from deploykit.errors import InputError

_MOST_CHANNELS = 4


def conformed(array: Array, spec: TensorSpec, origin: str) -> Array:
    """What cannot be made to fit is left as it is, for the input's own check to name."""
    return _reshaped(_cast(array, spec, origin), spec, origin)


def _cast(array: Array, spec: TensorSpec, origin: str) -> Array:
    given = array.dtype.name
    if given == spec.dtype:
        return array
    if given in ("uint8", "int8", "int16") and is_float(spec.dtype):
        raise InputError(
            f"{origin}: input '{spec.name}' has dtype {given}, but the model takes {spec.dtype}, "
            "and does not say how those integers are scaled",
            "Give a pipeline file in the model's place, or save the floats that the model takes.",
        )
    are_floats = is_float(given) and is_float(spec.dtype)
    # Narrower integers are often quantized, and then mean something else.
    are_counts = array.dtype.kind in "iu" and spec.dtype in ("int32", "int64")
    if not are_floats and not are_counts:
        return array
    with np.errstate(over="ignore"):
        result = array.astype(spec.dtype)
    is_lost = np.isfinite(array) & ~np.isfinite(result) if are_floats else result != array
    if is_lost.any():
        raise InputError(
            f"{origin}: input '{spec.name}' holds {array[is_lost][0]}, "
            f"which is too large for {spec.dtype}"
        )
    return result


def _reshaped(array: Array, spec: TensorSpec, origin: str) -> Array:
    if _fits(array.shape, spec.shape):
        return array
    shape = list(spec.shape)
    if shape and isinstance(shape[0], str):
        shape[0] = 1
    if _fits((1, *array.shape), shape):
        return array[np.newaxis]
    given = [size for size in array.shape if size != 1]
    wanted = [size for size in shape if size != 1]
    if _fits(given, wanted):
        sizes = iter(given)
        return array.reshape([1 if size == 1 else next(sizes) for size in shape])
    fault = (
        f"{origin}: input '{spec.name}' has shape {format_shape(array.shape)}, but the model "
        f"takes {format_shape(spec.shape)}"
    )
    if _has_channels(given) and _fits([given[-1], *given[:-1]], wanted):
        raise InputError(
            f"{fault}: its channels are last, and the model's first",
            "Move them with numpy.moveaxis(array, -1, 1), or give a pipeline file.",
        )
    if _has_channels(given) and _fits([*given[1:], given[0]], wanted):
        raise InputError(
            f"{fault}: its channels are first, and the model's last",
            "Move them with numpy.moveaxis(array, 1, -1), or give a pipeline file.",
        )
    fixed = [size for size in shape if isinstance(size, int)]
    is_flat = 1 in (len(given), len(wanted))
    if not is_flat or len(fixed) != len(shape) or math.prod(fixed) != array.size:
        return array[np.newaxis] if array.ndim == len(shape) - 1 and shape[0] == 1 else array
    if _has_channels(given) or _has_channels([size for size in fixed if size != 1]):
        raise InputError(
            f"{fault}, and a flat row does not say whether channels are first or last",
            "Save an array whose samples have the model's shape.",
        )
    return array.reshape(fixed)


def _fits(shape: Sequence[int | str], wanted: Sequence[int | str]) -> bool:
    pairs = zip(shape, wanted, strict=False)
    return len(shape) == len(wanted) and all(isinstance(w, str) or w == size for size, w in pairs)


def _has_channels(sizes: Sequence[int | str]) -> bool:
    """Of sizes other than 1. Two long axes are a picture's rows and columns."""
    is_short = [isinstance(size, int) and size <= _MOST_CHANNELS for size in sizes]
    return len(sizes) > 2 or (len(sizes) == 2 and is_short[0] != is_short[1])
