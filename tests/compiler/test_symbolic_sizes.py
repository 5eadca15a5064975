"""Sizes that only a run can tell: of inputs, through casts, and computed on the device."""

import numpy as np
import pytest
from helpers import assert_matches, normal, parse_model, run_model, saved, schedules_of

import deploykit


def integers(*entries):
    return np.array(entries, np.int64)


def test_a_free_size_that_is_1_broadcasts():
    model = parse_model(
        """(float[a, b, 3] x, float[c, d, e] z) => (y, y2, y3) {
            y = Sub(x, z)
            turned = Transpose<perm = [0, 2, 1]>(x)
            y2 = MatMul(turned, y)
            shape = Shape(z)
            y3 = Expand(x, shape)
        }"""
    )
    pairs = [((2, 4), (2, 4, 3)), ((1, 4), (2, 1, 1)), ((2, 4), (1, 4, 3)), ((0, 4), (1, 1, 3))]
    inputs = [{"x": normal(*x, 3), "z": normal(*z, seed=1)} for x, z in pairs]
    assert_matches("armeb", model, *inputs)


def test_free_sizes_that_do_not_broadcast_are_an_error():
    model = parse_model("(float[a] x, float[b] z) => (y) { y = Add(x, z) }")
    with pytest.raises(deploykit.DeviceError, match="sizes that do not broadcast"):
        run_model("host", model, *({"x": normal(2), "z": normal(n)} for n in (2, 3)))


def test_sizes_that_must_be_equal_are_an_error_that_names_the_inputs():
    model = parse_model("(float[3, a] x, float[b, 4] z) => (y) { y = MatMul(x, z) }")
    expected = r"has size 4 where 5 is needed\nThe inputs were 'x' \[3, 4\], 'z' \[5, 4\].$"
    with pytest.raises(deploykit.DeviceError, match=expected):
        run_model("host", model, *({"x": normal(3, 4), "z": normal(n, 4)} for n in (4, 5)))


def test_a_view_outlives_the_temporaries_that_follow_it():
    model = parse_model(
        """(float[6, 4] x, int64[2] shape) => (y, y2) {
            kept = Softmax(x)
            y = Reshape(kept, shape)
            p = Softmax<axis = 0>(x)
            moved = Reshape(p, shape)
            q = LogSoftmax(moved)
            r = Sin(x)
            s = LogSoftmax(r)
            total = ReduceSum(s)
            y2 = Mul(q, total)
        }"""
    )
    assert_matches("host", model, {"x": normal(6, 4), "shape": integers(3, 8)})


DECODER = """(float[1, s, 8] x, float[1, past, 8] cache, int64[1, total] mask) => (y, present) {
    k = MatMul(x, w)
    present = Concat<axis = 1>(cache, k)
    turned = Transpose<perm = [0, 2, 1]>(present)
    scores = MatMul(x, turned)
    allowed = Cast<to = 9>(mask)
    masked = Where(allowed, scores, low)
    shares = Softmax(masked)
    y = MatMul(shares, present)
}"""


def test_a_cache_may_be_empty():
    model = parse_model(DECODER, w=normal(8, 8), low=np.float32(-1e4))
    inputs = [
        {"x": normal(1, s, 8), "cache": normal(1, past, 8), "mask": np.ones((1, s + past), int)}
        for s, past in [(3, 0), (1, 3)]
    ]
    assert_matches("armeb", model, *inputs)


def test_verify_finds_sizes_that_fit_together(tmp_path):
    model = parse_model(DECODER, w=normal(8, 8), low=np.float32(-1e4))
    assert deploykit.verify(saved(model, tmp_path / "m.onnx"), profile="host").passed


def test_sizes_are_followed_through_int32():
    model = parse_model(
        """(float[n, 4, w] x) => (y) {
            wide = Shape(x)
            s = Cast<to = 6>(wide)
            a, b, c = Split<num_outputs = 3>(s)
            bc = Mul(b, c)
            narrow = Concat<axis = 0>(a, bc)
            shape = Cast<to = 7>(narrow)
            y = Reshape(x, shape)
        }"""
    )
    assert schedules_of(model, "host") == ["view"]
    assert_matches("host", model, {"x": normal(2, 4, 3)})


