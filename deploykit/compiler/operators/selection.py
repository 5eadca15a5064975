"""Operators that choose elements by their values, so that a result's size may depend on the data.

Each fills a result of the largest possible size and counts, and the result is then cut to length.
"""

import functools
from typing import Any

from tvm import tirx

from deploykit.compiler.building.checks import sizes_from
from deploykit.compiler.building.context import Context, Converter, Node, cast, reshaped
from deploykit.compiler.building.tensor import Tensor
from deploykit.compiler.building.values import Constant, Value, scalar
from deploykit.compiler.operators.slicing import sliced
from deploykit.compiler.tir import dims, loops, scalars
from deploykit.compiler.tir.loops import Variable, load, sequence, store, when
from deploykit.errors import Unsupported

_COUNT = ([1], "int64")


def first_rows(context: Context, data: Value, count: Value) -> Value:
    shape = [*context.emit.sizes_from(count, data.shape[:1]), *data.shape[1:]]
    return sliced(context, data, [0] * len(shape), [1] * len(shape), shape)


def _clear_unused(rows: Any, count: Any) -> loops.Stmt:
    """Kernels' results are compared whole, so none may hold what its memory held before."""
    used = load(count, 0)
    return loops.nest(
        [rows.shape[0] - used, rows.shape[1]],
        lambda index: store(rows, [used + index[0], index[1]], dims.as_expr(0)),
    )


def _true_places(context: Context, data: Value) -> Value:
    """[count, rank]"""
    flags = cast(context, data if data.shape else reshaped(context, data, [1]), "bool")

    def body(source: Any, places: Any, count: Any) -> loops.Stmt:
        def visit(index: list[Any]) -> loops.Stmt:
            row = [store(places, [load(count, 0), axis], i) for axis, i in enumerate(index)]
            return when(
                load(source, *index), sequence([*row, store(count, [0], load(count, 0) + 1)])
            )

        search = loops.nest(list(source.shape), visit)
        return sequence([store(count, [0], dims.as_expr(0)), search, _clear_unused(places, count)])

    most = [dims.product(flags.shape), len(flags.shape)], "int64"
    return first_rows(context, *context.emit.routine("nonzero", body, [flags], [most, _COUNT]))


def _non_zero(context: Context, node: Node) -> Value:
    return context.apply("Transpose", _true_places(context, node[0]), perm=[1, 0])


def _compress(context: Context, node: Node) -> Value:
    data = node[0] if "axis" in node.attributes else reshaped(context, node[0], [-1])
    axis, flags = node.axis(0, len(data.shape)), Tensor(context, node[1]).reshape(-1)
    # ONNX Runtime ignores the part of a condition that is past the data.
    length = dims.smaller(flags.shape[0], data.shape[axis])
    places = _true_places(context, flags.cut(0, 0, length).value)
    return context.apply("Gather", data, reshaped(context, places, places.shape[:1]), axis=axis)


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
        left, kept, taken, best = variables = [Variable() for _ in range(4)]

        def keep_if(test: Any, box: Any) -> loops.Stmt:
            return when(
                test, sequence([store(candidates, [kept.value], box), kept.set(kept.value + 1)])
            )

        def one_class(index: list[Any]) -> loops.Stmt:
            score = functools.partial(load, scores, *index)

            def admit(box: Any) -> loops.Stmt:
                return keep_if(score(box) > least if node.optional(4) else tirx.const(True), box)

            def compare(i: Any) -> loops.Stmt:
                return when(
                    score(load(candidates, i)) > score(best.value), best.set(load(candidates, i))
                )

            def survive(i: Any) -> loops.Stmt:
                box = load(candidates, i)
                first, second = (
                    _spans(corners, index[0], b, bool(centred)) for b in (box, best.value)
                )
                return keep_if(
                    tirx.all(tirx.NE(box, best.value), tirx.Not(_overlaps(first, second, overlap))),
                    box,
                )

            take = loops.as_long_as(
                tirx.all(kept.value > 0, taken.value < wanted),
                left.set(kept.value),
                best.set(load(candidates, 0)),
                loops.loop(left.value, compare),
                *(
                    store(chosen, [load(count, 0), k], i)
                    for k, i in enumerate([*index, best.value])
                ),
                store(count, [0], load(count, 0) + 1),
                taken.set(taken.value + 1),
                kept.set(0),
                loops.loop(left.value, survive),
            )
            return sequence([kept.set(0), taken.set(0), loops.loop(scores.shape[2], admit), take])

        start = [
            declaration,
            *(v.declaration for v in variables),
            store(count, [0], dims.as_expr(0)),
        ]
        search = loops.nest(list(scores.shape)[:2], one_class)
        return sequence([*start, search, _clear_unused(chosen, count)])

    operands = [context.emit.assume_shape(node[0], (batches, boxes, 4)), node[1], *limits]
    rows = [dims.product([batches, classes, most]), 3], "int64"
    return first_rows(context, *context.emit.routine("nms", body, operands, [rows, _COUNT]))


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


