"""Tells from values alone whether their bytes are probably in the wrong order."""

import numpy as np

from deploykit.data.tensors import Array, is_float

_SAMPLE = 2**16
# Stands for the exponent of a NaN or an infinity.
_WILD = 128.0


def swapped(array: Array) -> Array:
    if array.dtype.kind == "c":
        return array.byteswap()
    return array.view(f"u{array.itemsize}").byteswap().view(array.dtype)


def looks_swapped(array: Array) -> bool:
    """Real data has modest exponents that lie close together. Swapped, they are random bits."""
    flat = array.reshape(-1)[:: max(1, array.size // _SAMPLE)]
    flat = flat[flat.view(f"u{array.itemsize}") != 0]
    if array.itemsize == 1 or flat.size < 2:
        return False
    given, other = _exponents(flat), _exponents(swapped(flat))
    if not is_float(array.dtype.name):
        # Not the extremes, which exporters write for "to the end".
        bits, varies = 8 * array.itemsize, (flat != np.iinfo(flat.dtype).max).sum() > 1
        return bool(bits > 16 and varies and given.min() >= bits / 2 > other.max())
    scattered = flat.size >= 16 and given.std() > 3 * other.std() + 1 and np.abs(other).mean() < 15
    return bool(scattered or (np.abs(given).mean() > 30 and np.abs(other).max() < 20))


def _exponents(values: Array) -> Array:
    with np.errstate(all="ignore"):
        logarithms = np.log2(np.abs(values.astype(np.float64)))
    exponents: Array = np.where(np.isfinite(logarithms), logarithms, _WILD)
    return exponents
