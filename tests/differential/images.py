"""Recipes for operators that slide a window over an image, or sample it."""

import ml_dtypes
import numpy as np

from deploykit.data.tensors import is_float
from differential.oracle import Kind, Rejected
from differential.recipes import is_finite, recipe

IMAGES = (3, 4, 4, 4, 5)


def window(g, x, is_pooling=False):
    """Attributes for a window that fits the image."""
    rank = x.rank - 2
    kernel = [g.integer(1, min(size, g.pick(3, 3, 9))) if size else 1 for size in x.shape[2:]]
    options = {"kernel_shape": kernel, "strides": g.pick(None, g.integers(rank, 1, 3))}
    # ONNX Runtime pads a dilated window as if it were not dilated.
    if g.chance(0.25):
        return options | {"auto_pad": g.pick("VALID", "SAME_UPPER", "SAME_LOWER")}
    if all(2 * k - 1 <= size for k, size in zip(kernel, x.shape[2:], strict=True)):
        options["dilations"] = g.pick(None, g.integers(rank, 1, 2))
    pads = [g.integer(0, k - 1 if is_pooling else 2) for k in kernel * 2]
    return options | {"pads": g.pick(None, pads, pads), "ceil_mode": g.flag()}


def groups_of(g, channels):
    return g.pick(1, 1, channels, *(n for n in (2, 3) if channels % n == 0))


