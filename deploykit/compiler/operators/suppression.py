"""NonMaxSuppression.

Candidates leave a heap best first, and each is tested against those chosen before it. So with a low
threshold, most boxes are never tested at all.
"""

import functools
from typing import Any

from tvm import tirx

from deploykit.compiler.building.context import Context, Converter, Node, reshaped
from deploykit.compiler.building.values import Constant, Value, scalar
from deploykit.compiler.operators.selection import COUNT, clear_unused, first_rows
from deploykit.compiler.tir import dims, loops, scalars
from deploykit.compiler.tir.heap import Heap
from deploykit.compiler.tir.loops import Variable, load, sequence, store, when

_BOX_BITS = 31
_LAST_BOX = 2**_BOX_BITS - 1


def _non_max_suppression(context: Context, node: Node) -> Value:
    (batches, classes, boxes), centred = node[1].shape, node.attributes.get("center_point_box")
    defaults = scalar(0, "int64"), scalar(0, "float32"), scalar(0, "float32")
    limits = [reshaped(context, node.optional(i) or d, [1]) for i, d in enumerate(defaults, 2)]
    most = boxes
    if isinstance(limits[0], Constant):
        most = dims.smaller(boxes, max(1, min(int(limits[0].array.item()), 2**31 - 1)))

    def body(corners: Any, scores: Any, *buffers: Any) -> loops.Stmt:
        wanted, overlap, least = (load(buffer, 0) for buffer in buffers[:3])
        chosen, count = buffers[3:]
        declaration, candidates = loops.scratch(dims.plain(scores.shape[2]), "int64")
        heap = Heap(functools.partial(load, candidates), tirx.GT)
        left, first, best, rival = variables = [Variable() for _ in range(4)]
        total = load(count, 0)

        def one_class(index: list[Any]) -> loops.Stmt:
            def admit(box: Any) -> loops.Stmt:
                score = load(scores, *index, box)
                add = [store(candidates, [left.value], _rank(score, box)), left.set(left.value + 1)]
                return when(score > least if node.optional(4) else tirx.const(True), sequence(add))

            def arrange(step: Any) -> loops.Stmt:
                slot = (left.value >> 1) - 1 - step
                return heap.sink(load(candidates, slot), slot, left.value)

            pair = best.value, load(chosen, rival.value, 2)
            own, other = (_spans(corners, index[0], box, bool(centred)) for box in pair)
            # It ends past the last rival if one of them suppresses the box.
            test = when(
                _overlaps(own, other, overlap), rival.set(total + 1), rival.set(rival.value + 1)
            )
            row = [store(chosen, [total, k], i) for k, i in enumerate([*index, best.value])]
            take = loops.as_long_as(
                tirx.all(left.value > 0, total - first.value < wanted),
                best.set(_box_of(load(candidates, 0))),
                left.set(left.value - 1),
                heap.sink(load(candidates, left.value), 0, left.value),
                rival.set(first.value),
                loops.as_long_as(rival.value < total, test),
                when(tirx.EQ(rival.value, total), sequence([*row, store(count, [0], total + 1)])),
            )
            admitted = loops.loop(scores.shape[2], admit)
            arranged = loops.loop(left.value >> 1, arrange)
            return sequence([left.set(0), first.set(total), admitted, arranged, take])

        start = [
            declaration,
            *(v.declaration for v in variables),
            store(count, [0], dims.as_expr(0)),
        ]
        search = loops.nest(list(scores.shape)[:2], one_class)
        return sequence([*start, search, clear_unused(chosen, count)])

    operands = [context.emit.assume_shape(node[0], (batches, boxes, 4)), node[1], *limits]
    rows = [dims.product([batches, classes, most]), 3], "int64"
    return first_rows(context, *context.emit.routine("nms", body, operands, [rows, COUNT]))


def _rank(score: Any, box: Any) -> Any:
    """One number that orders boxes by their scores, and of equal ones puts the earlier first."""
    key = scalars.sort_key(score, nan_is_largest=False).astype("int64")
    return scalars.opaque(key * dims.as_expr(2**_BOX_BITS) + (dims.as_expr(_LAST_BOX) - box))


def _box_of(rank: Any) -> Any:
    return dims.as_expr(_LAST_BOX) - (rank & dims.as_expr(_LAST_BOX))


def _spans(corners: Any, batch: Any, box: Any, centred: bool) -> list[tuple[Any, Any]]:
    pairs = [(load(corners, batch, box, i), load(corners, batch, box, i + 2)) for i in (0, 1)]
    if centred:
        return [(middle - size / 2.0, middle + size / 2.0) for middle, size in pairs]
    return [(tirx.min(*pair), tirx.max(*pair)) for pair in pairs]


def _overlaps(first: list[tuple[Any, Any]], second: list[tuple[Any, Any]], threshold: Any) -> Any:
    sides = [
        tirx.min(a[1], b[1]) - tirx.max(a[0], b[0]) for a, b in zip(first, second, strict=True)
    ]
    areas = [(box[0][1] - box[0][0]) * (box[1][1] - box[1][0]) for box in (first, second)]
    common = sides[0] * sides[1]
    return tirx.all(*(s > 0.0 for s in sides), common / (areas[0] + areas[1] - common) > threshold)


CONVERTERS: dict[str, Converter] = {"NonMaxSuppression": _non_max_suppression}
