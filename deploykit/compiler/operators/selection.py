"""Operators that choose elements by their values, so that a result's size may depend on the data.

Each fills a result of the largest possible size and counts, and the result is then cut to length.
"""

from typing import Any

from tvm import tirx

from deploykit.compiler.building.checks import sizes_from
from deploykit.compiler.building.context import Context, Converter, Node, cast, reshaped
from deploykit.compiler.building.tensor import Tensor
from deploykit.compiler.building.values import Value
from deploykit.compiler.operators.slicing import sliced
from deploykit.compiler.tir import dims, loops, scalars
from deploykit.compiler.tir.heap import Heap
from deploykit.compiler.tir.loops import Variable, load, sequence, store, when
from deploykit.errors import Unsupported

COUNT = ([1], "int64")


def first_rows(context: Context, data: Value, count: Value) -> Value:
    shape = [*context.emit.sizes_from(count, data.shape[:1]), *data.shape[1:]]
    return sliced(context, data, [0] * len(shape), [1] * len(shape), shape)


def clear_unused(rows: Any, count: Any) -> loops.Stmt:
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
        return sequence([store(count, [0], dims.as_expr(0)), search, clear_unused(places, count)])

    most = [dims.product(flags.shape), len(flags.shape)], "int64"
    return first_rows(context, *context.emit.routine("nonzero", body, [flags], [most, COUNT]))


def _non_zero(context: Context, node: Node) -> Value:
    return context.apply("Transpose", _true_places(context, node[0]), perm=[1, 0])


def _compress(context: Context, node: Node) -> Value:
    data = node[0] if "axis" in node.attributes else reshaped(context, node[0], [-1])
    axis, flags = node.axis(0, len(data.shape)), Tensor(context, node[1]).reshape(-1)
    # ONNX Runtime ignores the part of a condition that is past the data.
    length = dims.smaller(flags.shape[0], data.shape[axis])
    places = _true_places(context, flags.cut(0, 0, length).value)
    return context.apply("Gather", data, reshaped(context, places, places.shape[:1]), axis=axis)


def _top_k(context: Context, node: Node) -> list[Value]:
    data, rank = node[0], len(node[0].shape)
    axis, largest = node.axis(-1, rank), node.attributes.get("largest", 1)
    (k,) = sizes_from(context, "TopK", node[1], [data.shape[axis]])
    if dims.provably(k > data.shape[axis]):
        raise Unsupported(f"it takes {k} of {data.shape[axis]} elements")

    def body(source: Any, heap: Any) -> loops.Stmt:
        """A heap of the best so far, with the worst of them on top."""
        length, count = source.shape[axis], heap.shape[axis]
        held = Variable()

        def line(outer: list[Any]) -> loops.Stmt:
            def at(i: Any) -> list[Any]:
                return [*outer[:axis], i, *outer[axis:]]

            def beats(i: Any, j: Any) -> Any:
                a, b = (scalars.sort_key(load(source, *at(p)), nan_is_largest=True) for p in (i, j))
                return tirx.any(a > b if largest else a < b, tirx.all(tirx.EQ(a, b), i < j))

            def entry(slot: Any) -> Any:
                return load(heap, *at(slot))

            sink = Heap(entry, lambda upper, lower: beats(lower, upper)).sink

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
        return sequence([held.declaration, fits, lines])

    shape = (*data.shape[:axis], k, *data.shape[axis + 1 :])
    (indices,) = context.emit.routine("top_k", body, [data], [(shape, "int64")])
    return [context.apply("GatherElements", data, indices, axis=axis), indices]


CONVERTERS: dict[str, Converter] = {
    "Compress": _compress,
    "NonZero": _non_zero,
}
FLOAT32_CONVERTERS: dict[str, Converter] = {"TopK": _top_k}
