"""YOLOv5 and YOLOv8, and those that give the same table: a box and its scores for each anchor."""

import numpy as np

from deploykit.data.tensors import Array
from deploykit.errors import InputError
from deploykit.frontend.pipeline.decoders.decoding import Decoding
from deploykit.frontend.pipeline.decoders.detection import Candidates, corners_of
from deploykit.frontend.pipeline.heads import Head, rows_where
from deploykit.frontend.tflite.builder import Value

_STEP = 0.02
"""By which a quantized probability may stray beyond 0 and 1."""
_SUPPRESSING = {"NonMaxSuppression", "TopK", "NON_MAX_SUPPRESSION_V4", "TOPK_V2"}


def anchor_counts(size: tuple[int, int], each: int) -> list[int]:
    """Of the usual heads, the commonest first, with `each` anchors in a cell."""
    heads = (8, 16, 32), (16, 32), (8, 16, 32, 64), (4, 8, 16, 32)
    cells = {stride: -(-size[0] // stride) * -(-size[1] // stride) for stride in (4, 8, 16, 32, 64)}
    return [each * sum(cells[stride] for stride in strides) for strides in heads]


def yolov8(decoding: Decoding) -> list[Candidates]:
    name, table = _table(decoding, anchors_in_cell=1, first_class=4)
    scores = _class_scores(decoding, name, table, 4)
    rows = rows_where(scores.best() > scores.bound(decoding.settings.min_score or 0))
    return [Candidates(_corners(decoding, name, table, rows), scores.at(rows))]


def yolov5(decoding: Decoding) -> list[Candidates]:
    """A score is that of the class, times that of there being an object."""
    name, table = _table(decoding, anchors_in_cell=3, first_class=5)
    objects = table.columns(4, 5)
    rows = rows_where(objects.best() > objects.bound(decoding.settings.min_score or 0))
    scores = _class_scores(decoding, name, table, 5).at(rows) * objects.at(rows)
    return [Candidates(_corners(decoding, name, table, rows), scores)]


def _table(decoding: Decoding, anchors_in_cell: int, first_class: int) -> tuple[str, Head]:
    (name,) = decoding.named("one table")
    sizes = decoding.network.spec(name).shape[-2:]
    usual = anchor_counts(decoding.size, anchors_in_cell)
    # A small image may have fewer anchors than the model has classes.
    rows = usual[0] if usual[0] in sizes else max(map(int, sizes), default=0)
    table = decoding.network.table(name, lambda size: size == rows)
    least = first_class + (decoding.settings.class_count or 1)
    if table.width < least:
        raise decoding.misfit(name, f"at least {least} numbers for each anchor")
    # Each family's table would pass for the other's, with boxes that are plausible and wrong.
    if rows not in usual and rows in anchor_counts(decoding.size, 3 // anchors_in_cell):
        if anchors_in_cell == 1:
            raise decoding.misfit(name, "one anchor in each cell. With three, it is yolov5")
        if table.row_axis == 1:
            raise decoding.misfit(name, "three anchors in each cell. With one, it is yolov8")
    if _SUPPRESSING & decoding.network.operators_in(name):
        hint = "Export it without suppression, or name the table before that among the 'outputs'."
        raise InputError(f"'{name}' holds boxes that the model has chosen already", hint)
    if not decoding.settings.units:
        sample = decoding.sample(name, table)
        decoding.settings.units = decoding.units_of(sample[:, :2])
        stop = first_class + (decoding.settings.class_count or table.width)
        _check_are_scores(decoding, name, sample[:, 4:stop])
    return name, table


def _class_scores(decoding: Decoding, name: str, table: Head, first: int) -> Head:
    """Any columns after them are for masks or key points."""
    count = decoding.settings.class_count or table.width - first
    return decoding.network.columns(name, table, first, first + count)


def _corners(decoding: Decoding, name: str, table: Head, rows: Value) -> Value:
    found = decoding.network.columns(name, table, 0, 4).at(rows)
    if decoding.settings.units == "fractions":
        found = found * np.tile(decoding.size, 2)
    return corners_of(found.cut(1, 0, 2), found.cut(1, 2, 4))


def _check_are_scores(decoding: Decoding, name: str, columns: Array) -> None:
    if columns.min() < -_STEP or columns.max() > 1 + _STEP:
        raise InputError(
            f"the scores in '{name}' run from {columns.min():.3g} to {columns.max():.3g}, and "
            f"{decoding.settings.decode}'s are probabilities",
            "If its last columns are for masks or key points, give 'class_count'.",
        )
