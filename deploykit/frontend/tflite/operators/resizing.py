"""Resizes images. The source of each row and column is computed as LiteRT does, in float32."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from deploykit.frontend.tflite import fixed_point
from deploykit.frontend.tflite.builder import Value
from deploykit.frontend.tflite.call import Call, Translator

_ONE = 2**10
"""Of the fixed-point coordinates with which signed integers are interpolated."""
_MOST_EXACT_BITS = 13
"""With no more in both its shares, a byte's interpolation rounds nowhere in float32."""


@dataclass(frozen=True)
class _Axis:
    number: int
    size: Value
    places: Value
    """Of the result: 0, 1, 2..."""
    span: Value
    new_span: Value
    """A step of the result is `span / new_span` of the input."""

    @property
    def ratio(self) -> Value:
        return self.span.cast("float32") / self.new_span.cast("float32")

    def along(self, vector: Value) -> Value:
        return vector.unsqueeze(*range(1, 4 - self.number))


@dataclass(frozen=True)
class _Neighbours:
    lower: Value
    upper: Value
    share: Value
    """Of the upper one."""


def _axes(call: Call, options: Any) -> list[_Axis]:
    axes, one = [], call.builder.constant(1, "int64")
    for number, wanted in enumerate(call.entries(1), 1):
        size, new_size = one.like(call[0].size(number)), one.like(wanted)
        less = (new_size > 1).cast("int64") if options.alignCorners else 0
        places = call.builder.arange(new_size)
        axes.append(_Axis(number, size, places, size - less, new_size - less))
    return axes


def _nearest(call: Call) -> Value:
    x, options = call[0], call.options("ResizeNearestNeighbor")
    for axis in _axes(call, options):
        places = (axis.places.cast("float32") + 0.5 * options.halfPixelCenters) * axis.ratio
        if options.alignCorners:
            places = fixed_point.rounded(places, 0, 2**30, is_exact=True)
        x = x.take(places.cast("int64").apply("Min", axis.size - 1), axis.number)
    return x


def _bilinear(call: Call) -> Value:
    x, options = call[0], call.options("ResizeBilinear")
    axes = _axes(call, options)
    if x.dtype in ("int8", "int16"):
        return _bilinear_in_fixed_point(x, axes, options.halfPixelCenters)
    rows, columns = (_neighbours(axis, options.halfPixelCenters) for axis in axes)
    if x.dtype == "uint8":
        result = _bilinear_of_bytes(x, rows, columns)
        return _with_shortcut(result, x, [rows, columns], 1, "up", _MOST_EXACT_BITS)
    for number, near in ((1, rows), (2, columns)):
        x = x.take(near.lower, number) * (1 - near.share) + x.take(near.upper, number) * near.share
    return x


def _unfused(product: Value) -> Value:
    """Keeps a CPU from fusing a product with the sum after it, which would change the last bit."""
    return product.apply("Max", np.finfo(np.float32).min)


def _neighbours(axis: _Axis, has_half_pixels: bool) -> _Neighbours:
    offset = 0.5 * has_half_pixels
    places = _unfused((axis.places.cast("float32") + offset) * axis.ratio) - offset
    lower = places.apply("Floor").apply("Max", 0)
    upper = places.apply("Ceil").cast("int64").apply("Min", axis.size - 1)
    return _Neighbours(lower.cast("int64"), upper, axis.along(places - lower))


def _bilinear_of_bytes(x: Value, rows: _Neighbours, columns: _Neighbours) -> Value:
    """In LiteRT's order of operations, since ties are common."""
    terms = [
        _unfused(x.take(row, 1).take(column, 2).cast("float32") * row_share * column_share)
        for column, column_share in (
            (columns.lower, 1 - columns.share),
            (columns.upper, columns.share),
        )
        for row, row_share in ((rows.lower, 1 - rows.share), (rows.upper, rows.share))
    ]
    return (terms[0] + terms[1] + terms[2] + terms[3] + 0.5).cast("int32").cast("uint8")


def _bilinear_in_fixed_point(x: Value, axes: list[_Axis], has_half_pixels: bool) -> Value:
    total, neighbours = x.cast("int32" if x.dtype == "int8" else "int64"), []
    for axis in axes:
        step = (axis.span * _ONE + axis.new_span / 2) / axis.new_span
        places = axis.places * step + (step / 2 - _ONE // 2 if has_half_pixels else 0)
        lower = (places / _ONE).apply("Max", 0).apply("Min", axis.size - 1)
        upper = ((places + (_ONE - 1)) / _ONE).apply("Min", axis.size - 1)
        share = axis.along(places - lower * _ONE).cast(total.dtype)
        neighbours.append(_Neighbours(lower, upper, share))
        total = (
            total.take(lower, axis.number) * (_ONE - share) + total.take(upper, axis.number) * share
        )
    result = fixed_point.requantize(total, 1, 20, "away", x.dtype)
    return _with_shortcut(result, x, neighbours, _ONE, "away", 20) if x.dtype == "int8" else result


def _with_shortcut(
    result: Value, x: Value, axes: list[_Neighbours], one: int, rounding: str, most_bits: int
) -> Value:
    """There is one if the shares, out of `one`, are fractions with few enough bits in all."""
    attributes: dict[str, Any] = {"rounding": rounding}
    for name, near in zip(("rows", "columns"), axes, strict=True):
        lower, upper, share = near.lower.array, near.upper.array, near.share.array
        if lower is None or upper is None or share is None or not share.size:
            return result
        if min(lower.min(), upper.min()) < 0 or lower.max() >= x.fixed(1 + (name == "columns")):
            return result
        fractions = share.ravel().astype(np.float64) / one
        bits = next((n for n in range(most_bits + 1) if not (fractions * 2**n % 1).any()), None)
        if bits is None:
            return result
        most_bits -= bits
        # At an edge both neighbours are one pixel, whose share may be out of range.
        shares = np.where(lower == upper, 0, fractions * 2**bits).astype(int)
        lists = {"lower": lower, "upper": upper, "share": shares}
        attributes |= {f"{name}_{key}": array.tolist() for key, array in lists.items()}
        attributes[f"{name}_bits"] = bits
    return x.builder.offer_shortcut(result, "Interpolate", [x], **attributes)


TRANSLATORS: dict[str, Translator] = {
    "RESIZE_BILINEAR": _bilinear,
    "RESIZE_NEAREST_NEIGHBOR": _nearest,
}
