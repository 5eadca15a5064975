"""Resize, an axis at a time, from tables of where each output comes from.

The tables are folded where the sizes are fixed, and computed on the device where they are not.
"""

import functools
import math
import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from deploykit.compiler.building.checks import sizes_from
from deploykit.compiler.building.context import (
    Context,
    Converter,
    NeedsFixedShape,
    NeedsValue,
    Node,
    normalised_axis,
)
from deploykit.compiler.building.tensor import Tensor
from deploykit.compiler.building.values import Constant, Value, from_dims, known_entries
from deploykit.compiler.graph.opsets import NEAREST_BY_SCALE
from deploykit.compiler.operators.fixed_point import shifted_right
from deploykit.compiler.tir import dims
from deploykit.data.tensors import NEAR_WHOLE, is_float
from deploykit.errors import Unsupported

MAX_TAPS = 1024
_WEIGHT_BITS = 30
# A position so near a half is a tie that float32 has missed, as it is to ONNX Runtime.
_TIE = 1e-6
_COORDINATES = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn"),
    *("asymmetric", "align_corners", "tf_crop_and_resize"),
)


@dataclass(frozen=True)
class _Axis:
    index: int
    size: dims.Dim
    outputs: dims.Dim
    scale: float | Tensor | None
    """None if it is the ratio of the two sizes, and one of those is symbolic."""
    region: tuple[float | Tensor, float | Tensor]


def _floats(context: Context, node: Node, index: int) -> list[Any]:
    """Numbers or, where only a run can tell, scalars on the device."""
    value = node.optional(index)
    if value is None or dims.is_value(dims.product(value.shape), 0):
        return []
    if not isinstance(value, Constant):
        if not dims.is_static(count := dims.product(value.shape)):
            raise NeedsValue(f"the length of its input {index} is not known until it runs")
        whole = Tensor(context, value).reshape(-1).astype("float32")
        known = known_entries(value).flat
        return [whole.take(i) if known[i] is None else known[i] for i in range(count)]
    return [float(number) for number in value.array.flat]


def _axes(context: Context, node: Node) -> list[_Axis]:
    shape, options = node[0].shape, node.attributes
    axes = [normalised_axis(axis, len(shape)) for axis in options.get("axes", range(len(shape)))]
    sizes = [shape[axis] for axis in axes]
    region = [0.0] * len(axes) + [1.0] * len(axes)
    if options.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        region = _floats(context, node, 1) or region
    given = _floats(context, node, 2)
    wanted = [] if given else sizes_from(context, "Resize", node[3])
    if len(given or wanted) != len(axes) or len(region) != 2 * len(axes):
        raise Unsupported(f"it needs a scale or a size for each of {len(axes)} axes")
    scales: list[Any] = list(given)
    policy = node.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    if given:
        wanted = [_scaled_size(context, *pair) for pair in zip(sizes, given, strict=True)]
    elif policy == "stretch":
        scales = [_ratio(*pair) for pair in zip(wanted, sizes, strict=True)]
    elif not dims.is_static(*sizes, *wanted):
        new, old = (Tensor(context, from_dims(s)).astype("float32") for s in (wanted, sizes))
        ratio = (new / old).reduce("Min" if policy == "not_larger" else "Max", [0], keep=False)
        scales = [ratio] * len(axes)
        wanted = sizes_from(context, "Resize", (old * ratio + 0.5).astype("int64").value)
    else:
        pick = min if policy == "not_larger" else max
        common = pick(new / old for new, old in zip(wanted, sizes, strict=True))
        scales = [common] * len(axes)
        wanted = [int(common * size + 0.5) for size in sizes]
    return [
        _Axis(axis, sizes[i], wanted[i], scales[i], (region[i], region[i + len(axes)]))
        for i, axis in enumerate(axes)
    ]


def _ratio(outputs: dims.Dim, size: dims.Dim) -> float | None:
    if dims.same(outputs, size):
        return 1
    return outputs / size if dims.is_static(outputs, size) and size else None