def test_what_cannot_be_followed_is_computed_on_the_device():
    """As Keras and Paddle do: sizes go through floats, and become scales, pads and splits."""
    model = parse_model(
        """(float[1, 2, h, w] x, float[1, 2, p, q] z) => (y, y2, y3, y4, y5) {
            small = Shape<start = 2>(x)  large = Shape<start = 2>(z)
            s = Cast<to = 1>(small)  l = Cast<to = 1>(large)
            ratio = Div(l, s)
            scales = Concat<axis = 0>(ones, ratio)
            scaled = Resize<mode = "linear">(x, "", scales)
            y = Conv(scaled, filters)
            half = Mul(s, factor)
            amounts = Cast<to = 7>(half)
            less = Neg(amounts)
            pads = Concat<axis = 0>(zeros, amounts, zeros, less)
            y2 = Pad(x, pads)
            rest = Sub(small, amounts)
            both = Concat<axis = 0>(amounts, rest)
            parts = Gather(both, widths)
            y3, y4 = Split<axis = 3>(x, parts)
            y5 = Resize<axes = [2, 3], keep_aspect_ratio_policy = "not_larger">(x, "", "", large)
        }""",
        ones=np.ones(2, "f"),
        zeros=integers(0, 0),
        widths=integers(1, 3),
        factor=np.float32(0.4),
        filters=normal(3, 2, 3, 3),
    )
    assert_matches("host", model, {"x": normal(1, 2, 4, 6), "z": normal(1, 2, 8, 9)})


@pytest.mark.parametrize("kind, gates", [("LSTM", 4), ("GRU", 3)])
def test_a_recurrent_layer_takes_a_free_batch_and_a_free_length(kind, gates):
    model = parse_model(
        f"""(float[t, n, 3] x, float[2, m, 5] h) => (y, y2) {{
            y, y2 = {kind}<hidden_size = 5, direction = "bidirectional">(x, w, r, "", "", h)
        }}""",
        w=normal(2, 5 * gates, 3),
        r=normal(2, 5 * gates, 5),
    )
    inputs = [{"x": normal(t, n, 3), "h": normal(2, n, 5)} for t, n in [(1, 1), (6, 3)]]
    assert_matches("host", model, *inputs)


def test_winograd_takes_a_free_width_with_no_padding():
    model = parse_model("(float[1, 32, 14, w] x) => (y) { y = Conv(x, f) }", f=normal(32, 32, 3, 3))
    assert "winograd" in schedules_of(model, "host")
    assert_matches("host", model, *({"x": normal(1, 32, 14, w)} for w in (3, 14, 17)))


def test_a_size_with_a_negative_term_can_be_divided_by():
    model = parse_model("(float[2, n, 1] x) => (y) { y = STFT(x, step, w) }", step=2, w=normal(4))
    assert_matches("armeb", model, {"x": normal(2, 11, 1)})


def test_an_image_smaller_than_a_window_is_an_error():
    text = "(float[1, 2, h, w] x) => (y) { c = Conv(x, f)  y = GlobalAveragePool(c) }"
    model = parse_model(text, f=normal(2, 2, 7, 7))
    with pytest.raises(deploykit.DeviceError, match="inputs are too small"):
        run_model("host", model, {"x": normal(1, 2, 7, 7)}, {"x": normal(1, 2, 2, 2)})


def test_a_tensor_may_have_a_fixed_size_of_0_beside_a_free_one():
    text = """(float[2, 1, n] x) => (y, y2) {
        y = Slice(x, four, four, one)  y2 = Concat<axis = 1>(y, x)
    }"""
    model = parse_model(text, four=integers(4), one=integers(1))
    assert_matches("host", model, {"x": normal(2, 1, 3)})


def test_a_slice_to_a_distant_end_takes_only_the_memory_that_it_needs():
    model = parse_model(
        """(float[a, b, 64] x) => (y) {
            cut = Slice(x, starts, ends)
            sums = CumSum(cut, axis)
            y = ReduceMax(sums)
        }""",
        starts=integers(0, 1),
        ends=integers(10**9, 10**6),
        axis=np.int64(2),
    )
    assert_matches("armeb", model, {"x": normal(2, 3, 64)}, {"x": normal(5, 2, 64)})


@pytest.mark.parametrize(
    ("profile", "shape"), [("armeb", (1, 2**16, 2**14)), ("host", (2**21, 2**21, 2**20))]
)
def test_a_count_of_bytes_that_would_wrap_round_is_an_error(profile, shape):
    model = parse_model(
        """(float[1] x, int64[3] shape) => (y) {
            wide = Expand(x, shape)
            sums = CumSum(wide, axis)
            y = ReduceMax(sums)
        }""",
        axis=np.int64(0),
    )
    inputs = [{"x": normal(1), "shape": integers(*each)} for each in ((1, 2, 3), shape)]
    with pytest.raises(deploykit.DeviceError, match="more than 2,147,483,647 bytes"):
        run_model(profile, model, *inputs)
