"""Resize, an axis at a time from tables of where each output comes from, and SpaceToDepth."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from deploykit.compiler import dims
from deploykit.compiler.operators.context import (
    Context,
    Converter,
    NeedsValue,
    Node,
    normalised_axis,
    reshaped,
)
from deploykit.compiler.operators.elementwise import cast
from deploykit.compiler.operators.panels import accumulator_type
from deploykit.compiler.operators.stock import convert_stock
from deploykit.compiler.values import Constant, Value, scalar
from deploykit.model.tensors import Array, is_float

_NEAREST: dict[str, Any] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@dataclass(frozen=True)
class _Axis:
    index: int
    size: int
    outputs: int
    scale: float
    region: tuple[float, float]


def _floats(node: Node, index: int) -> list[float]:
    value = node.optional(index)
    if value is None or dims.is_value(dims.product(value.shape), 0):
        return []
    if not isinstance(value, Constant):
        raise NeedsValue("its scales or region are not known until it runs")
    return [float(number) for number in value.array]


def _in_current_form(context: Context, node: Node) -> Node:
    if context.opset >= 11:
        return node
    scales = node.optional(1) or Constant(np.array(node.attributes["scales"], np.float32))
    attributes = {
        "mode": node.attributes.get("mode", "nearest").replace("bilinear", "linear"),
        "coordinate_transformation_mode": "asymmetric",
        "nearest_mode": "floor",
    }
    proto = onnx.NodeProto(op_type="Resize", name=node.proto.name, output=node.proto.output)
    return Node(proto, [node[0], None, scales], attributes)


def _resize(context: Context, node: Node) -> Value | list[Value]:
    node = _in_current_form(context, node)
    data, rank, options = node[0], len(node[0].shape), node.attributes
    axes = [normalised_axis(axis, rank) for axis in options.get("axes", range(rank))]
    scales, sizes = _floats(node, 2), [data.shape[axis] for axis in axes]
    cropped = options.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    region = _floats(node, 1) if cropped else [0.0] * len(axes) + [1.0] * len(axes)
    wanted = sizes if scales else node.integers(3) or []
    kept = [s == 1 for s in scales] if scales else list(map(dims.same, sizes, wanted))
    changed = [
        i for i in range(len(axes)) if not kept[i] or (region[i], region[i + len(axes)]) != (0, 1)
    ]
    policy = options.get("keep_aspect_ratio_policy", "stretch")
    if not all(dims.is_static(sizes[i], wanted[i]) for i in changed):
        # TVM takes the scale from the two sizes, which is the given one only if that is whole.
        if any(s % 1 for s in scales) or options.get("antialias") or cropped or policy != "stretch":
            raise ValueError("with these options, the sizes of the image must be fixed")
        return convert_stock(context, node)
    if not scales and policy != "stretch":
        common = (min if policy == "not_larger" else max)(
            w / s for w, s in zip(wanted, sizes, strict=True)
        )
        scales, wanted, changed = (
            [common] * len(axes),
            [int(common * s + 0.5) for s in sizes],
            list(range(len(axes))),
        )
    elif scales:
        wanted = [
            int(np.float32(s) * np.float32(n)) if s != 1 else n
            for s, n in zip(scales, sizes, strict=True)
        ]
    is_nearest = options.get("mode", "nearest") == "nearest"
    result = (
        data
        if is_nearest
        else cast(
            context, data, accumulator_type(data.dtype) if is_float(data.dtype) else "float32"
        )
    )
    for i in changed:
        scale = scales[i] if scales else wanted[i] / sizes[i]
        result = _resized(
            context,
            result,
            _Axis(axes[i], sizes[i], wanted[i], scale, (region[i], region[i + len(axes)])),
            options,
        )
    return cast(context, result, data.dtype)


def _resized(context: Context, data: Value, axis: _Axis, options: dict[str, Any]) -> Value:
    def along(vector: Array) -> Constant:
        return Constant(vector.reshape(-1, *[1] * (len(data.shape) - axis.index - 1)))

    def taken(places: Array) -> Value:
        inside = Constant(places.clip(0, axis.size - 1).astype(np.int64))
        return context.apply("Gather", data, inside, axis=axis.index)

    mode = options.get("coordinate_transformation_mode", "half_pixel")
    sources = _sources(axis, mode)
    if options.get("mode", "nearest") == "nearest":
        result = taken(_NEAREST[options.get("nearest_mode", "round_prefer_floor")](sources))
    else:
        terms = [
            context.apply("Mul", taken(places), along(weights.astype(data.dtype)))
            for places, weights in zip(*_taps(axis, sources, options), strict=True)
            if weights.any()
        ]
        result = functools.reduce(functools.partial(context.apply, "Add"), terms)
    if mode != "tf_crop_and_resize":
        return result
    outside = along((sources < 0) | (sources > axis.size - 1))
    return context.apply(
        "Where", outside, scalar(options.get("extrapolation_value", 0), data.dtype), result
    )


def _sources(axis: _Axis, mode: str) -> Array:
    """The position in the input of each output. In float32, as ONNX Runtime rounds ties."""
    steps, scale = np.arange(axis.outputs, dtype=np.float32), np.float32(axis.scale)
    start, end = axis.region
    centred: Array = (steps + 0.5) / scale - 0.5
    if mode == "tf_crop_and_resize" and axis.outputs == 1:
        return steps + (start + end) / 2 * (axis.size - 1)
    spread = steps * ((end - start) * (axis.size - 1)) / max(1, axis.outputs - 1) + start * (
        axis.size - 1
    )
    return {
        "half_pixel": centred,
        "half_pixel_symmetric": centred
        + axis.size / 2 * (1 - axis.outputs / (axis.scale * axis.size)),
        "pytorch_half_pixel": centred * (axis.outputs > 1),
        "tf_half_pixel_for_nn": (steps + 0.5) / scale,
        "asymmetric": steps / scale,
        "align_corners": spread,
        "tf_crop_and_resize": spread,
    }[mode]


def _taps(axis: _Axis, sources: Array, options: dict[str, Any]) -> tuple[Array, Array]:
    """Places and their weights, each as [tap, output]."""
    cubic, a = options["mode"] == "cubic", options.get("cubic_coeff_a", -0.75)
    squeeze = min(axis.scale, 1) if options.get("antialias") else 1
    reach = int(np.ceil((1 + cubic) / squeeze))
    places = np.floor(sources).astype(np.int64) + np.arange(1 - reach, reach + 1)[:, None]
    d = np.abs(places - sources.astype(np.float64)) * squeeze
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (d - 1) * (d - 2) ** 2 * (d < 2)
    weights = np.where(d <= 1, near, far) if cubic else np.maximum(1 - d, 0)
    if options.get("exclude_outside"):
        weights *= (places >= 0) & (places < axis.size)
    totals = weights.sum(0)
    return places, weights / np.where(totals == 0, 1, totals)


def _space_to_depth(context: Context, node: Node) -> Value:
    (batch, channels, height, width), block = node[0].shape, node.attributes["blocksize"]
    cells = [height // block, block, width // block, block]
    perm = [0, 1, 3, 5, 2, 4] if node.attributes.get("mode") == "CRD" else [0, 3, 5, 1, 2, 4]
    moved = context.apply(
        "Transpose", reshaped(context, node[0], [batch, channels, *cells]), perm=perm
    )
    return reshaped(context, moved, [batch, channels * block**2, *cells[::2]])


CONVERTERS: dict[str, Converter] = {
    "Resize": _resize,
    "SpaceToDepth": _space_to_depth,
    "Upsample": _resize,
}
