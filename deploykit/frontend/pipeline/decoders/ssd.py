"""Detectors that give boxes and scores apart, the boxes mostly as offsets from fixed anchors."""

import math
from collections.abc import Sequence

import numpy as np

from deploykit.data.tensors import Array, TensorSpec
from deploykit.errors import InputError
from deploykit.frontend.pipeline.decoders.decoding import Decoding, activated
from deploykit.frontend.pipeline.decoders.detection import Candidates, corners_of
from deploykit.frontend.pipeline.heads import Head, rows_where
from deploykit.frontend.tflite.builder import Value

# For each layer, its stride and the anchors in a cell: of the short-range model, the back camera's,
# and the full-range one.
_BLAZEFACE_LAYERS = (((8, 2), (16, 6)), ((16, 2), (32, 6)), ((4, 1),))
# By stride, the sides of the anchors in a cell.
_ULTRAFACE_SIDES = {8: (10, 16, 24), 16: (32, 48), 32: (64, 96), 64: (128, 192, 256)}
_BOX_WIDTHS = (4, 16)


def pick(outputs: Sequence[TensorSpec]) -> list[str]:
    """The boxes, and then the scores."""
    tables = [spec for spec in outputs if len(spec.shape) > 1]
    for width in _BOX_WIDTHS:
        boxes = [spec.name for spec in tables if spec.shape[-1] == width]
        if len(tables) == 2 and len(boxes) == 1:
            return [*boxes, *(spec.name for spec in tables if spec.name not in boxes)]
    return []


def corners(decoding: Decoding) -> list[Candidates]:
    """The model has decoded its boxes itself."""
    boxes, rows, scores = _candidates(decoding)
    if not decoding.settings.units:
        sample = decoding.sample(decoding.values[0], decoding.network.table(decoding.values[0]))
        decoding.settings.units = decoding.units_of((sample[:, :2] + sample[:, 2:4]) / 2)
    found = _in_order(decoding, boxes.at(rows))
    is_fractions = decoding.settings.units == "fractions"
    return [Candidates(found * np.tile(decoding.size, 2) if is_fractions else found, scores)]


def ssd(decoding: Decoding) -> list[Candidates]:
    if decoding.anchors is None:
        raise InputError("'decode: ssd' needs 'anchors', a file with a row for each")
    return _from_anchors(decoding, decoding.anchors)


def ultraface(decoding: Decoding) -> list[Candidates]:
    settings = decoding.settings
    if not settings.boxes:
        name = decoding.named("boxes", "scores")[0]
        settings.boxes = "corners" if "Exp" in decoding.network.operators_in(name) else "offsets"
    if settings.boxes == "corners":
        boxes, rows, scores = _candidates(decoding)
        return [Candidates(boxes.at(rows) * np.tile(decoding.size, 2), scores)]
    return _from_anchors(decoding, ultraface_anchors(decoding.size))


def blazeface(decoding: Decoding) -> list[Candidates]:
    """Its offsets and sizes are in pixels."""
    boxes, rows, scores = _candidates(decoding)
    centres = blazeface_centres(decoding.size, boxes.rows)
    if centres is None:
        raise decoding.misfit(decoding.values[0], "another number of anchors at this size")
    found = boxes.at(rows)
    middles = found.cut(1, 0, 2) + found.like(centres * decoding.size).take(rows)
    return [Candidates(corners_of(middles, found.cut(1, 2, 4)), scores)]


def blazeface_centres(size: tuple[int, int], count: int) -> Array | None:
    """As fractions of the image. None unless some BlazeFace has so many."""
    for layers in _BLAZEFACE_LAYERS:
        parts = []
        for stride, each in layers:
            cells = -(-np.array(size) // stride)
            parts.append(np.repeat(_cell_centres(cells) / cells, each, 0))
        if sum(map(len, parts)) == count:
            return np.concatenate(parts)
    return None


def ultraface_anchors(size: tuple[int, int]) -> Array:
    parts = []
    for stride, sides in _ULTRAFACE_SIDES.items():
        cells = -(-np.array(size) // stride)
        centres = np.repeat(_cell_centres(cells) / cells, len(sides), 0)
        sizes = np.tile(np.array(sides)[:, None] / size, (cells.prod(), 1))
        parts.append(np.hstack([centres, sizes]))
    return np.concatenate(parts).clip(0, 1)


def _cell_centres(cells: Array) -> Array:
    """Row by row."""
    return np.stack(np.meshgrid(*map(np.arange, cells)), -1).reshape(-1, 2) + 0.5


def _from_anchors(decoding: Decoding, anchors: Array) -> list[Candidates]:
    """An anchor is a centre and a size, as fractions of the image."""
    boxes, rows, scores = _candidates(decoding)
    if len(anchors) != boxes.rows:
        raise decoding.misfit(decoding.values[0], f"a row for each of {len(anchors)} anchors")
    if np.median(anchors) > 2:
        raise InputError(
            "the anchors are in pixels", "Divide them by the image's width and height."
        )
    offsets = _in_order(decoding, boxes.at(rows))
    chosen = _in_order(decoding, offsets.like(anchors).take(rows)) * np.tile(decoding.size, 2)
    of_centre, of_size = decoding.settings.variances or (1, 1)
    centres = offsets.cut(1, 0, 2) * of_centre * chosen.cut(1, 2, 4) + chosen.cut(1, 0, 2)
    sizes = (offsets.cut(1, 2, 4) * of_size).apply("Exp") * chosen.cut(1, 2, 4)
    return [Candidates(corners_of(centres, sizes), scores)]


def _in_order(decoding: Decoding, rows: Value) -> Value:
    return rows.take([1, 0, 3, 2], axis=1) if decoding.settings.order == "yx" else rows


def _candidates(decoding: Decoding) -> tuple[Head, Value, Value]:
    """All the boxes, the rows that may pass, and their scores."""
    network, settings = decoding.network, decoding.settings
    boxes_name, scores_name = decoding.named("boxes", "scores")
    boxes = network.table(boxes_name)
    scores = network.table(scores_name, lambda size: size == boxes.rows)
    first = int(bool(settings.background))
    if boxes.width < 4:
        raise decoding.misfit(boxes_name, "its boxes first, with four numbers for each")
    if scores.rows != boxes.rows or scores.width <= first:
        raise decoding.misfit(scores_name, f"scores for each of {boxes.rows} boxes")
    if not settings.activation:
        settings.activation = "none"
        is_squashed = {"Sigmoid", "Softmax"} & network.operators_in(scores_name)
        if not is_squashed and settings.decode != "corners":
            settings.activation = "softmax" if first and scores.width > 1 else "sigmoid"
    best, least = scores.columns(first, scores.width).best(), settings.min_score or 0
    odds = math.log(max(least, 1e-30) / (1 - least))
    if settings.activation == "softmax" and first:
        # No class is likelier than it would be against the background alone.
        passes = best - scores.columns(0, 1).best() > scores.bound(odds, is_difference=True)
    else:
        bounds = {"none": least, "sigmoid": odds, "softmax": -1e30}
        passes = best > scores.bound(bounds[settings.activation])
    rows = rows_where(passes)
    found = activated(scores.at(rows), settings.activation)
    return boxes.columns(0, 4), rows, found.cut(1, first, scores.width) if first else found
