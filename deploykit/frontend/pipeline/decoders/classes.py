"""A classifier's best classes, and a segmenter's class for each pixel."""

import math
from dataclasses import replace

import numpy as np

from deploykit.data.steps import CLASSES, MASK, SCORES, Decoded
from deploykit.data.tensors import Array, is_float
from deploykit.errors import InputError
from deploykit.frontend.frame_reading import FrameReading
from deploykit.frontend.pipeline.decoders.decoding import Decoding, Results, activated
from deploykit.frontend.pipeline.schema import Layout
from deploykit.frontend.tflite.builder import Value

RANKED = "candidates/ranked"
"""The name of the numbers by which classes are put in order."""

_BYTE = 256


def best_classes(decoding: Decoding) -> Results:
    (name,) = decoding.named("one score for each class")
    head, builder = decoding.network.head(name), decoding.network.builder
    count = math.prod(map(head.value.fixed, range(head.value.rank)))
    if count not in head.value.shape:
        raise decoding.misfit(name, "one score for each class")
    head = replace(head, value=head.value.reshape(count))
    most = min(count, decoding.settings.max_count or count)
    ranked = head.ordered()
    ranked.name = RANKED
    best = builder.node("TopK", [ranked, builder.vector([most])], count=2)[1]
    if decoding.settings.activation == "softmax":
        scores = activated(head.real().reshape(1, count), "softmax").reshape(count).take(best)
    else:
        chosen = replace(head, value=head.value.take(best))
        scores = activated(chosen.real(), decoding.settings.activation)
    return Results({CLASSES: best.cast("int32"), SCORES: scores}, Decoded("classes", count, most))


def mask(decoding: Decoding) -> Results:
    (name,) = decoding.named("a score for each class at each pixel")
    labels, count = _labels(decoding, name)
    labels = labels.cast("uint8" if count <= _BYTE else "int32")
    reading = decoding.reading
    # Columns first, so that most of the work copies whole rows.
    for axis in (1, 0):
        labels = labels.take(_cells(reading, axis, labels.fixed(axis)), axis)
    after = np.subtract(reading.frame_size, reading.window_size) - reading.window_start
    labels = labels.pad(list(zip(reading.window_start, after.tolist(), strict=True)))
    return Results({MASK: labels}, Decoded("mask", count))


def _labels(decoding: Decoding, name: str) -> tuple[Value, int]:
    """The class of each of the model's own cells, and how many classes there are."""
    head, settings = decoding.network.head(name), decoding.settings
    shape = [head.value.fixed(axis) for axis in range(head.value.rank)]
    if len(shape) not in (3, 4) or shape[0] != 1:
        raise decoding.misfit(name, "one image, with a class or its scores at each pixel")
    if len(shape) == 4 and not settings.layout:
        settings.layout = _layout(decoding, shape)
    axis = 0 if settings.layout == "nchw" else 2
    count = shape.pop(axis + 1) if len(shape) == 4 else 1
    if count > 1:
        scores = head.ordered().reshape(*np.insert(shape[1:], axis, count).tolist())
        return scores.apply("ArgMax", axis=axis, keepdims=0), count
    plane = replace(head, value=head.value.reshape(*shape[1:]))
    operators = decoding.network.operators_in(name)
    if "ArgMax" in operators or not (head.quantization or is_float(head.value.dtype)):
        settings.class_count = settings.class_count or decoding.network.classes_behind(name)
        if not settings.class_count:
            raise InputError(
                f"'{name}' holds classes, and does not tell how many", "Add 'class_count'."
            )
        return plane.value, settings.class_count
    least = settings.min_score or 0
    if not settings.activation:
        is_squashed = {"Sigmoid", "Softmax"} & operators
        settings.activation = "none" if is_squashed else "sigmoid"
    if settings.activation == "sigmoid":
        least = math.log(max(least, 1e-30) / (1 - least))
    if not head.quantization:
        return plane.ordered() > least, 2
    (scale,), (zero_point,) = head.quantization.scales, head.quantization.zero_points
    return plane.ordered() > math.floor(least / scale) + zero_point, 2


def _layout(decoding: Decoding, shape: list[int]) -> Layout:
    """A map has the image's proportions, to within a cell."""
    width, height = decoding.size
    first, last = (
        abs(rows * width - columns * height) <= max(width, height)
        for rows, columns in (shape[2:], shape[1:3])
    )
    if not (first or last):
        raise InputError(
            f"the shape {shape} does not tell where the classes are",
            "Add 'layout: nchw' or 'layout: nhwc'.",
        )
    return "nchw" if first and (decoding.reading.channels_first or not last) else "nhwc"


def _cells(reading: FrameReading, axis: int, count: int) -> Array:
    """For each pixel that the model saw, the cell of its map that holds the pixel's centre."""
    window, picture = reading.window_size[axis], reading.picture_size[axis]
    doubled = (2 * np.arange(window) + 1) * picture + 2 * window * reading.picture_start[axis]
    return doubled * count // (2 * window * reading.image_size[axis])
