"""Makes a label and probabilities of a classical model's raw scores, a row at a time.

These models take a few microseconds, and so does each call of a kernel. So it is all one.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import tirx

from deploykit.compiler.building.context import Context
from deploykit.compiler.building.values import Constant, Value
from deploykit.compiler.kernels.rows import each_row
from deploykit.compiler.tir import activations, dims, loops, scalars
from deploykit.compiler.tir.loops import load, sequence, store
from deploykit.compiler.tir.temporaries import without_lets
from deploykit.data.tensors import Array

# In the order of TreeEnsemble's codes.
TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
# SOFTMAX_ZERO leaves out a score that is no larger than this.
_NEGLIGIBLE = 1e-7

FillRow = Callable[[Sequence[Any], Any, Any], loops.Stmt]
"""Takes the operands' buffers, a row's number, and the array that is to hold its raw scores."""


@dataclass(frozen=True)
class Scoring:
    """What is done to each row's raw scores, in this order."""

    count: int
    unset: float | None = None
    """A raw score that stands for 0."""
    divisor: int = 1
    base: Array | None = None
    labels: Array | None = None
    """If given, the first result is that of the first best score."""
    threshold: float | None = None
    """If given, the label is instead the second where the last score is above this."""
    has_counts: bool = False
    """Whether a count for each class follows the scores. One of 0 rules that class out."""
    complement: float | None = None
    """If given, the one score is the second class's, and the first has this less that score."""
    transform: str = "NONE"
    """A lone score is left as it is by all but PROBIT."""
    dtype: str = "float32"

    @property
    def width(self) -> int:
        return self.count if self.complement is None else 2


def scoring_kernel(
    context: Context, name: str, operands: Sequence[Value], fill: FillRow, work: int, how: Scoring
) -> list[Value]:
    """The labels, if there are any, and the scores. Rows and type are the first operand's."""
    rows, dtype = operands[0].shape[0], operands[0].dtype
    tables: dict[str, Array] = {}
    if how.base is not None and how.base.any():
        tables["base"] = how.base.astype(dtype)
    if how.labels is not None and not np.array_equal(how.labels, np.arange(len(how.labels))):
        tables["labels"] = how.labels.astype(np.int64)

    def body(*buffers: Any) -> loops.Stmt:
        own = dict(zip(tables, buffers[len(operands) :], strict=False))

        def one_row(row: Any) -> loops.Stmt:
            declaration, raw = loops.scratch(2 * how.count if how.has_counts else how.width, dtype)
            parts = [declaration, fill(buffers, row, raw), _adjusted(raw, how, own.get("base"))]
            if how.labels is not None:
                parts.append(_labelled(raw, how, own.get("labels"), buffers[-2], row))
            if how.complement is not None:
                rest = scalars.subtract(tirx.const(how.complement, dtype), load(raw, 1))
                parts += [store(raw, [1], load(raw, 0)), store(raw, [0], rest)]

            def give(k: Any) -> loops.Stmt:
                return store(buffers[-1], [row, k], load(raw, k).astype(how.dtype))

            return sequence([*parts, _transformed(raw, how), loops.loop(how.width, give)])

        return without_lets(each_row(dims.plain(buffers[0].shape[0]), work + how.width, one_row))

    results = [([rows, how.width], how.dtype)]
    if how.labels is not None:
        results.insert(0, ([rows], "int64"))
    return context.emit.routine(name, body, [*operands, *map(Constant, tables.values())], results)


def scored(context: Context, scores: Value, how: Scoring) -> list[Value]:
    """For raw scores that another kernel has made."""

    def fill(buffers: Sequence[Any], row: Any, raw: Any) -> loops.Stmt:
        return loops.loop(how.count, lambda k: store(raw, [k], load(buffers[0], row, k)))

    if how.labels is None and how.complement is None and how.transform == "NONE":
        return [scores]
    return scoring_kernel(context, "scores", [scores], fill, how.count, how)


