"""Non-maximum suppression, and the post-processing of SSD detectors.

Results have a fixed length, with zeros after the last detection.
"""

from dataclasses import dataclass, fields

import numpy as np

from deploykit.errors import Unsupported
from deploykit.frontend.tflite.builder import END, Value
from deploykit.frontend.tflite.call import Call, Translator
from deploykit.frontend.tflite.fixed_point import dequantized

MAX_DETECTIONS = 2**16


@dataclass(frozen=True)
class _Settings:
    """Named as in the file."""

    max_detections: int
    max_classes_per_detection: int
    num_classes: int
    nms_score_threshold: float
    nms_iou_threshold: float
    y_scale: float
    x_scale: float
    h_scale: float
    w_scale: float
    detections_per_class: int = 100
    use_regular_nms: bool = False


def _settings(call: Call) -> _Settings:
    from flatbuffers import flexbuffers

    try:
        given = flexbuffers.Loads(call.operator.options)
        known = [field for field in fields(_Settings) if field.name in given]
        settings = _Settings(**{f.name: f.type(given[f.name]) for f in known})  # type: ignore[operator]
    except Exception as error:  # The decoder has no errors of its own.
        raise Unsupported(f"its options are damaged or incomplete: {error}") from error
    counts = settings.max_detections, settings.max_classes_per_detection, settings.num_classes
    if min(counts) < 1 or counts[0] * counts[1] > MAX_DETECTIONS:
        raise Unsupported(f"it must give from 1 to {MAX_DETECTIONS:,} detections, of some class")
    return settings


def _suppressed(
    boxes: Value, scores: Value, most: int | Value, overlap: object, floor: object
) -> Value:
    """Rows of [0, class, box] for the boxes kept, from the scores of each class for each box."""
    limit = boxes.builder.vector([most])
    thresholds = (boxes.like(threshold).reshape(1) for threshold in (overlap, floor))
    return boxes.unsqueeze(0).apply("NonMaxSuppression", scores.unsqueeze(0), limit, *thresholds)


def _first(vector: Value, length: int, fill: object = 0) -> Value:
    """So many elements, however many it has."""
    padded = vector.builder.concat([vector, vector.like(np.full(length, fill))], 0)
    return padded.take(np.arange(length))


def _count(kept: Value, most: int) -> Value:
    return kept.sizes().take(0).apply("Min", most)


def _decoded_boxes(call: Call, settings: _Settings) -> Value:
    """As [top, left, bottom, right]."""
    encoded = dequantized(call[0], call.tensor(0)).take(0)
    anchors = dequantized(call[2], call.tensor(2))
    sizes = anchors.cut(1, 2, 4)
    offsets = encoded.cut(1, 0, 2) / [settings.y_scale, settings.x_scale]
    centres = offsets * sizes + anchors.cut(1, 0, 2)
    halves = (encoded.cut(1, 2, 4) / [settings.h_scale, settings.w_scale]).apply("Exp") * (
        sizes * 0.5
    )
    return call.builder.concat([centres - halves, centres + halves], 1)


def _post_process(call: Call) -> list[Value]:
    settings, builder = _settings(call), call.builder
    most, per_box = settings.max_detections, settings.max_classes_per_detection
    boxes = _decoded_boxes(call, settings)
    # Any first column is the background's.
    scores = dequantized(call[1], call.tensor(1)).take(0).cut(1, -settings.num_classes, END)
    # LiteRT keeps a score that equals the threshold, and ONNX does not.
    floor = np.nextafter(np.float32(settings.nms_score_threshold), np.float32(-np.inf))
    floor = floor if abs(floor) >= np.finfo(np.float32).tiny else -np.finfo(np.float32).tiny
    thresholds = settings.nms_iou_threshold, floor
    if settings.use_regular_nms:
        per_class = min(settings.detections_per_class, most)
        kept = _suppressed(boxes, scores.transpose(1, 0), per_class, *thresholds)
        candidates = max(most, per_class * settings.num_classes)
        classes, chosen = (_first(kept.take(column, 1), candidates) for column in (1, 2))
        found = scores.reshape(-1).take(chosen * settings.num_classes + classes)
        found = (builder.arange(candidates) < kept.size(0)).select(found, -np.inf)
        best, order = builder.node("TopK", [found, builder.vector([most])], 2)
        chosen, classes, best = (
            chosen.take(order),
            classes.take(order).unsqueeze(1),
            best.unsqueeze(1),
        )
    else:
        kept = _suppressed(boxes, scores.reduce("Max", [1]).transpose(1, 0), most, *thresholds)
        chosen = _first(kept.take(2, 1), most)
        ranked = builder.vector([min(per_box, settings.num_classes)])
        best, classes = builder.node("TopK", [scores.take(chosen), ranked], 2)
    count, columns = _count(kept, most), best.fixed(1)
    is_found = (builder.arange(most) < count).reshape(most, 1, 1)

    def laid_out(rows: Value) -> Value:
        rows = is_found.select(rows.cast("float32"), 0)
        if settings.use_regular_nms:
            return rows.reshape(1, most, -1).pad([(0, 0), (0, most * (per_box - 1)), (0, 0)])
        return rows.pad([(0, 0), (0, per_box - columns), (0, 0)]).reshape(1, most * per_box, -1)

    corners = boxes.take(chosen).unsqueeze(1).apply("Expand", builder.vector([1, columns, 1]))
    labels, confidences = (laid_out(each.unsqueeze(2)).squeeze(2) for each in (classes, best))
    return [laid_out(corners), labels, confidences, count.cast("float32").reshape(1)]


def _non_max_suppression(call: Call) -> list[Value]:
    if call.kind.endswith("V5") and call.array(5).any():
        raise Unsupported("soft suppression is not supported")
    boxes, scores, most = call[0], call[1], call.integers(2)[0]
    # LiteRT drops a box whose overlap equals the threshold, so at 0 only the best is left.
    threshold = call[3].reshape()
    just_below = (threshold * np.nextafter(np.float32(1), np.float32(0))).clip(0, 1)
    limit = (threshold > 0).select(threshold.indices(most), min(most, 1))
    kept = _suppressed(boxes, scores.unsqueeze(0), limit, just_below, call[4])
    chosen, count = _first(kept.take(2, 1), most), _count(kept, most)
    results = [chosen.cast("int32"), count.cast("int32")]
    if call.kind.endswith("V5"):
        results.insert(1, (call.builder.arange(most) < count).select(scores.take(chosen), 0))
    return results


TRANSLATORS: dict[str, Translator] = {
    "NON_MAX_SUPPRESSION_V4": _non_max_suppression,
    "NON_MAX_SUPPRESSION_V5": _non_max_suppression,
}
CUSTOM_TRANSLATORS: dict[str, Translator] = {"TFLite_Detection_PostProcess": _post_process}
