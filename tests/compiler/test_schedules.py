"""Each schedule against ONNX Runtime, over seeded random geometry, on the host and on armeb."""

import math
import os

import numpy as np
import pytest
from helpers import (
    assert_computes,
    assert_matches,
    model_of,
    normal,
    run_model,
    saved,
    schedules_of,
)
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import deploykit

few = settings(max_examples=int(os.environ.get("DEPLOYKIT_TEST_EXAMPLES", "6")))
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


def test_several_filters_for_each_channel(profile):
    body = "y = Conv<group=5, pads=[1,1,1,1]>(x, w) y_strided = Conv<group=5, strides=[2,1]>(x, v)"
    weights = {"w": normal(20, 1, 3, 3), "v": normal(15, 1, 3, 2)}
    assert_computes(profile, body, {"x": normal(2, 5, 6, 7)}, symbolic=[("x", 0, "n")], **weights)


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


@few
@given(st.data(), st.sampled_from([32, 37, 80]), st.sampled_from([32, 41, 100]))
def test_winograd(profile, data, depth, filters):
    inputs = {"x": normal(*ints(data, 1, 1, 2), depth, *ints(data, 2, 14, 21))}
    body = f"c = Conv<pads={ints(data, 4, 0, 2)}>(x, w, b) y = Relu(c)"
    weights = {"w": normal(filters, depth, 3, 3), "b": normal(filters)}
    model = model_of(body, inputs, symbolic=some_symbolic(data, [0, 2, 3]), **weights)
    assert schedules_of(model, profile)[-2:] == ["winograd", "generic"]
    assert_matches(profile, model, inputs, tolerance=2e-6)


@few
@given(st.integers(1, 300), st.integers(200, 1500), channels, st.booleans())
def test_long_reductions_in_pieces(profile, rows, depth, columns, symbolic):
    inputs, weights = {"x": normal(rows, depth)}, normal(depth, 3 * columns)
    assert_computes(
        profile, "y = MatMul(x, w)", inputs, symbolic=[("x", 0, "n")] * symbolic, w=weights
    )


@pytest.mark.parametrize(
    ("operator", "exact"),
    [
        ("Exp", np.exp),
        ("Tanh", np.tanh),
        ("Erf", np.vectorize(math.erf)),
        ("Sigmoid", lambda x: 1 / (1 + np.exp(-x))),
        ("Round", np.round),
    ],
)
def test_vector_functions_are_within_three_units_in_the_last_place(profile, operator, exact):
    special = [0, np.inf, np.nan, 88.72, 88.73, 1e30, 0.625, 1, 0.5, 1.5, 2**22 + 0.5, 2**23 + 1]
    sizes = np.concatenate([np.geomspace(1e-30, 100, 5000), np.linspace(0, 12, 5000), special])
    inputs = {"x": np.concatenate([sizes, -sizes]).astype(np.float32)}
    ((outputs, _),) = run_model(profile, model_of(f"y = {operator}(x)", inputs), inputs)
    with np.errstate(all="ignore"):
        wanted = exact(inputs["x"].astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(
        outputs["y"], wanted, 0 if operator == "Round" else 3 * 2**-23, 3e-38
    )


def random_bytes(data, dtype, *shape):
    limits, random = np.iinfo(dtype), np.random.default_rng(data.draw(st.integers(0, 9)))
    return random.integers(limits.min, limits.max, shape, dtype, endpoint=True)


byte_types = st.sampled_from(["uint8", "int8"])
integer_profiles = pytest.mark.parametrize("target", ["host", "x86-64-v2", "armeb"])


@few
@integer_profiles
@given(st.data(), byte_types, byte_types, st.integers(1, 40), channels, channels, st.booleans())
def test_integer_matmul_is_exact(target, data, left, right, rows, depth, columns, by_column):
    x, w = (
        random_bytes(data, left, 2, rows, 9 * depth),
        random_bytes(data, right, 9 * depth, columns),
    )
    inputs = {"x": x, "x_zero": random_bytes(data, left)}
    zero = random_bytes(data, right, *[columns] * by_column)
    model = model_of("y = MatMulInteger(x, w, x_zero, w_zero)", inputs, w=w, w_zero=zero)
    ((outputs, _),) = run_model(target, model, inputs)
    np.testing.assert_array_equal(
        outputs["y"], (x.astype(int) - inputs["x_zero"]) @ (w.astype(int) - zero)
    )


@few
@integer_profiles
@given(st.data(), channels, channels, st.sampled_from([1, 1, 2]))
def test_integer_convolution_is_exact(target, data, depth, filters, groups):
    kernel, sizes, options = window(data, 2)
    inputs = {
        "x": random_bytes(data, "uint8", 1, depth * groups, *sizes),
        "x_zero": random_bytes(data, "uint8"),
    }
    weights = {
        "w": random_bytes(data, "uint8", filters * groups, depth, *kernel),
        "w_zero": random_bytes(data, "uint8"),
    }
    assert_computes(
        target,
        f"y = ConvInteger<{options}, group={groups}>(x, w, x_zero, w_zero)",
        inputs,
        **weights,
    )


@pytest.mark.parametrize("target", ["x86-64-v3", "s390x"], ids=["AVX2", "no vector unit"])
def test_other_vector_widths(target):
    body = """
        a = Conv<pads=[1, 1, 1, 1]>(x, w) b = Conv<group=40, pads=[1, 1, 1, 1]>(a, d)
        c = MaxPool<kernel_shape=[2, 2]>(b) e = MatMul(c, m) y = Softmax(e)
    """
    weights = {
        "w": normal(40, 33, 3, 3) / 17,
        "d": normal(40, 1, 3, 3) / 3,
        "m": normal(14, 21) / 4,
    }
    assert_computes(target, body, {"x": normal(1, 33, 13, 15)}, **weights)


@few
@given(st.data(), st.integers(0, 3), st.integers(2, 5))
def test_concat_and_pad_along_any_axis(profile, data, axis, count):
    sizes = [data.draw(channels) for _ in range(count)]
    inputs = {
        f"x{i}": normal(*[size if a == axis else 3 for a in range(4)])
        for i, size in enumerate(sizes)
    }
    body = f"c = Concat<axis={axis}>({', '.join(inputs)}) r = Relu(c) y = Pad(r, pads)"
    assert_computes(profile, body, inputs, pads=ints(data, 8, -1, 3))


def test_armv7_needs_less_than_an_instruction_for_each_product(tmp_path):
    model = model_of("y = MatMul(x, w)", {"x": normal(64, 512)}, w=normal(512, 64))
    result = deploykit.verify(saved(model, tmp_path / "m.onnx"), profile="armeb", instructions=True)
    assert result.passed
    assert result.instructions < 64 * 512 * 64