def _adjusted(raw: Any, how: Scoring, base: Any) -> loops.Stmt:
    def adjust(k: Any) -> loops.Stmt:
        score = load(raw, k)
        if how.unset is not None:
            is_unset = scalars.equal(score, scalars.number(how.unset, score))
            score = tirx.Select(is_unset, scalars.number(0, score), score)
        if how.divisor != 1:
            score = scalars.divide(score, scalars.number(how.divisor, score))
        return store(raw, [k], score if base is None else scalars.add(score, load(base, k)))

    return loops.loop(how.count, adjust)


def _labelled(raw: Any, how: Scoring, labels: Any, result: Any, row: Any) -> loops.Stmt:
    def give(number: Any) -> loops.Stmt:
        return store(result, [row], number if labels is None else load(labels, number))

    if how.threshold is not None:
        last = load(raw, how.count - 1)
        return give(scalars.less(scalars.number(how.threshold, last), last).astype("int64"))
    best = loops.Variable()

    def is_named(k: Any) -> Any:
        count = load(raw, how.count + k)
        return scalars.less(scalars.number(0, count), count)

    def compare(k: Any) -> loops.Stmt:
        wins = scalars.less(load(raw, best.value), load(raw, k))
        if how.has_counts:
            wins = tirx.And(is_named(k), tirx.Or(wins, scalars.logical_not(is_named(best.value))))
        return loops.when(wins, best.set(k))

    search = loops.loop(how.count, compare)
    return sequence([best.declaration, best.set(0), search, give(best.value)])


def _transformed(raw: Any, how: Scoring) -> loops.Stmt:
    def each(formula: Callable[[Any], Any]) -> loops.Stmt:
        return loops.loop(how.width, lambda k: store(raw, [k], formula(load(raw, k))))

    if how.transform == "PROBIT":
        return each(_probit)
    if how.transform == "NONE" or how.width == 1:
        return sequence([])
    if how.transform == "LOGISTIC":
        return each(activations.sigmoid)
    return _softmax(raw, how.width, skips_zeros=how.transform == "SOFTMAX_ZERO")


def _softmax(raw: Any, count: int, skips_zeros: bool) -> loops.Stmt:
    declaration, held = loops.scratch(2, str(raw.dtype))
    top, total = load(held, 0), load(held, 1)

    def exponentiate(k: Any) -> loops.Stmt:
        score = load(raw, k)
        power = store(raw, [k], tirx.exp(scalars.subtract(score, top)))
        counted = sequence([power, store(held, [1], total + score)])
        if not skips_zeros:
            return counted
        is_zero = scalars.less_or_equal(tirx.abs(score), scalars.number(_NEGLIGIBLE, score))
        return loops.when(
            is_zero, store(raw, [k], score * tirx.exp(scalars.negative(top))), counted
        )

    return sequence(
        [
            declaration,
            store(held, [0], load(raw, 0)),
            store(held, [1], scalars.number(0, total)),
            loops.loop(count, lambda k: store(held, [0], scalars.maximum(top, load(raw, k)))),
            loops.loop(count, exponentiate),
            loops.loop(count, lambda k: store(raw, [k], load(raw, k) / total)),
        ]
    )


def _probit(probability: Any) -> Any:
    """By Winitzki's formula for the inverse of erf, as in both ONNX Runtime and onnx.reference."""

    def number(value: float) -> Any:
        return scalars.number(value, probability)

    x = scalars.opaque(probability * number(2) - number(1))
    logarithm = tirx.log((number(1) - x) * (number(1) + x))
    middle = scalars.opaque(number(2 / (3.14159 * 0.147)) + logarithm * number(0.5))
    size = tirx.sqrt(tirx.sqrt(middle * middle - logarithm * number(1 / 0.147)) - middle)
    return size * tirx.Select(x < number(0), number(-math.sqrt(2)), number(math.sqrt(2)))
