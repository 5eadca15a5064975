"""Each schedule against ONNX Runtime, over seeded random geometry, on the host and on armeb."""

import numpy as np
from helpers import assert_computes, assert_matches, model_of, normal
from hypothesis import assume, given, settings
from hypothesis import strategies as st

few = settings(max_examples=12)
channels = st.sampled_from([1, 2, 3, 5, 8, 16, 17, 24, 33, 70])


def ints(data, count, low, high):
    return [data.draw(st.integers(low, high)) for _ in range(count)]


def window(data, rank, pooling=False):
    kernel, strides = ints(data, rank, 1, 4), ints(data, rank, 1, 3)
    dilations = ints(data, rank, 1, 2)
    pads = [data.draw(st.integers(0, k - 1 if pooling else 2)) for k in kernel * 2]
    sizes = [
        (k - 1) * d + 1 + extra
        for k, d, extra in zip(kernel, dilations, ints(data, rank, 0, 12), strict=True)
    ]
    options = f"kernel_shape={kernel}, strides={strides}, dilations={dilations}, pads={pads}"
    return kernel, sizes, options


def some_symbolic(data, axes):
    chosen = data.draw(st.sampled_from([[], [], axes[:1], axes]))
    return [("x", axis, f"n{axis}") for axis in chosen]


@few
@given(st.data(), st.integers(1, 2), channels, channels, st.sampled_from([1, 1, 2, 3]))
def test_convolution(profile, data, rank, depth, filters, groups):
    kernel, sizes, options = window(data, rank)
    assert_computes(
        profile,
        f"c = Conv<{options}, group={groups}>(x, w, b) y = Relu(c)",
        {"x": normal(*ints(data, 1, 1, 2), depth * groups, *sizes)},
        symbolic=some_symbolic(data, [0, 2]),
        w=normal(filters * groups, depth, *kernel),
        b=normal(filters * groups),
    )


@few
@given(st.data(), st.integers(1, 2), channels, st.sampled_from([1, 1, 2]))
def test_depthwise_convolution(profile, data, rank, groups, multiplier):
    kernel, sizes, options = window(data, rank)
    assert_computes(
        profile,
        f"y = Conv<{options}, group={groups}>(x, w)",
        {"x": normal(*ints(data, 1, 1, 2), groups, *sizes)},
        symbolic=some_symbolic(data, [0, 2]),
        w=normal(groups * multiplier, 1, *kernel),
    )


@few
@given(st.data(), st.integers(1, 2), channels, channels, st.integers(1, 2))
def test_transposed_convolution(profile, data, rank, depth, filters, groups):
    kernel, sizes, options = window(data, rank, pooling=True)
    assert_computes(
        profile,
        f"y = ConvTranspose<{options}, group={groups}>(x, w, b)",
        {"x": normal(1, depth * groups, *sizes)},
        symbolic=some_symbolic(data, [0, 2]),
        w=normal(depth * groups, filters, *kernel),
        b=normal(filters * groups),
    )


@few
@given(st.data(), st.integers(1, 2), channels, st.integers(0, 1), st.integers(0, 2))
def test_pooling(profile, data, rank, depth, ceil, kind):
    _, sizes, options = window(data, rank, pooling=True)
    operator = ["MaxPool<", "AveragePool<", "AveragePool<count_include_pad=1, "][kind]
    inputs = {"x": normal(2, depth, *sizes)}
    body = f"y = {operator}{options}, ceil_mode={ceil}>(x)"
    assert_computes(profile, body, inputs, opset=22, symbolic=some_symbolic(data, [0, 2]))


@few
@given(st.data(), st.integers(1, 50), channels, channels, st.booleans())
def test_matmul(profile, data, rows, depth, columns, is_weight):
    batches = [((), ()), ((3,), ()), ((2, 3), (2, 3)), ((2, 1), (3,)), ((), (2,))]
    left, right = data.draw(st.sampled_from(batches))
    x, w = {"x": normal(*left, rows, depth)}, {"w": normal(*right, depth, columns)}
    assert_computes(
        profile,
        "m = MatMul(x, w) y = Add(m, b)",
        x if is_weight else x | w,
        symbolic=some_symbolic(data, [len(left)]),
        b=normal(columns),
        **(w if is_weight else {}),
    )


@few
@given(st.data(), st.sampled_from(["Sum", "Mean", "Max", "Min", "L2", "LogSumExp"]), st.booleans())
def test_reduction(profile, data, kind, keep):
    shape = [data.draw(channels) for _ in range(3)]
    axes = sorted(data.draw(st.sets(st.integers(0, 2), min_size=1)))
    perm = data.draw(st.permutations(range(3)))
    body = f"t = Transpose<perm={perm}>(x) y = Reduce{kind}<keepdims={int(keep)}>(t, axes)"
    inputs = {"x": normal(*shape) + 1}
    assert_computes(profile, body, inputs, symbolic=some_symbolic(data, [0, 2]), axes=axes)


@few
@given(st.data(), st.sampled_from(["Softmax", "LogSoftmax", "LayerNormalization"]))
def test_normalisation(profile, data, operator):
    shape, axis = [data.draw(channels) for _ in range(3)], data.draw(st.integers(0, 2))
    weights = {"scale": normal(*shape[axis:])} if operator == "LayerNormalization" else {}
    assume(not weights or np.prod(shape[axis:]) > 2)
    body = f"y = {operator}<axis={axis}>({', '.join(['x', *weights])})"
    symbolic = some_symbolic(data, [0] * (axis > 0) if weights else [0, 2])
    assert_computes(profile, body, {"x": normal(*shape) * 3}, symbolic=symbolic, **weights)


@few
@given(st.data(), st.permutations(range(4)))
def test_transpose_and_broadcast(profile, data, perm):
    shape = [data.draw(channels) for _ in range(2)] + ints(data, 2, 1, 20)
    other = [data.draw(st.sampled_from([1, shape[axis]])) for axis in perm]
    body = f"t = Transpose<perm={perm}>(x) m = Mul(t, w) s = Sigmoid(m) y = Sub(s, v)"
    inputs = {"x": normal(*shape), "v": normal(*other[2:])}
    assert_computes(profile, body, inputs, w=normal(*other[1:]))


def test_attention_at_every_short_length(profile):
    body = """
        q = MatMul(x, w) heads = Reshape(q, split)
        queries = Transpose<perm=[0, 2, 1, 3]>(heads) keys = Transpose<perm=[0, 2, 3, 1]>(heads)
        scores = MatMul(queries, keys) shares = Softmax(scores) mixed = MatMul(shares, queries)
        joined = Transpose<perm=[0, 2, 1, 3]>(mixed) whole = Shape(x) y = Reshape(joined, whole)
    """
    cases = [{"x": normal(1 + length % 2, length, 24)} for length in range(1, 71)]
    symbolic = [("x", 0, "batch"), ("x", 1, "length")]
    model = model_of(body, cases[0], symbolic=symbolic, w=normal(24, 24) / 5, split=[0, 0, 3, 8])
    assert_matches(profile, model, *cases)


def test_a_model_with_no_kernel(profile):
    assert_computes(profile, "y = Flatten(x) y2 = Identity(x)", {"x": normal(2, 3, 4)})
