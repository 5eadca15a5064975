"""Extremes, ties, NaN and long sums. NumPy in float64 is the judge, so no reference is trusted."""

import numpy as np
import pytest
from helpers import assert_computes, normal, outputs_of

import deploykit

NAN, INF = np.nan, np.inf


def assert_all(outputs, rtol=0, atol=0, **expected):
    assert outputs.keys() == expected.keys()
    for name, wanted in expected.items():
        np.testing.assert_allclose(outputs[name].astype(float), wanted, rtol, atol, err_msg=name)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int64", "float32"])
def test_the_place_of_an_extreme_that_is_the_type_s_own(profile, dtype):
    low, high = (-INF, INF) if dtype == "float32" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    body = """
        y = ArgMax<keepdims=0>(low) y_min = ArgMin<keepdims=0>(high)
        y_last = ArgMax<keepdims=0, select_last_index=1>(low)
    """
    outputs = outputs_of(
        profile, body, {"low": np.full(9, low, dtype), "high": np.full(9, high, dtype)}
    )
    assert_all(outputs, y=0, y_min=0, y_last=8)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_nan_is_never_lost(profile, dtype):
    operators = [
        *("Max(x, zero)", "Max(zero, x)", "Min(x, one)", "Max(x, other)", "Min(other, x)"),
        *("Mul(x, zero)", "Sub(x, x)", "Selu(x)", "HardSigmoid(x)", "Relu(x)", "Sign(x)"),
        *("Clip(x, zero, one)", "Softplus(x)", "Elu(x)", "Div(zero, x)"),
    ]
    x = normal(37, dtype=dtype)
    x[::5] = NAN
    body = " ".join(f"y{i} = {operator}" for i, operator in enumerate(operators))
    constants = {"zero": np.zeros((), dtype), "one": np.ones((), dtype)}
    outputs = outputs_of(profile, body, {"x": x, "other": normal(37, dtype=dtype)}, **constants)
    for operator, output in zip(operators, outputs.values(), strict=True):
        np.testing.assert_array_equal(np.isnan(output), np.isnan(x), operator)


def test_nan_wins_a_maximum_wherever_it_stands(profile):
    x = np.where(np.eye(64, dtype=bool), NAN, normal(64, 64)).astype(np.float32)[None]
    body = """
        y = ReduceMax<axes=[2], keepdims=0>(x) y_min = ReduceMin<axes=[1], keepdims=0>(x)
        y_large = MaxPool<kernel_shape=[64]>(x) y_small = MaxPool<kernel_shape=[4], strides=[4]>(x)
        y_at = ArgMax<axis=2, keepdims=0>(x)
    """
    nans = np.full((1, 64), NAN)
    assert_all(
        outputs_of(profile, body, {"x": x}, 13),
        y=nans,
        y_min=nans,
        y_large=nans[..., None],
        y_small=x.reshape(1, 64, 16, 4).max(-1),
        y_at=np.arange(64)[None],
    )


@pytest.mark.parametrize(("dtype", "number"), [("bfloat16", 16), ("float16", 10)])
def test_every_nan_survives_rounding_to_16_bits(profile, dtype, number):
    """Rounding the bits alone carries a full payload into the sign, and drops a small one."""
    patterns = [0x7FFFFFFF, 0xFFFFFFFF, 0x7F800001, 0x7FFF8000, 0x7FC00000, 0x3F800000]
    x = np.resize(np.uint32(patterns), (1, 1, 6, 7)).view(np.float32)
    rows = np.where(np.eye(6, 7) + np.zeros_like(x, int), NAN, 1).astype(dtype)
    inputs = {"x": x, "rows": rows, "nans": np.full_like(rows, NAN)}
    body = f"""
        y = Cast<to={number}>(x) wide = Cast<to=11>(x) y_wide = Cast<to={number}>(wide)
        y_max = ReduceMax(rows, axes) y_min = ReduceMin(rows, axes) y_all = GlobalMaxPool(rows)
        y_pool = MaxPool<kernel_shape=[6, 7]>(rows) y_small = MaxPool<kernel_shape=[2, 2]>(nans)
        y_norm = LpNormalization(rows) y_softmax = Softmax(rows) y_log = LogSoftmax(rows)
    """
    outputs = outputs_of(profile, body, inputs, opset=22, axes=np.array([3]))
    for name, output in outputs.items():
        wanted = np.isnan(x) if name in ("y", "y_wide") else True
        np.testing.assert_array_equal(np.isnan(output.astype(np.float32)), wanted, name)


