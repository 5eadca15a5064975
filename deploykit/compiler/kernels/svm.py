"""The parts of a support vector machine that are no matmul."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import te, tirx

from deploykit.compiler.building.context import Context
from deploykit.compiler.building.emitter import View, define
from deploykit.compiler.building.values import Constant, Value
from deploykit.compiler.kernels.rows import each_row
from deploykit.compiler.tir import dims, loops, scalars
from deploykit.compiler.tir.loops import load, sequence, store
from deploykit.data.tensors import Array

_MOST_SWEEPS = 100
_TOLERANCE = 0.005


def squared_distances(context: Context, rows: Value, vectors: Array) -> Value:
    """[row, vector]. From differences, since |x|² - 2x·v + |v|² cancels where it matters most."""

    def definition(data: View, support: View) -> Any:
        feature = te.reduce_axis((dims.as_expr(0), dims.as_expr(support.shape[1])), "k")

        def element(row: Any, vector: Any) -> Any:
            difference = scalars.subtract(data(row, feature.var), support(vector, feature.var))
            return te.sum(difference * difference, [feature])

        return define([data.shape[0], support.shape[0]], element, "distances")

    return context.emit.kernel("distances", definition, rows, Constant(vectors))


def sums_by_class(
    context: Context, similarities: Value, coefficients: Array, counts: Sequence[int]
) -> Value:
    """[row, class, k]: over that class's `counts` vectors, the sum with row k of `coefficients`.

    It is in float64, as in libsvm, because a decision is the small difference of two such sums.
    """
    starts = np.cumsum([0, *counts]).astype(np.int32)
    shape = [similarities.shape[0], len(counts), len(coefficients)]

    def body(values: Any, factors: Any, bounds: Any, sums: Any) -> loops.Stmt:
        def one_sum(row: Any, label: Any, k: Any) -> loops.Stmt:
            declaration, total = loops.scratch(1, "float64")
            start, end = (load(bounds, label + i).astype("int64") for i in (0, 1))

            def add(i: Any) -> loops.Stmt:
                term = load(values, row, start + i) * load(factors, k, start + i)
                return store(total, [0], load(total, 0) + term.astype("float64"))

            return sequence(
                [
                    declaration,
                    store(total, [0], tirx.const(0, "float64")),
                    loops.loop(end - start, add),
                    store(sums, [row, label, k], load(total, 0)),
                ]
            )

        def one_row(row: Any) -> loops.Stmt:
            return loops.nest(shape[1:], lambda index: one_sum(row, *index))

        return each_row(dims.plain(values.shape[0]), coefficients.size, one_row)

    operands = [similarities, Constant(coefficients), Constant(starts)]
    return context.emit.routine("svm_sums", body, operands, [(shape, "float64")])[0]


def coupled_probabilities(context: Context, matrices: Value) -> Value:
    """[row, class]: the p that sums to 1 and minimises p·Qp, for each Q in `matrices`.

    This is the second method of Wu, Lin and Weng (2004). It stops early, so to give libsvm's
    answer it takes the same steps and the same tolerance.
    """
    count = matrices.shape[1]

    def number(value: float) -> Any:
        return tirx.const(value, "float32")

    def body(given: Any, result: Any) -> loops.Stmt:
        def one_row(row: Any) -> loops.Stmt:
            declarations, (gradient, objective, error, move) = zip(
                *(loops.scratch(size, "float32") for size in (count, 1, 1, 1)), strict=True
            )
            sweeps = loops.Variable()

            def q(i: Any, j: Any) -> Any:
                return load(given, row, i, j)

            def p(i: Any) -> Any:
                return load(result, row, i)

            def measure_gradient(i: Any) -> loops.Stmt:
                def add(j: Any) -> loops.Stmt:
                    return store(gradient, [i], load(gradient, i) + q(i, j) * p(j))

                total = load(objective, 0) + p(i) * load(gradient, i)
                start = store(gradient, [i], number(0))
                return sequence([start, loops.loop(count, add), store(objective, [0], total)])

            def measure_error(i: Any) -> loops.Stmt:
                distance = tirx.abs(load(gradient, i) - load(objective, 0))
                return store(error, [0], scalars.maximum(load(error, 0), distance))

            def improve(i: Any) -> loops.Stmt:
                step, value = load(move, 0), load(objective, 0)
                growth = number(1) + step
                moved = value + step * (step * q(i, i) + number(2) * load(gradient, i))

                def normalise(j: Any) -> loops.Stmt:
                    slope = (load(gradient, j) + step * q(i, j)) / growth
                    return sequence(
                        [store(gradient, [j], slope), store(result, [row, j], p(j) / growth)]
                    )

                return sequence(
                    [
                        store(move, [0], (value - load(gradient, i)) / q(i, i)),
                        store(result, [row, i], p(i) + step),
                        store(objective, [0], moved / growth / growth),
                        loops.loop(count, normalise),
                    ]
                )

            # NaN is not near, so it spreads to the result.
            is_near = scalars.less(load(error, 0), number(_TOLERANCE / count))
            sweep = sequence([loops.loop(count, improve), sweeps.set(sweeps.value + 1)])
            iterate = loops.as_long_as(
                sweeps.value < _MOST_SWEEPS,
                store(objective, [0], number(0)),
                store(error, [0], number(0)),
                loops.loop(count, measure_gradient),
                loops.loop(count, measure_error),
                loops.when(is_near, sweeps.set(_MOST_SWEEPS), sweep),
            )
            uniform = loops.loop(count, lambda i: store(result, [row, i], number(1 / count)))
            return sequence([*declarations, sweeps.declaration, sweeps.set(0), uniform, iterate])

        return each_row(dims.plain(given.shape[0]), 8 * count * count, one_row)

    return context.emit.routine(
        "svm_coupling", body, [matrices], [(matrices.shape[:2], "float32")]
    )[0]
