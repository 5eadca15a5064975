"""Recipes for reductions, selections and normalisations."""

import numpy as np

from differential.builder import FLOATS
from differential.graph import MICROSOFT
from differential.oracle import Kind, Rejected
from differential.recipes import has_nan, is_finite, recipe

RANKED = range(1, 5)
IMAGES = range(3, 6)


@recipe(Kind.SUMS, "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMean ReduceSum")
@recipe(Kind.SUMS, "ReduceProd ReduceSumSquare")
@recipe(Kind.MOVES, "ReduceMax ReduceMin")
def reduce(g, op):
    x = g.data(op, types=FLOATS if "Log" in op else None)
    axes = g.pick(None, g.axes(x.rank), g.axes(x.rank)) or None
    if op == "ReduceProd" and np.prod([x.shape[axis] for axis in axes or range(x.rank)]) > 3:
        x, axes = g.fresh((g.size(), 3), x.dtype), [1]
    options = {"keepdims": g.flag(), "noop_with_empty_axes": g.flag()}
    # Whether ONNX Runtime keeps a NaN or an infinity depends on where it stands.
    options["disputed"] = not is_finite(x)
    g.add_with_list(op, x, "axes", axes, share_stored=1, **options)


@recipe(Kind.SUMS, "GlobalAveragePool GlobalLpPool")
@recipe(Kind.MOVES, "GlobalMaxPool")
def global_pool(g, op):
    x = g.data(op, IMAGES)
    g.add(op, x, p=g.integer(1, 3), disputed=not is_finite(x))


@recipe(Kind.JUMPS, "ArgMax ArgMin Hardmax")
def place_of_extreme(g, op):
    x = g.data(op, RANKED)
    if has_nan(x) and (op == "Hardmax" or g.opset >= 12):
        raise Rejected("ONNX does not say where NaN ranks")
    options = {"axis": g.axis(x.rank), "keepdims": g.flag(), "select_last_index": g.flag()}
    g.add(op, x, disputed=has_nan(x), **options)


@recipe(Kind.JUMPS, "TopK")
def top_k(g, op):
    x = g.data(op, RANKED)
    axis = g.axis(x.rank)
    k = g.integer(min(1, x.shape[axis]), x.shape[axis])
    if has_nan(x):
        raise Rejected("ONNX does not say where NaN ranks")
    options = {"axis": axis, "largest": g.flag(), "outputs": 2}
    g.add_with_list(op, x, "k", k if g.opset < 10 else [k], **options)


@recipe(Kind.JUMPS, "NonMaxSuppression")
def non_max_suppression(g, op):
    batch, classes, count = g.integer(1, 2), g.integer(1, 3), g.size()
    boxes = g.given(g.random.integers(0, 8, (batch, count, 4)).astype(np.float32))
    scores = g.given(g.random.integers(0, 6, (batch, classes, count)).astype(np.float32))
    limits = [g.setting([g.pick(0, 2, 100)]), g.setting([g.pick(0, 0.27, 1)], "float32")]
    limits.append(g.setting([g.pick(0, 2)], "float32"))
    g.add(op, boxes, scores, *limits[: g.integer(1, 3)], center_point_box=g.flag())


@recipe(Kind.SUMS, "LogSoftmax LpNormalization Softmax")
def along_axis(g, op):
    x = g.data(op, RANKED)
    if x.dtype == "float64" and has_nan(x):
        raise Rejected("ONNX Runtime gives a positive LogSoftmax")
    if (op, x.dtype) == ("LogSoftmax", "float64") and np.isposinf(x.array).any():
        raise Rejected("ONNX Runtime loses the NaN of inf - inf, which it keeps in float32")
    g.add(op, x, axis=g.axis(x.rank), p=g.integer(1, 2))


@recipe(Kind.SUMS, "CumProd CumSum")
def cumulative(g, op):
    x = g.data(op, RANKED)
    axis = g.axis(x.rank)
    if op == "CumProd" and x.shape[axis] > 3:
        raise Rejected
    g.add(op, x, g.setting(axis, g.pick("int32", "int64"), 1), exclusive=g.flag(), reverse=g.flag())


def epsilon(g):
    return g.pick(None, 1e-3, 1e-7)


