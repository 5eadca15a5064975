"""The table of decoders. A family of detectors is a function that gives candidates, and a row."""

from collections.abc import Mapping
from typing import Any

from deploykit.frontend.pipeline.decoders import classes, ssd, yolo, yunet
from deploykit.frontend.pipeline.decoders.decoding import Decoder
from deploykit.frontend.pipeline.decoders.detection import DEFAULTS, detector


def _detecting(min_score: float, max_iou: float, **others: Any) -> dict[str, Any]:
    return {"min_score": min_score, "max_iou": max_iou, **DEFAULTS, **others}


_YOLO = _detecting(0.25, 0.45, units=None, class_count=None)
_OFFSETS = {"activation": None, "background": True, "variances": [0.1, 0.2]}

DECODERS: Mapping[str, Decoder] = {
    "classes": Decoder(classes.best_classes, {"max_count": 5, "activation": "none"}),
    "mask": Decoder(
        classes.mask, {"min_score": 0.5, "activation": None, "layout": None, "class_count": None}
    ),
    "yolov5": Decoder(detector(yolo.yolov5), _YOLO),
    "yolov8": Decoder(detector(yolo.yolov8), _YOLO),
    "yunet": Decoder(detector(yunet.yunet), _detecting(0.6, 0.3), yunet.pick),
    "blazeface": Decoder(
        detector(ssd.blazeface),
        _detecting(0.5, 0.3, activation=None, suppression="blend"),
        ssd.pick,
    ),
    "ultraface": Decoder(
        detector(ssd.ultraface), _detecting(0.7, 0.3, boxes=None, **_OFFSETS), ssd.pick
    ),
    "ssd": Decoder(
        detector(ssd.ssd), _detecting(0.5, 0.45, anchors=None, order="xy", **_OFFSETS), ssd.pick
    ),
    "corners": Decoder(
        detector(ssd.corners),
        _detecting(0.25, 0.45, activation=None, background=False, units=None, order="xy"),
        ssd.pick,
    ),
}
