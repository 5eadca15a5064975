"""What every detector ends with: suppression, and the way back to the frame's pixels."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from deploykit.data.steps import BOXES, CLASSES, SCORES, Decoded
from deploykit.frontend.pipeline.decoders.decoding import Decoding, Results
from deploykit.frontend.tflite.builder import Value

CANDIDATE_BOXES, CANDIDATE_SCORES = "candidates/boxes", "candidates/scores"
"""The names of what is suppressed: boxes in the frame's pixels, and a score for each class."""

DEFAULTS = {"max_count": 100, "suppression": "drop", "per_class": True}


@dataclass(frozen=True)
class Candidates:
    """A row for each anchor whose score may pass."""

    corners: Value
    """Left, top, right and bottom, in the pixels of the model's image."""
    scores: Value
    """Of each class."""


def corners_of(centres: Value, sizes: Value) -> Value:
    halves = sizes * 0.5
    return centres.builder.concat([centres - halves, centres + halves], 1)


def detector(family: Callable[[Decoding], Sequence[Candidates]]) -> Callable[[Decoding], Results]:
    return lambda decoding: _detections(decoding, family(decoding))


def _detections(decoding: Decoding, levels: Sequence[Candidates]) -> Results:
    settings, builder, reading = decoding.settings, decoding.network.builder, decoding.reading
    start, scale = (np.tile(pair[::-1], 2) for pair in reading.to_frame())
    boxes = (builder.concat([level.corners for level in levels], 0) - start) * scale
    by_class = builder.copy(builder.concat([level.scores for level in levels], 0))
    boxes.name, by_class.name = CANDIDATE_BOXES, CANDIDATE_SCORES
    class_count = by_class.fixed(1)
    apart = boxes
    if class_count == 1:
        scores, classes = by_class.reshape(-1), None
    else:
        scores = by_class.reduce("Max", [1], keep=False)
        classes = by_class.apply("ArgMax", axis=1, keepdims=0)
        if settings.per_class:
            apart = _apart(boxes, classes, class_count, max(reading.frame_size))
    limits = (
        builder.constant([settings.max_count], "int64"),
        builder.constant([settings.max_iou], "float32"),
        builder.constant([settings.min_score], "float32"),
    )
    chosen = apart.reshape(1, -1, 4).apply("NonMaxSuppression", scores.reshape(1, 1, -1), *limits)
    kept = chosen.take(2, axis=1)
    blends = settings.suppression == "blend"
    found = _blended(decoding, boxes, apart, scores, kept) if blends else boxes.take(kept)
    inside = found.apply("Max", 0).apply("Min", np.tile(reading.frame_size[::-1], 2))
    outputs = {
        BOXES: inside,
        SCORES: scores.take(kept),
        CLASSES: (kept * 0 if classes is None else classes.take(kept)).cast("int32"),
    }
    decoded = Decoded(
        "boxes",
        class_count,
        int(settings.max_count or 0),
        settings.min_score,
        settings.max_iou,
        blends,
        bool(settings.per_class),
    )
    return Results(outputs, decoded)


def _apart(boxes: Value, classes: Value, count: int, side: int) -> Value:
    """Moves each class to a cell of a grid, so that one suppression serves them all.

    In a single row, the last classes would be so far out that floats lose parts of pixels.
    """
    across = math.ceil(math.sqrt(count))
    cells = np.column_stack(np.divmod(np.arange(count), across))
    reach = boxes.clip(-2 * side, 3 * side)
    return reach + reach.like(np.tile(cells, 2) * 6 * side).take(classes)


def _blended(decoding: Decoding, boxes: Value, apart: Value, scores: Value, kept: Value) -> Value:
    """MediaPipe's: each box is the mean of those that it was the first to suppress."""
    settings = decoding.settings

    def edges(values: Value, *shape: int) -> list[Value]:
        return [values.take(column, axis=1).reshape(*shape) for column in range(4)]

    def area(box: Sequence[Value]) -> Value:
        return (box[2] - box[0]) * (box[3] - box[1])

    winners, others = edges(apart.take(kept), -1, 1), edges(apart, 1, -1)
    starts = (winners[side].apply("Max", others[side]) for side in (0, 1))
    ends = (winners[side].apply("Min", others[side]) for side in (2, 3))
    width, height = ((end - start).apply("Max", 0) for start, end in zip(starts, ends, strict=True))
    common = width * height
    overlaps = common > (area(winners) + area(others) - common) * settings.max_iou
    counts = overlaps.cast("float32").apply("CumSum", kept.indices(0))
    row = scores.reshape(1, -1)
    weights = (overlaps & (counts < 1.5) & (row > settings.min_score)).select(row, 0)
    # A box that has no area does not overlap itself.
    own = 1e-12
    total = weights.reduce("Sum", [1]) + own
    sums = [(weights * edge).reduce("Sum", [1]) for edge in edges(boxes, 1, -1)]
    return (boxes.builder.concat(sums, 1) + boxes.take(kept) * own) / total