@recipe(Kind.SUMS, "BatchNormalization")
def batch_normalization(g, op):
    x = g.data(op, range(2, 5))
    scale, shift, mean = (g.fresh(x.shape[1:2], x.dtype) for _ in range(3))
    variance = g.given(g.random.uniform(0, 2, x.shape[1]).astype(x.dtype))
    g.add(op, x, scale, shift, mean, variance, epsilon=epsilon(g))


@recipe(Kind.SUMS, "GroupNormalization InstanceNormalization")
def channel_normalization(g, op):
    x = g.data(op, IMAGES)
    if op == "GroupNormalization" and x.dtype == "float64":
        raise Rejected("ONNX Runtime computes it in float32")
    groups = g.pick(*(n for n in range(1, x.shape[1] + 1) if x.shape[1] % n == 0))
    count = groups if op == "GroupNormalization" and g.opset < 21 else x.shape[1]
    terms = (g.fresh([count], x.dtype) for _ in range(2))
    g.add(op, x, *terms, num_groups=groups, epsilon=epsilon(g))


@recipe(Kind.SUMS, "LayerNormalization RMSNormalization")
def layer_normalization(g, op):
    x = g.data(op, RANKED)
    axis, count = g.axis(x.rank), g.integer(1, 2) if op == "LayerNormalization" else 1
    terms = (g.fresh(x.shape[axis:], x.dtype) for _ in range(count))
    outputs = g.pick(1, 3) if op == "LayerNormalization" and x.dtype == "float32" else 1
    g.add(op, x, *terms, axis=axis, epsilon=epsilon(g), outputs=outputs)


@recipe(Kind.SUMS, "MeanVarianceNormalization")
def mean_variance_normalization(g, op):
    x = g.data(op, [4])
    axes = g.pick([0, 2, 3], [2, 3], [1, 2, 3])
    if not (x.array.astype(np.float64).std(tuple(axes)) > 0.01).all():
        raise Rejected("ONNX adds 1e-9 to the deviation, and ONNX Runtime does not")
    g.add(op, x, axes=axes)


@recipe(Kind.SUMS, "LRN")
def local_response_normalization(g, op):
    numbers = {"alpha": g.pick(None, 0.1), "beta": g.pick(None, 0.5), "bias": g.pick(None, 2.0)}
    # ONNX Runtime keeps a running sum, which a NaN or a large value never leaves.
    x = g.plain(g.shape(4), g.pick(*g.types(op)))
    g.add(op, x, size=g.pick(1, 3, 5), **numbers)


@recipe(Kind.SUMS, "NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
def loss(g, op):
    x = g.data(op, range(2, 5))
    targets = g.given(g.random.integers(0, x.shape[1], (x.shape[0], *x.shape[2:])))
    weights = g.given(g.random.uniform(0.5, 2, x.shape[1]).astype(x.dtype)) if g.chance() else None
    options = {"reduction": g.pick("none", "sum", "mean"), "ignore_index": g.pick(None, 0)}
    g.add(op, x, targets, weights, **options)


@recipe(Kind.SUMS, "BiasGelu FastGelu SkipLayerNormalization")
def fused_by_onnx_runtime(g, op):
    # ONNX Runtime takes the variance in one pass, so the data must be tame.
    x = g.plain((*g.shape(2), g.integer(8, 40)), g.pick("float32", "float16"))
    vectors = [g.plain(x.shape[-1:], x.dtype) for _ in range(3)]
    operands = vectors[:1]
    if op == "SkipLayerNormalization":
        operands = [g.plain(x.shape, x.dtype), *vectors[: g.integer(1, 3)]]
    g.add(op, x, *operands, domain=MICROSOFT)


@recipe(Kind.SUMS, "EmbedLayerNormalization")
def embed_layer_normalization(g, op):
    shape, width = (g.integer(1, 3), g.integer(1, 7)), g.pick(4, 9)
    tokens, segments = (g.given(g.random.integers(0, n, shape, np.int32)) for n in (5, 2))
    tables = [g.plain((rows, width)) for rows in (5, 8, 2)]
    mask = g.given((np.arange(shape[1]) < g.integer(1, 7)) * np.ones(shape, np.int32))
    vectors = [g.fresh([width], "float32") for _ in range(2)]
    g.add(op, tokens, segments, *tables, *vectors, g.pick(None, mask), outputs=2, domain=MICROSOFT)
