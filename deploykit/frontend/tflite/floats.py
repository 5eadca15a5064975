"""What LiteRT does with infinities, NaN and floats that are out of an integer's range."""

import numpy as np

from deploykit.data.tensors import is_float
from deploykit.frontend.tflite.builder import Value


def largest(dtype: str) -> float:
    return float(np.finfo(dtype).max)


def finite(x: Value) -> Value:
    """An infinity becomes the largest float. NaN stays."""
    return x.clip(-largest(x.dtype), largest(x.dtype)) if is_float(x.dtype) else x


def without_nan(x: Value, instead: object) -> Value:
    """For the operators that compare, and so pass over a NaN."""
    if not is_float(x.dtype) or (x.array is not None and not np.isnan(x.array).any()):
        return x
    return x.replaced(x.apply("IsNaN"), instead)


def saturated(x: Value, dtype: str, limits: tuple[int, int]) -> Value:
    """Floats as integers within `limits`, rounded towards zero. NaN becomes the highest."""
    low, high = limits
    x = x if x.dtype == "float64" else x.cast("float32")
    if high < 2**24:
        return (x < high).select(x, high).apply("Max", low).cast(dtype)
    # No float is the highest integer, so that is chosen after the cast.
    fits = x < float(high + 1)
    whole = fits.select(x, 0).apply("Max", low).cast("int64" if dtype == "uint32" else dtype)
    return fits.select(whole, high).cast(dtype)