@pytest.mark.parametrize(("dtype", "number"), [("bfloat16", 16), ("float16", 10)])
def test_a_result_of_16_bits_is_rounded_though_it_stays_in_its_kernel(profile, dtype, number):
    ties = np.uint32([0x3F808000, 0x3F818000, 0xBF808000, 0x7F7FFFFF]).view(np.float32)
    x = np.float32([*ties, *normal(38) * 100]).reshape(1, 1, 6, 7)
    whole, h = np.int32(normal(37) * 9000), normal(1, 2, 6, 7).astype(dtype)
    operators = [
        *("Mul(h, h)", "Add(h, third)", "Exp(h)", "Softmax(h)", "LogSoftmax(h)", "Conv(h, w)"),
        *("AveragePool<kernel_shape=[2, 3]>(h)", "LpPool<kernel_shape=[2, 3]>(h)", "ReduceSum(h)"),
        *("GlobalAveragePool(h)", "MatMul(h, m)", "GridSample(h, grid)", "LpNormalization(h)"),
        *("CumSum(h, axis)", 'Resize<mode="linear">(h, "", scales)', "Sum(h, h, third)"),
        *("ConvTranspose(h, back)", "Gemm<transA=1, alpha=0.3>(m, m)"),
        "DequantizeLinear(codes, third)",
    ]
    body = f"n = Cast<to={number}>(x) y = Cast<to=1>(n) k = Cast<to={number}>(whole)"
    body += " y_whole = Cast<to=1>(k)"
    body += "".join(f" r{i} = {op} y{i} = Cast<to=1>(r{i})" for i, op in enumerate(operators))
    stored = {"third": np.array(1 / 3, dtype), "w": normal(3, 2, 2, 2).astype(dtype), "axis": 3}
    stored |= {"m": normal(7, 5).astype(dtype), "grid": normal(1, 3, 4, 2) / 3}
    stored |= {"scales": np.float32([1, 1, 1.5, 1.5]), "back": normal(2, 3, 2, 2).astype(dtype)}
    inputs = {"x": x, "whole": whole, "h": h, "m": stored.pop("m"), "codes": np.int8(whole // 300)}
    outputs = outputs_of(profile, body, inputs, opset=22, **stored)
    with np.errstate(over="ignore"):
        for name, output in outputs.items():
            given = {"y": x, "y_whole": whole}.get(name, output)
            np.testing.assert_array_equal(output, given.astype(dtype).astype(np.float32), name)


@pytest.mark.parametrize("symbolic", [(), [("x", 0, "n"), ("keep", 0, "m")]])
def test_compress_ignores_a_condition_past_its_data(profile, symbolic):
    x, keep = normal(3, 2), np.bool_([1, 0, 1, 1, 0, 0, 1, 1])
    body = "y = Compress<axis=0>(x, keep) y_flat = Compress(x, keep)"
    assert_computes(profile, body, {"x": x, "keep": keep}, symbolic=symbolic, tolerance=0)


def test_nan_wins_a_scattered_extreme_whichever_comes_first(profile):
    body = """
        y = ScatterElements<reduction="min">(x, places, updates)
        y_max = ScatterND<reduction="max">(x, tuples, updates)
    """
    places = np.array([0, 0, 1, 1, 2, 2, 3, 3])
    inputs = {"x": np.float32([2, 2, NAN, 2]), "updates": np.float32([NAN, 1, 3, NAN, 1, 3, 1, 3])}
    outputs = outputs_of(profile, body, inputs, places=places, tuples=places[:, None])
    assert_all(outputs, y=[NAN, NAN, NAN, 1], y_max=[NAN, NAN, NAN, 3])


def test_floats_are_not_simplified_as_if_they_were_real_numbers(profile):
    x = np.float32([NAN, INF, 0.3, -2.7, 1e-3] * 4)
    body = """
        up = Add(x, big) y_rounded = Sub(up, big) y_twice = Neg(up) y_same = Equal(x, x)
        below = Less(x, zero) y_not = Not(below) y_over = Div(x, zero) y_acosh = Acosh(y_rounded)
    """
    big = np.float32(1.5 * 2**23)
    with np.errstate(all="ignore"):
        assert_all(
            outputs_of(profile, body, {"x": x}, big=big, zero=np.float32(0)),
            y_rounded=np.rint(x),
            y_twice=-(x + big),
            y_same=x == x,
            y_not=~(x < 0),
            y_over=x / 0,
            y_acosh=np.arccosh(np.rint(x)),
        )


def test_integers_wrap_around(profile):
    inputs = {"a": np.int32([2**31 - 1, -(2**31), -5] * 7), "b": np.uint8([200, 255, 3] * 7)}
    body = """
        sum = Add(a, a) y = Less(sum, a) y_float = Cast<to=1>(sum) y_quotient = Div(a, minus)
        bytes = Add(b, step) wide = Cast<to=6>(bytes) y_bytes = Less(wide, hundred)
    """
    a, b = inputs.values()
    constants = {"minus": np.int32(-1), "step": np.uint8(100), "hundred": np.int32(100)}
    outputs = outputs_of(profile, body, inputs, **constants)
    assert_all(outputs, y=a + a < a, y_float=a + a, y_quotient=-a, y_bytes=b + 100 < 100)


def test_integers_of_64_bits_wrap_around(profile):
    edges = [2**62, -(2**62), 2**63 - 1, -(2**63), 2**32 - 1, 2**32, 123456789012345, 7, -9, 0]
    a, b = (side.ravel() for side in np.meshgrid(np.int64(edges), np.int64(edges)))
    inputs = {"a": a, "b": b, "u": a.view(np.uint64), "v": b.view(np.uint64)}
    body = """
        y_sum = Add(a, b) y_difference = Sub(a, b) y_product = Mul(a, b)
        next = Add(a, one) y_grew = Greater(next, a)
        hash = Mul(a, factor) y_negative = Less(hash, zero) y_back = Div(hash, factor)
        size = Abs(a) y_least = Less(size, zero)
        total = Add(u, v) y_carry = Less(total, u) rest = Sub(u, v) y_borrow = Greater(rest, u)
    """
    one, zero, factor = np.int64(1), np.int64(0), np.int64(6364136223846793005)
    outputs = outputs_of(profile, body, inputs, one=one, zero=zero, factor=factor)
    u, v, hashed = inputs["u"], inputs["v"], a * factor
    expected = {
        "y_sum": a + b,
        "y_difference": a - b,
        "y_product": a * b,
        "y_grew": a + 1 > a,
        "y_negative": hashed < 0,
        "y_back": (hashed - np.fmod(hashed, factor)) // factor,
        "y_least": np.abs(a) < 0,
        "y_carry": u + v < u,
        "y_borrow": u - v > u,
    }
    assert {name: array.tolist() for name, array in outputs.items()} == {
        name: array.tolist() for name, array in expected.items()
    }


def test_an_integer_division_by_zero_is_an_error(profile):
    with pytest.raises(deploykit.DeviceError, match="Div divides an integer by zero"):
        outputs_of(profile, "y = Div(x, x)", {"x": np.int32([1, 0])})


def test_tails_keep_their_digits(profile):
    x = np.float32(
        [*np.linspace(-80, 80, 321), *(s * 10.0**-k for k in range(12) for s in (1, -1))]
    )
    exact = x.astype(float)
    softplus = np.logaddexp(0, exact)
    body = "y = Softplus(x) y_mish = Mish(x) y_elu = Elu(x) y_tanh = Tanh(x) y_sig = Sigmoid(x)"
    assert_all(
        outputs_of(profile, body, {"x": x}),
        rtol=1e-6,
        y=softplus,
        y_mish=exact * np.tanh(softplus),
        y_elu=np.where(x < 0, np.expm1(exact), exact),
        y_tanh=np.tanh(exact),
        y_sig=1 / (1 + np.exp(-exact)),
    )


def test_mish_is_right_where_its_exponential_underflows(profile):
    x = np.float32([*np.linspace(-91.5, -80, 47), *np.linspace(19, 21, 9), 1e30, -1e30, INF])
    expected = x * np.tanh(np.logaddexp(0, x.astype(float)))
    assert_all(outputs_of(profile, "y = Mish(x)", {"x": x}), rtol=1e-6, y=expected)


def test_the_vector_log1p_and_expm1(profile):
    sizes = np.geomspace(1e-30, 1e30, 2000)
    x = np.float32([*sizes, *-sizes, *np.linspace(-1, 3, 2001), NAN, INF, -INF, 0])
    with np.errstate(all="ignore"):
        expected = {"y": np.log1p(x.astype(float)), "y_exp": np.expm1(x.astype(float)).astype("f")}
    assert_all(outputs_of(profile, "y = Log1p(x) y_exp = Expm1(x)", {"x": x}, 29), 5e-7, **expected)


def test_normalisations_at_a_large_mean(profile):
    x = normal(1, 4, 8, 8) + np.float32(1000)
    body = """
        y = GroupNormalization<num_groups=2>(x, ones, zeros)
        y_mean = MeanVarianceNormalization(x)
    """

    def standard(values):
        return (values - values.mean(-1, keepdims=True)) / values.std(-1, keepdims=True)

    vectors = {"ones": np.ones(4, np.float32), "zeros": np.zeros(4, np.float32)}
    assert_all(
        outputs_of(profile, body, {"x": x}, 21, **vectors),
        atol=1e-3,
        y=standard(x.astype(float).reshape(2, -1)).reshape(x.shape),
        y_mean=standard(x.astype(float).reshape(4, -1)).reshape(x.shape),
    )


def test_a_quantized_sum_too_long_for_int32(profile):
    body = """
        a = DequantizeLinear(x, scale) b = DequantizeLinear(w, scale) y = MatMul(a, b)
        image = DequantizeLinear(deep, scale) f = DequantizeLinear(filters, scale)
        y_conv = Conv(image, f)
    """
    inputs = {"x": np.full((1, 70000), 255, np.uint8), "deep": np.full((1, 700, 10, 10), 255, "B")}
    weights = {
        "w": np.full((70000, 2), 127, np.int8),
        "filters": np.full((1, 700, 10, 10), 127, "b"),
    }
    outputs = outputs_of(profile, body, inputs, scale=np.float32(0.01), **weights)
    assert_all(outputs, 1e-4, y=[[226_695] * 2], y_conv=[[[[226_695]]]])


@pytest.mark.parametrize("symbolic", [[], [("x", 0, "n")]])
def test_a_long_sum_does_not_drift(profile, symbolic):
    x = np.full((600_000, 2), 0.1, np.float32)
    body = "y = ReduceMean<axes=[0]>(x) y_all = ReduceMean(x)"
    assert_all(outputs_of(profile, body, {"x": x}, 13, symbolic), 3e-5, y=0.1, y_all=0.1)


def test_float16_is_rounded_only_at_the_end_of_an_operator(profile):
    inputs = {"x": np.float16([[300, 400]]), "ones": np.ones(3000, np.float16)}
    inputs |= {"big": np.full((1, 2, 2, 2), 60000, np.float16)}
    body = """
        y = ReduceL2(x) y_total = CumSum(ones, axis) y_mean = Mean(big, big)
        y_gemm = Gemm<alpha=0.001, transB=1>(x, x) y_conv = Conv(big, filters, bias)
        y_lrn = LRN<size=1, alpha=1.0, beta=0.5>(big) y_dot = Einsum<equation="i,i">(ones, ones)
        x3 = Unsqueeze(x, first) y_pool = GlobalLpPool(x3)
    """
    constants = {"filters": np.ones((1, 2, 1, 1), np.float16), "bias": np.float16([-60000])}
    outputs = outputs_of(profile, body, inputs, axis=0, first=[0], **constants)
    assert {output.dtype.name for output in outputs.values()} == {"float16"}
    expected = {"y": 500, "y_mean": 60000, "y_pool": 500, "y_gemm": 250, "y_conv": 60000}
    assert_all(outputs, 1e-3, y_total=np.arange(1, 3001), y_lrn=1, y_dot=3000, **expected)


def test_a_region_is_scaled_before_it_is_shifted(profile):
    x = np.arange(16, dtype=np.float32).reshape(1, 1, 4, 4)
    body = "y = RoiAlign<spatial_scale=0.25, sampling_ratio=2>(x, boxes, which)"
    inputs = {"x": x, "boxes": np.float32([[4, 4, 12, 12]])}
    assert_all(outputs_of(profile, body, inputs, which=[0]), y=7.5)


def test_resize_in_operator_set_10_rounds_up_when_it_shrinks(profile):
    inputs = {"x": np.arange(5, dtype=np.float32)}
    assert_all(
        outputs_of(profile, "y = Resize(x, s)", inputs, 10, s=np.float32([0.6])), y=[0, 2, 4]
    )


@pytest.mark.parametrize("symbolic", [[], [("x", 0, "n")]])
def test_resize_breaks_a_tie_that_float32_just_misses(profile, symbolic):
    """Exactly, 14 places to 19 put one at 6.5, and so do 14 to 1."""
    body = """
        y = Resize(x, "", "", many)
        y_ceil = Resize<nearest_mode="round_prefer_ceil">(x, "", "", one)
    """
    inputs, sizes = {"x": np.arange(14, dtype=np.float32)}, {"many": [19], "one": [1]}
    sizes = {name: np.array(size) for name, size in sizes.items()}
    outputs = outputs_of(profile, body, inputs, 18, symbolic, **sizes)
    # The least whole number that is no more than a half below (i + 0.5) * 14 / 19 - 0.5.
    wanted = -((38 - 14 * (2 * np.arange(19) + 1)) // 38)
    assert_all(outputs, y=wanted, y_ceil=[7])


def test_an_n_gram_that_is_absent_counts_a_positive_zero(profile):
    body = """
        counts = TfIdfVectorizer<mode="TFIDF", min_gram_length=1, max_gram_length=1,
            max_skip_count=0, ngram_counts=[0], ngram_indexes=[0, 1], pool_int64s=[3, 5],
            weights=[-2.0, -2.0]>(x)
        y = Reciprocal(counts)
    """
    assert_all(outputs_of(profile, body, {"x": np.array([3, 3, 4])}), y=[-0.25, INF])


def test_resize_keeps_a_flat_image_of_bytes_flat(profile):
    body = 'y = Resize<mode="linear">(x, "", s) y_cubic = Resize<mode="cubic">(x, "", s)'
    inputs = {"x": np.full((1, 1, 4, 4), 255, np.uint8)}
    assert_all(outputs_of(profile, body, inputs, s=np.float32([1, 1, 1.75, 3])), y=255, y_cubic=255)


def test_resize_along_any_symbolic_axis(profile):
    x, symbolic = normal(1, 4, 5, 2), [("x", 1, "h"), ("x", 2, "w")]
    scales = np.float32([1, 2, 2, 1])
    outputs = outputs_of(profile, 'y = Resize(x, "", s)', {"x": x}, 18, symbolic, s=scales)
    np.testing.assert_array_equal(outputs["y"], x.repeat(2, 1).repeat(2, 2), strict=True)


def test_symbolic_sizes_that_must_be_equal_are_checked():
    inputs, symbolic = {"a": normal(6), "b": normal(4)}, [("a", 0, "m"), ("b", 0, "n")]
    with pytest.raises(deploykit.DeviceError):
        outputs_of("host", "s = Shape(b) y = Reshape(a, s)", inputs, 18, symbolic)


def test_a_dilated_convolution_of_symbolic_length():
    """Its padded copy is among those on which TVM's test for a reshape fails."""
    x, w = normal(1, 4, 1, 6, dtype="float16"), np.ones((9, 4, 1, 1), np.float16)
    body = "y = Conv<dilations=[2, 2], pads=[2, 1, 2, 2]>(x, w)"
    outputs = outputs_of("host", body, {"x": x, "w": w}, 18, [("x", 3, "n")])
    sums = np.pad(x.astype(float).sum(1, keepdims=True), [(0, 0), (0, 0), (2, 2), (1, 2)])
    assert_all(outputs, 1e-3, y=sums.repeat(9, 1))


def test_a_tile_with_every_size_known_only_as_it_runs():
    inputs = {"x": normal(12), "shape": np.array([2, 3, 2]), "repeats": np.array([3, 1, 2])}
    outputs = outputs_of("host", "r = Reshape(x, shape) t = Tile(r, repeats) y = Neg(t)", inputs)
    assert_all(outputs, y=-np.tile(inputs["x"].reshape(2, 3, 2), [3, 1, 2]))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_infinity_makes_nan_of_its_whole_log_softmax(dtype):
    """As in ONNX's definition, which subtracts the largest value and sums every exponential."""
    x = np.array([[-1, 0.5, np.inf], [0, 0, 0]], dtype)
    y = outputs_of("host", "y = LogSoftmax(x)", {"x": x})["y"]
    np.testing.assert_allclose(y, [[np.nan] * 3, [-np.log(3)] * 3], rtol=1e-6)