@recipe(Kind.SUMS, "Conv")
def convolution(g, op):
    x = g.data(op, IMAGES)
    options, groups = window(g, x), groups_of(g, x.shape[1])
    if g.chance(0.05):
        x, groups = g.plain((1, 32, 12, 13)), 1
        options = {"kernel_shape": [3, 3], "pads": g.integers(4, 0, 1)}
        filters = g.given(g.random.standard_normal((33, 32, 3, 3)).astype(np.float32), 1)
    else:
        count = groups * (g.size() if groups == 1 else g.pick(1, 1, 2, 5))
        filters = g.fresh((count, x.shape[1] // groups, *options["kernel_shape"]), x.dtype)
    if not is_finite(filters):
        raise Rejected("whether padding is multiplied by a filter is not defined")
    bias = g.fresh(filters.shape[:1], x.dtype) if g.chance() else None
    g.add(op, x, filters, bias, group=groups, **options)


@recipe(Kind.SUMS, "ConvTranspose")
def transposed_convolution(g, op):
    x = g.data(op, (3, 4, 4))
    rank, groups = x.rank - 2, groups_of(g, x.shape[1])
    kernel, strides = g.integers(rank, 1, 4), g.integers(rank, 1, 3)
    options = {"strides": strides, "dilations": g.pick(None, None, g.integers(rank, 1, 2))}
    options["output_padding"] = g.pick(None, [g.integer(0, stride - 1) for stride in strides])
    options["pads"] = g.pick(None, g.integers(2 * rank, 0, 1))
    filters = g.fresh((x.shape[1], g.integer(1, 4), *kernel), x.dtype)
    if not is_finite(x, filters):
        raise Rejected("the zeros between the inputs are multiplied too")
    bias = g.fresh([filters.shape[1] * groups], x.dtype) if g.chance() else None
    g.add(op, x, filters, bias, group=groups, **options)


@recipe(Kind.SUMS, "AveragePool LpPool")
@recipe(Kind.MOVES, "MaxPool")
def pooling(g, op):
    x = g.data(op, IMAGES)
    options = window(g, x, is_pooling=True)
    if op == "MaxPool" and not is_finite(x):
        raise Rejected("ONNX Runtime loses NaN, and starts from the least finite number")
    if "auto_pad" in options and options["strides"]:
        # Past that, ONNX Runtime makes the padding negative.
        options["strides"] = list(map(min, options["strides"], options["kernel_shape"]))
    g.add(op, x, count_include_pad=g.flag(), p=g.integer(1, 3), **options)


@recipe(Kind.JUMPS, "MaxPoolWithIndices")
def max_pool_with_indices(g, _):
    x = g.data("MaxPool", IMAGES)
    options = window(g, x, is_pooling=True)
    if g.opset < 8 or not is_finite(x) or "auto_pad" in options:
        raise Rejected
    # ONNX Runtime finds no index in a window that holds only the least number.
    if (x.array == (ml_dtypes.finfo if is_float(x.dtype) else np.iinfo)(x.dtype).min).any():
        raise Rejected
    g.add("MaxPool", x, outputs=2, storage_order=g.flag(), **options)


@recipe(Kind.MOVES, "MaxUnpool")
def max_unpool(g, op):
    x = g.data(op, (3, 4), ["float32"])
    kernel = g.integers(x.rank - 2, 1, 3)
    places = g.random.permutation(x.array.size * np.prod(kernel))[: x.array.size].reshape(x.shape)
    g.add(op, x, g.given(places), kernel_shape=kernel, strides=kernel)


@recipe(Kind.SUMS, "Resize Upsample")
def resize(g, op):
    x = g.data(op, (2, 4, 4, 4), ["float32", "float32", "float16", "uint8", "int32"])
    mode = g.pick("nearest", "linear", "cubic" if g.opset >= 11 else "linear")
    if not is_float(x.dtype) or not is_finite(x):
        # ONNX Runtime's rounding errors take whole steps off integers.
        mode = "nearest"
    factors = (1, 2, 3, 1.5, 1.75, 1.3) if op == "Upsample" else (1, 2, 3, 0.5, 0.6, 1.5, 0.3, 1.3)
    axes = [x.rank - 2, x.rank - 1] if mode == "cubic" else g.pick([-2, -1], [-2, -1], [1, -2])
    scales = [1.0] * x.rank
    for axis in axes:
        scales[axis] = float(g.pick(*factors))
    if (g.opset < 11 or op == "Upsample") and _keeps_a_size(x, scales):
        raise Rejected
    if g.opset < 9:
        g.add(op, x, scales=scales, mode=mode)
    elif g.opset < 11 or op == "Upsample":
        g.add(op, x, g.setting(scales, "float32", 1), mode=mode)
    else:
        _resize_since_11(g, x, mode, scales)


def _keeps_a_size(x, scales):
    """ONNX Runtime then copies the axis, or the whole image, whatever the scale says."""
    pairs = zip(x.shape, scales, strict=True)
    return any(scale != 1 and max(1, int(size * scale)) == size for size, scale in pairs)


def _resize_since_11(g, x, mode, scales):
    coordinates = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
    coordinates += ["half_pixel_symmetric"] if g.opset >= 19 else []
    options = {"mode": mode, "coordinate_transformation_mode": g.pick(*coordinates)}
    options["nearest_mode"] = g.pick("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    if mode == "cubic":
        options |= {"cubic_coeff_a": g.pick(None, -0.5), "exclude_outside": g.flag()}
    if mode != "nearest" and g.chance(0.2):
        options |= {"antialias": 1, "coordinate_transformation_mode": "half_pixel"}
    # ONNX Runtime widens a rounded scale here, and so may fall just short of a whole position.
    options["disputed"] = options["coordinate_transformation_mode"] == "half_pixel_symmetric"
    sizes = [max(1, int(size * scale)) for size, scale in zip(x.shape, scales, strict=True)]
    nothing = g.setting([], "float32", 1) if g.opset < 13 else None
    if g.chance() and not _keeps_a_size(x, scales):
        g.add("Resize", x, nothing, g.setting(scales, "float32", 1), **options)
    else:
        g.add("Resize", x, nothing, nothing, g.setting(sizes), **options)


@recipe(Kind.SUMS, "GridSample")
def grid_sample(g, op):
    x = g.data(op, (4, 4, 5) if g.opset >= 20 else [4], ["float32", "float16"])
    modes = ["nearest", "linear", "cubic"][: 7 - x.rank]
    mode = g.pick(*modes)
    mode = f"bi{mode}" if g.opset < 20 and mode != "nearest" else mode
    shape = (x.shape[0], *g.integers(x.rank - 2, 1, 4), x.rank - 2)
    grid = g.given((g.random.uniform(-1, 1, shape) * g.pick(1, 1.5, 6)).astype(x.dtype))
    if mode == "nearest":
        g.settings.add(grid)
    if not is_finite(x) or min(x.shape[2:]) < 2:
        raise Rejected
    padding = g.pick("zeros", "border", "reflection")
    g.add(op, x, grid, mode=mode, padding_mode=padding, align_corners=g.flag())


@recipe(Kind.SUMS, "AffineGrid")
def affine_grid(g, op):
    size = g.setting([2, 1, *g.integers(2, 2, 5)], share_stored=1)
    theta = g.plain((2, 2, 3))
    g.add(op, theta, size, align_corners=g.flag())


def boxes_in(g, x, scale):
    corners = g.random.uniform(-2, max(x.shape[2:]) + 2, (g.integer(1, 4), 2, 2))
    return np.sort(corners, 1).reshape(-1, 4) / scale


@recipe(Kind.SUMS, "RoiAlign")
def roi_align(g, op):
    x, scale = g.data(op, [4]), g.pick(1.0, 0.25, 0.3, 2.0)
    boxes = g.given(boxes_in(g, x, scale).astype(x.dtype))
    if not is_finite(x) or x.dtype == "float16":
        raise Rejected
    options = {"mode": g.pick("avg", "max"), "sampling_ratio": g.integer(0, 3)}
    options |= {"output_height": g.integer(1, 3), "output_width": g.integer(1, 3)}
    options["coordinate_transformation_mode"] = g.pick("half_pixel", "output_half_pixel")
    batches = g.given(g.random.integers(0, x.shape[0], len(boxes.array)))
    g.add(op, x, boxes, batches, spatial_scale=scale, **options)


@recipe(Kind.MOVES, "MaxRoiPool")
def max_roi_pool(g, op):
    x, scale = g.data(op, [4], ["float32"]), g.pick(1.0, 0.25, 2.0)
    boxes = boxes_in(g, x, scale)
    if not is_finite(x) or not x.array.size:
        raise Rejected
    rows = np.c_[g.random.integers(0, x.shape[0], len(boxes)), boxes].astype(np.float32)
    g.add(op, x, g.given(rows), pooled_shape=g.integers(2, 1, 3), spatial_scale=scale)