def _top_k(context: Context, node: Node) -> list[Value]:
    data, rank = node[0], len(node[0].shape)
    axis, largest = node.axis(-1, rank), node.attributes.get("largest", 1)
    (k,) = sizes_from(context, "TopK", node[1], [data.shape[axis]])
    if dims.provably(k > data.shape[axis]):
        raise Unsupported(f"it takes {k} of {data.shape[axis]} elements")

    def body(source: Any, heap: Any) -> loops.Stmt:
        """A heap of the best so far, with the worst of them on top."""
        length, count = source.shape[axis], heap.shape[axis]
        parent, child, held = variables = [Variable() for _ in range(3)]

        def line(outer: list[Any]) -> loops.Stmt:
            def at(i: Any) -> list[Any]:
                return [*outer[:axis], i, *outer[axis:]]

            def beats(i: Any, j: Any) -> Any:
                a, b = (scalars.sort_key(load(source, *at(p)), nan_is_largest=True) for p in (i, j))
                return tirx.any(a > b if largest else a < b, tirx.all(tirx.EQ(a, b), i < j))

            def entry(slot: Any) -> Any:
                return load(heap, *at(slot))

            def sink(item: Any, slot: Any, size: Any) -> loops.Stmt:
                worse = when(
                    beats(entry(child.value), entry(child.value + 1)), child.set(child.value + 1)
                )
                rise = [store(heap, at(parent.value), entry(child.value)), parent.set(child.value)]
                descend = loops.as_long_as(
                    child.value < size,
                    when(child.value + 1 < size, worse),
                    when(
                        beats(held.value, entry(child.value)),
                        sequence([*rise, child.set(2 * parent.value + 1)]),
                        child.set(size),
                    ),
                )
                start = [held.set(item), parent.set(slot), child.set(2 * slot + 1)]
                return sequence([*start, descend, store(heap, at(parent.value), held.value)])

            def offer(i: Any) -> loops.Stmt:
                return when(beats(count + i, entry(0)), sink(count + i, 0, count))

            def retire(i: Any) -> loops.Stmt:
                last = count - 1 - i
                swap = [held.set(entry(last)), store(heap, at(last), entry(0))]
                return sequence([*swap, sink(held.value, 0, last)])

            return sequence(
                [
                    loops.loop(count, lambda i: sink(count - 1 - i, count - 1 - i, count)),
                    loops.loop(length - count, offer),
                    loops.loop(count - 1, retire),
                ]
            )

        fits = loops.require(count <= length, "ValueError", "TopK's k is larger than its axis")
        others = [size for a, size in enumerate(source.shape) if a != axis]
        lines = when(count > 0, loops.nest(others, line))
        return sequence([*(v.declaration for v in variables), fits, lines])

    shape = (*data.shape[:axis], k, *data.shape[axis + 1 :])
    (indices,) = context.emit.routine("top_k", body, [data], [(shape, "int64")])
    return [context.apply("GatherElements", data, indices, axis=axis), indices]


CONVERTERS: dict[str, Converter] = {
    "Compress": _compress,
    "NonMaxSuppression": _non_max_suppression,
    "NonZero": _non_zero,
}
FLOAT32_CONVERTERS: dict[str, Converter] = {"TopK": _top_k}
