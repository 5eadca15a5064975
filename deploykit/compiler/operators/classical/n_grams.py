"""TfIdfVectorizer over token numbers. Each n-gram is looked up in a sorted table of them."""

from typing import Any

import numpy as np
from tvm import tirx

from deploykit.compiler.building.context import Context, Converter, Node
from deploykit.compiler.building.tensor import Tensor
from deploykit.compiler.building.values import Constant, Value
from deploykit.compiler.operators.classical.features import feature_rows
from deploykit.compiler.tir import dims, loops, scalars
from deploykit.compiler.tir.loops import Variable, load, sequence, store, when
from deploykit.data.tensors import Array
from deploykit.errors import Unsupported
from deploykit.frontend.ml_attributes import numbers, sized

_MOST_COLUMNS = 2**24


def _tables(node: Node, columns: Array) -> list[Array]:
    """For each length that counts: sorted rows of an n-gram's tokens, and then its column."""
    pool = numbers(node.attributes, "pool_int64s", dtype="int64")
    starts = numbers(node.attributes, "ngram_counts", dtype="int64").tolist()
    if not len(pool):
        raise Unsupported("it has no n-grams of numbers")
    lengths = range(node.attributes["min_gram_length"], node.attributes["max_gram_length"] + 1)
    tables, seen = [], 0
    for length, (start, end) in enumerate(zip(starts, [*starts[1:], len(pool)], strict=True), 1):
        count, rest = divmod(end - start, length)
        if rest or not 0 <= start <= end <= len(pool) or seen + count > len(columns):
            raise Unsupported("its 'ngram_counts' and 'ngram_indexes' do not suit its pool")
        if count and length in lengths:
            rows = np.column_stack([pool[start:end].reshape(count, length), columns[seen:][:count]])
            tables.append(np.unique(rows, axis=0))
        seen += count
    return tables


def _count_matches(tokens: Any, table: Any, counts: Any, most_skipped: int) -> loops.Stmt:
    count, length = int(table.shape[0]), int(table.shape[1]) - 1
    low, high = Variable(), Variable()

    def look_up(row: Any, start: Any, stride: Any) -> loops.Stmt:
        gram = [load(tokens, row, start + k * stride) for k in range(length)]
        middle = tirx.shift_right(low.value + high.value, dims.as_expr(1))
        is_before = tirx.const(False)
        for k in reversed(range(length)):
            entry = load(table, middle, k)
            tied = tirx.And(scalars.equal(entry, gram[k]), is_before)
            is_before = tirx.Or(scalars.less(entry, gram[k]), tied)
        halve = when(is_before, low.set(middle + 1), high.set(middle))
        matches = [scalars.equal(load(table, low.value, k), gram[k]) for k in range(length)]
        column = load(table, low.value, length)
        add = store(counts, [row, column], load(counts, row, column) + tirx.const(1, "float32"))
        search = loops.as_long_as(low.value < high.value, halve)
        return sequence([low.set(0), high.set(count - 1), search, when(tirx.all(*matches), add)])

    def at_stride(index: list[Any]) -> loops.Stmt:
        row, stride = index[0], index[1] + 1
        starts = tokens.shape[1] - (length - 1) * stride
        return loops.loop(starts, lambda start: look_up(row, start, stride))

    # A single token has nothing to skip.
    strides = dims.smaller(most_skipped + 1, dims.plain(tokens.shape[1])) if length > 1 else 1
    whole = loops.nest([tokens.shape[0], strides], at_stride)
    return sequence([low.declaration, high.declaration, whole])


def _tf_idf(context: Context, node: Node) -> Value:
    columns = numbers(node.attributes, "ngram_indexes", dtype="int64")
    if not len(columns) or columns.min() < 0 or columns.max() >= _MOST_COLUMNS:
        raise Unsupported(f"its 'ngram_indexes' must be from 0 to {_MOST_COLUMNS - 1:,}")
    rows, width = feature_rows(context, node, "int64"), int(columns.max()) + 1
    most_skipped = node.attributes["max_skip_count"]

    def body(tokens: Any, *others: Any) -> loops.Stmt:
        *tables, result = others
        zero = tirx.const(0, "float32")
        clear = loops.nest(list(result.shape), lambda index: store(result, index, zero))
        return sequence([clear, *(_count_matches(tokens, t, result, most_skipped) for t in tables)])

    operands = [rows.value, *map(Constant, _tables(node, columns))]
    (found,) = context.emit.routine(
        "n_grams", body, operands, [([rows.shape[0], width], "float32")]
    )
    counts, mode = Tensor(context, found), node.choice("mode", "TF", "IDF", "TFIDF")
    if mode == "IDF":
        counts = counts.apply("Min", 1)
    if mode != "TF" and node.attributes.get("weights"):
        if len(np.unique(columns)) < len(columns):
            raise Unsupported("it has weights, and two of its n-grams share a column")
        weights = np.zeros(width, np.float32)
        weights[columns] = sized(node.attributes, len(columns), "weights")
        # With a negative weight, the product alone would be -0.
        counts = (counts * Constant(weights)).replaced(counts.equals(0), 0)
    return counts.reshape(*node[0].shape[:-1], width).value


CONVERTERS: dict[str, Converter] = {"TfIdfVectorizer": _tf_idf}
