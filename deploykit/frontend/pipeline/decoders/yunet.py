"""YuNet: for each of three strides, a score of the class, one of an object, and a box."""

from collections.abc import Sequence

import numpy as np

from deploykit.data.tensors import TensorSpec
from deploykit.frontend.pipeline.decoders.decoding import Decoding
from deploykit.frontend.pipeline.decoders.detection import Candidates, corners_of
from deploykit.frontend.pipeline.heads import rows_where

_STRIDES = (8, 16, 32)
_VALUES = [f"{kind}_{stride}" for kind in ("cls", "obj", "bbox") for stride in _STRIDES]


def pick(outputs: Sequence[TensorSpec]) -> list[str]:
    return _VALUES if {spec.name for spec in outputs}.issuperset(_VALUES) else []


def yunet(decoding: Decoding) -> list[Candidates]:
    names = decoding.named(*_VALUES)
    return [_level(decoding, stride, names[number::3]) for number, stride in enumerate(_STRIDES)]


def _level(decoding: Decoding, stride: int, names: Sequence[str]) -> Candidates:
    across, down = -(-np.array(decoding.size) // stride)
    heads = list(map(decoding.network.table, names))
    for name, head, width in zip(names, heads, (1, 1, 4), strict=True):
        if (head.rows, head.width) != (across * down, width):
            raise decoding.misfit(name, f"[1, {across * down}, {width}] at this size")
    faces, objects, boxes = heads
    # A score is the root of the two's product, and neither exceeds 1.
    least = (decoding.settings.min_score or 0) ** 2
    rows = rows_where((faces.best() > faces.bound(least)) & (objects.best() > objects.bound(least)))
    scores = (faces.at(rows).clip(0, 1) * objects.at(rows).clip(0, 1)).apply("Sqrt")
    number = rows.cast("int32").reshape(-1, 1)
    line = number / int(across)
    cells = rows.builder.concat([number - line * int(across), line], 1).cast("float32")
    found = boxes.at(rows)
    centres, sizes = cells + found.cut(1, 0, 2), found.cut(1, 2, 4).apply("Exp")
    return Candidates(corners_of(centres, sizes) * stride, scores)