def _scaled_size(context: Context, size: dims.Dim, scale: float | Tensor) -> dims.Dim:
    """The product is rounded to float32 first, as in ONNX Runtime."""
    if isinstance(scale, Tensor):
        return sizes_from(context, "Resize", (scale * size).astype("int64").value)[0]
    if not 0 < scale < math.inf:
        raise Unsupported(f"its scale {scale} is not a positive number")
    numerator, denominator = scale.as_integer_ratio()
    if dims.is_static(size):
        return int(np.float32(scale) * np.float32(size))
    if denominator <= 16:
        return dims.plain(size * numerator // denominator)
    product = Tensor(context, from_dims([size])).astype("float32") * scale
    return sizes_from(context, "Resize", product.astype("int64").value)[0]


def _resize(context: Context, node: Node) -> Value:
    data, mode = Tensor(context, node[0]), node.choice("mode", "nearest", "linear", "cubic")
    result = data
    if mode != "nearest" and not is_float(data.dtype):
        result = data.astype("float32" if data.dtype.endswith("int8") else "float64")
    result = interpolated(node, result)
    if result.dtype == data.dtype:
        return result.value
    if mode == "linear" and not node.attributes.get("antialias"):
        # ONNX Runtime truncates here, and rounds elsewhere.
        result += result.apply("Sign") * NEAR_WHOLE
    else:
        result = result.apply("Round")
    limits = np.iinfo(data.dtype)
    return result.clip(limits.min, limits.max).astype(data.dtype).value


def interpolated(node: Node, data: Tensor) -> Tensor:
    """Floats, or int32 in fixed point, which is rounded after each axis."""
    axes = _axes(data.context, node)
    if any(dims.is_value(size, 0) for size in (*data.shape, *(axis.outputs for axis in axes))):
        shape = dict(enumerate(data.shape)) | {axis.index: axis.outputs for axis in axes}
        return data.like(0).apply("Expand", from_dims(list(shape.values())))
    for axis in axes:
        if axis.scale != 1 or axis.region != (0, 1):
            data = _resized(node, data, axis)
    return data


def _resized(node: Node, data: Tensor, axis: _Axis) -> Tensor:
    rank, mode = len(data.shape), node.choice("coordinate_transformation_mode", *_COORDINATES)

    def taken(places: Tensor) -> Tensor:
        return data.take(places.clip(0, axis.size - 1).astype("int64"), axis.index)

    def weighted(values: Tensor, weights: Tensor) -> Tensor:
        if not is_float(data.dtype):
            values, weights = values.astype("int64"), (weights * 2**_WEIGHT_BITS).apply("Round")
        return values * weights.astype(values.dtype).along(axis.index, rank)

    sources = _sources(data.context, axis, mode)
    if node.attributes.get("mode", "nearest") == "nearest":
        result = taken(_nearest(node, axis, sources))
    else:
        terms = [
            weighted(taken(places), weights)
            for places, weights in _taps(node, axis, sources)
            if not isinstance(weights.value, Constant) or weights.value.array.any()
        ]
        result = functools.reduce(operator.add, terms)
        result = result if is_float(data.dtype) else shifted_right(result, _WEIGHT_BITS)
    if mode != "tf_crop_and_resize":
        return result
    outside = ((sources < 0) | (sources > axis.size - 1)).along(axis.index, rank)
    return result.replaced(outside, node.attributes.get("extrapolation_value", 0))


def _sources(context: Context, axis: _Axis, mode: str) -> Tensor:
    """The position in the input of each output. In float32, as ONNX Runtime rounds ties."""
    steps = Tensor.range(context, axis.outputs).astype("float32")
    size, outputs = steps.like(axis.size), steps.like(axis.outputs)
    scale = outputs / size if axis.scale is None else steps.like(axis.scale)
    if mode == "asymmetric":
        return steps / scale
    if mode == "tf_half_pixel_for_nn":
        return (steps + 0.5) / scale
    if mode in ("align_corners", "tf_crop_and_resize"):
        start, end = map(steps.like, axis.region)
        spread = steps * (end - start) * (size - 1) / (outputs - 1).apply("Max", 1)
        spread += start * (size - 1)
        if mode == "align_corners":
            return spread
        return spread.replaced(outputs.equals(1), (start + end) / 2 * (size - 1))
    centred = (steps + 0.5) / scale - 0.5
    if mode == "pytorch_half_pixel":
        return centred.replaced(outputs.equals(1), 0)
    if mode == "half_pixel_symmetric":
        return size / 2 * (1 - outputs / (scale * size)) + (steps + 0.5) / scale - 0.5
    return centred


def _nearest(node: Node, axis: _Axis, sources: Tensor) -> Tensor:
    modes = "round_prefer_floor", "round_prefer_ceil", "floor", "ceil", NEAREST_BY_SCALE
    mode = node.choice("nearest_mode", *modes)
    if mode in ("round_prefer_floor", "round_prefer_ceil"):
        below = sources.apply("Floor")
        past_half = sources - below - 0.5
        rounds_up = past_half > _TIE if mode == "round_prefer_floor" else past_half >= -_TIE
        return below + rounds_up.astype("float32")
    if mode != NEAREST_BY_SCALE or axis.scale is None:
        return sources.apply("Ceil" if mode == "ceil" else "Floor")
    if isinstance(axis.scale, Tensor):
        return sources.apply("Floor").replaced(axis.scale < 1, sources.apply("Ceil"))
    return sources.apply("Ceil" if axis.scale < 1 else "Floor")


def cubic_weight(distance: Tensor, a: float) -> Tensor:
    """Keys's kernel, with the coefficient `a`."""
    near = (distance * (a + 2) - (a + 3)) * distance * distance + 1
    far = (distance - 1) * a * (distance - 2).apply("Pow", 2)
    return near.replaced(distance > 1, far.replaced(distance > 2, 0))


def _taps(node: Node, axis: _Axis, sources: Tensor) -> list[tuple[Tensor, Tensor]]:
    """For each tap, the place that every output reads and its weight."""
    options, squeeze = node.attributes, 1.0
    if options.get("antialias"):
        if axis.scale is None or isinstance(axis.scale, Tensor):
            raise NeedsFixedShape("with antialias, its scales or the image's sizes must be fixed")
        squeeze = min(axis.scale, 1)
    is_cubic = options["mode"] == "cubic"
    reach = math.ceil((2 if is_cubic else 1) / squeeze)
    if 2 * reach > MAX_TAPS:
        raise Unsupported(f"its filter has {2 * reach:,} taps, and the limit is {MAX_TAPS:,}")
    exact = sources.astype("float64")
    offsets = Constant(np.arange(1.0 - reach, reach + 1)[:, None])
    places = exact.apply("Floor") + offsets
    distance = abs(places - exact) * squeeze
    if is_cubic:
        weights = cubic_weight(distance, options.get("cubic_coeff_a", -0.75))
    else:
        weights = (1 - distance).apply("Relu")
    if options.get("exclude_outside"):
        weights = weights.replaced((places < 0) | (places > axis.size - 1), 0)
    totals = weights.reduce("Sum", [0])
    weights /= totals.replaced(totals.equals(0), 1)
    return [(places.take(tap), weights.take(tap)) for tap in range(2 * reach)]


FLOAT32_CONVERTERS: dict[str, Converter] = {"Resize": _resize}
