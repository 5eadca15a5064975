"""With no flag, `quantize` gives a model that is right in every part, or none."""

import numpy as np
import onnx
import pytest
from helpers import DIGITS, model_of, normal, saved

import deploykit
from deploykit.errors import InputError
from deploykit.reference.onnx_runtimes import Reference
from deploykit.workflows import quantize as quantizing
from deploykit.workflows.evaluation.costs import Costs, costs_of

IMAGES, LABELS = (np.load(DIGITS.with_suffix(".npz"))[name] for name in ("image", "labels"))
MEANS, SPREADS = np.float32([20, 101325, 45, 0.002]), np.float32([5, 1000, 10, 0.001])


@pytest.fixture(autouse=True)
def without_costs(monkeypatch):
    monkeypatch.setattr(quantizing, "costs_of", lambda *_: Costs())


def quantized(tmp_path, body, x, weights, **options):
    """The result, and a function from samples to the outputs of the two models."""
    path = saved(model_of(body, {"x": x[:1]}, **weights), tmp_path / "m.onnx")
    result = deploykit.quantize(path, dataset={"x": x}, output=tmp_path / "q.onnx", **options)
    assert result.passed, result.shortfall
    onnx.checker.check_model(onnx.shape_inference.infer_shapes(onnx.load(result.output)))

    def outputs(samples, name="y"):
        references = [Reference(each, [name]) for each in (result.output, path)]
        return [np.concatenate([r.run({"x": s[None]})[name] for s in samples]) for r in references]

    return result, outputs


def relative_errors(ours, theirs):
    """For each index of the last axis, beside its own spread."""
    ours, theirs = (each.reshape(-1, each.shape[-1]) for each in (ours, theirs))
    return np.sqrt(np.mean((ours - theirs) ** 2, 0)) / theirs.std(0)


def ints(*values):
    return np.array(values, np.int64)


def yolov8(classes=6, bias=-5):
    """One level of the head, up to its boxes and scores, for features of 8 by 8."""
    weights = {"bias": np.full(classes, bias, np.float32)}
    body = ""
    for branch, count, gain in (("box", 64, 2), ("cls", classes, 3)):
        weights[f"{branch}_w1"] = normal(16, 8, 3, 3, seed=count) / 6
        weights[f"{branch}_w2"] = normal(count, 16, 1, 1) * gain / 4
        body += f"""
            {branch}_a = Conv<pads=[1,1,1,1]>(x, {branch}_w1) {branch}_g = Sigmoid({branch}_a)
            {branch}_h = Mul({branch}_a, {branch}_g)
            {branch} = Conv({branch}_h, {branch}_w2{", bias" if branch == "cls" else ""})
        """
    body += """
        both = Concat<axis=1>(box, cls) flat = Reshape(both, to_flat)
        bins, logits = Split<axis=1>(flat, parts)
        sides = Reshape(bins, to_sides) turned = Transpose<perm=[0,2,1,3]>(sides)
        odds = Softmax<axis=1>(turned) mean = Conv(odds, steps) reach = Reshape(mean, to_reach)
        near, far = Split<axis=1, num_outputs=2>(reach)
        start = Sub(anchors, near) end = Add(anchors, far)
        twice = Add(start, end) centre = Div(twice, two) size = Sub(end, start)
        cells = Concat<axis=1>(centre, size) boxes = Mul(cells, stride) scores = Sigmoid(logits)
    """
    return body, weights | {
        "to_flat": ints(1, 64 + classes, 64),
        "parts": ints(64, classes),
        "to_sides": ints(1, 4, 16, 64),
        "steps": np.arange(16, dtype=np.float32).reshape(1, 16, 1, 1),
        "to_reach": ints(1, 4, 64),
        "anchors": np.indices((8, 8), np.float32).reshape(1, 2, 64) + 0.5,
        "two": np.float32(2),
        "stride": np.float32(32),
    }


ENDINGS = {
    "plain": ("y = Concat<axis=1>(boxes, scores)", lambda y: y.transpose(0, 2, 1)),
    "transposed": ("c = Concat<axis=1>(boxes, scores) y = Transpose<perm=[0,2,1]>(c)", lambda y: y),
    "flat": (
        "c = Concat<axis=1>(boxes, scores) y = Flatten(c)",
        lambda y: y.reshape(-1, 10, 64).transpose(0, 2, 1),
    ),
}


@pytest.mark.parametrize(("ending", "bias"), [("plain", -5), ("transposed", -12), ("flat", -2)])
def test_a_yolov8_head_keeps_every_score(tmp_path, ending, bias):
    body, weights = yolov8(bias=bias)
    x = normal(60, 8, 8, 8)
    result, outputs = quantized(tmp_path, body + ENDINGS[ending][0], x, weights, profile="mips")
    ours, theirs = map(ENDINGS[ending][1], outputs(x))
    assert theirs[..., 4:].max() > 0.5
    assert np.abs(ours - theirs)[..., 4:].max() < 0.05
    assert relative_errors(ours, theirs)[:4].max() < 0.1
    assert result.score_errors["y"] < 0.05
    assert not [
        each for each in result.widened if (each.operator, each.precision) == ("Conv", "float")
    ]


def test_so_does_one_whose_boxes_lie_within_0_and_1_as_scores_do(tmp_path):
    body, weights = yolov8()
    body += "near_half = Add(boxes, half) y = Concat<axis=1>(near_half, scores)"
    weights |= {"stride": np.float32(1 / 80), "half": np.float32(0.3)}
    x = normal(40, 8, 8, 8)
    ours, theirs = quantized(tmp_path, body, x, weights)[1](x)
    assert 0 <= theirs.min() <= theirs.max() <= 1
    assert np.abs(ours - theirs).max() < 0.05


def test_a_yolov5_head_has_its_parts_on_the_last_axis(tmp_path):
    body = """
        c = Conv(x, w, bias) r = Reshape(c, to_anchors) t = Transpose<perm=[0,1,3,2]>(r)
        s = Sigmoid(t) place, extent, scores = Split<axis=3>(s, parts)
        moved = Add(place, grid) centre = Mul(moved, stride)
        squared = Mul(extent, extent) size = Mul(squared, anchor)
        all = Concat<axis=3>(centre, size, scores) y = Reshape(all, to_rows)
    """
    weights = {
        "w": normal(3 * 85, 8, 1, 1) / 2,
        "bias": np.tile(np.float32([0] * 4 + [-5] * 81), 3),
        "to_anchors": ints(1, 3, 85, 16),
        "parts": ints(2, 2, 81),
        "grid": np.indices((4, 4), np.float32).reshape(2, 16).T,
        "stride": np.float32(32),
        "anchor": np.float32([460, 360]),
        "to_rows": ints(1, 48, 85),
    }
    x = normal(60, 8, 4, 4)
    result, outputs = quantized(tmp_path, body, x, weights)
    ours, theirs = outputs(x)
    assert np.abs(ours - theirs)[..., 4:].max() < 0.05
    assert relative_errors(ours, theirs)[:4].max() < 0.05
    assert "Sigmoid" not in result.left_in_float


def test_a_score_that_calibration_never_saw_high_can_still_be(tmp_path):
    x = np.abs(normal(100, 8)).clip(0, 1)
    weights = {"w": np.full((8, 2), 2, np.float32), "b": np.float32([-16, -15])}
    x[:, 0] *= 0.1
    x[0, 0] = x[2, 0] = x[4, 0] = 1
    x[[0, 2, 4], 1:] = 0
    _, outputs = quantized(tmp_path, "g = Gemm(x, w, b) y = Sigmoid(g)", x, weights)
    ours, theirs = outputs(np.ones((1, 8), np.float32))
    np.testing.assert_allclose(ours, theirs, atol=0.02)


W = normal(4, 3)
FOLDED = {"w": W / SPREADS[:, None], "b": -(MEANS / SPREADS) @ W}
SENSORS = {
    "standardised": (
        "a = Sub(x, means) n = Div(a, spreads) y = MatMul(n, w)",
        {"means": MEANS, "spreads": SPREADS, "w": W},
    ),
    "in the weights": ("y = Gemm(x, w, b)", FOLDED),
    "in rows": (
        "r = Unsqueeze(x, axes) m = MatMul(r, w) t = Add(m, b) y = Tanh(t)",
        {**FOLDED, "axes": ints(0)},
    ),
    "no bias": ("y = MatMul(x, w)", {"w": FOLDED["w"]}),
    "convolved": (
        "r = Unsqueeze(x, axes) c = Conv(r, w, b) y = Flatten(c)",
        {"w": FOLDED["w"].T[..., None], "b": FOLDED["b"], "axes": ints(2)},
    ),
    "split": (
        "p, q, r, s = Split<axis=1, num_outputs=4>(x) u = MatMul(p, v) t = MatMul(s, w) "
        "y = Add(u, t)",
        {"v": W[:1] / SPREADS[0], "w": W[3:] / SPREADS[3]},
    ),
    "sliced": (
        "s = Slice(x, start, end, axes) y = MatMul(s, w)",
        {"start": ints(3), "end": ints(4), "axes": ints(1), "w": W[3:]},
    ),
}


@pytest.mark.parametrize("kind", SENSORS)
def test_features_of_unlike_sizes_all_count(tmp_path, kind):
    body, weights = SENSORS[kind]
    result, outputs = quantized(tmp_path, body, MEANS + SPREADS * normal(200, 4), weights)
    fresh = MEANS + SPREADS * normal(200, 4, seed=1)
    assert relative_errors(*outputs(fresh)).max() < 0.06
    assert {layer.operator for layer in result.widened} <= {"Add"}


@pytest.mark.parametrize(
    "body",
    [
        "y = Gemm(x, scaled, means)",
        "m = MatMul(x, w) s = Mul(m, spreads) y = Add(s, means)",
        "a = MatMul(x, big) b = MatMul(x, small) y = Concat<axis=1>(a, b)",
        "a = MatMul(x, big) b = MatMul(x, small) c = Concat<axis=1>(a, b) y = MatMul(c, back)",
    ],
)
def test_results_of_unlike_sizes_are_kept_apart(tmp_path, body):
    w = normal(6, 4)
    weights = {"w": w, "scaled": w * SPREADS, "means": MEANS, "spreads": SPREADS}
    weights |= {
        "big": w[:, :2] * 1000,
        "small": w[:, 2:],
        "back": W / np.float32([[1e3]] * 2 + [[1]] * 2),
    }
    result, outputs = quantized(tmp_path, body, normal(200, 6), weights)
    assert relative_errors(*outputs(normal(200, 6, seed=1))).max() < 0.06
    assert result.widened == ()


def test_what_a_selection_reads_is_judged_in_place_of_its_order(tmp_path):
    body = "m = MatMul(x, w) y, y_places = TopK(m, k)"
    result, _ = quantized(tmp_path, body, normal(100, 6), {"w": normal(6, 50), "k": ints(20)})
    assert (list(result.snr_db), result.widened) == (["m"], ())


def digits(tmp_path, images):
    dataset = {"image": images, "labels": LABELS}
    return deploykit.quantize(DIGITS, dataset=dataset, labels="labels", output=tmp_path / "q.onnx")


@pytest.mark.parametrize(
    ("samples", "value", "are_stray"),
    [([0], -9999, True), ([1], 1e30, True), ([0, 1, 2, 3], 65535, True), ([0, 1, 2, 3], 60, False)],
)
def test_a_stray_value_does_not_cost_the_other_samples(tmp_path, samples, value, are_stray):
    images = IMAGES.copy()
    images[samples, 0, 3, 3] = value
    result = digits(tmp_path, images)
    assert result.stray_samples == (tuple(f"sample {n}" for n in samples) if are_stray else ())
    assert not (are_stray and result.widened)
    scores = Reference(result.output, ["probabilities"]).run({"image": IMAGES})["probabilities"]
    assert (scores.argmax(1) == LABELS).mean() >= 0.97


@pytest.mark.parametrize(("number", "feature"), [(0, 0), (1, 0), (0, 3), (1, 3)])
def test_a_stray_reading_does_no_harm_beside_larger_features(tmp_path, number, feature):
    x = MEANS + SPREADS * normal(200, 4)
    x[number, feature] = -9999
    _, outputs = quantized(tmp_path, SENSORS["in the weights"][0], x, FOLDED)
    assert relative_errors(*outputs(x[2:])).max() < 0.06


@pytest.mark.parametrize("rare", [[0], [1], [0, 1, 2, 3, 4]])
def test_rare_large_values_are_kept_and_so_are_the_others(tmp_path, rare):
    x = normal(200, 6)
    x[rare] *= 40
    weights = {"v": normal(6, 16), "w": normal(16, 3)}
    result, outputs = quantized(
        tmp_path, "a = MatMul(x, v) r = Relu(a) y = MatMul(r, w)", x, weights
    )
    assert result.stray_samples == ()
    assert relative_errors(*outputs(x[5:])).max() < 0.12
    ours, theirs = outputs(x[rare])
    assert np.abs(ours - theirs).max() < 0.05 * np.abs(theirs).max()


def with_pixel(sample, value):
    images = IMAGES.copy()
    images[sample, 0, 0, 0] = value
    return images


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (IMAGES * 0, "are all zero"),
        (IMAGES * 0 + 0.5, "are all the same"),
        (IMAGES[[7] * 300], "are all the same"),
        (IMAGES * 1e-20, "the same values for every sample"),
        *((with_pixel(n, np.nan), f"sample {n}: 'image' has a NaN") for n in range(2)),
        *((with_pixel(n, -np.inf), f"sample {n}: 'image' has an infinity") for n in range(2)),
    ],
)
def test_data_that_says_nothing_is_refused(tmp_path, images, message):
    with pytest.raises(InputError, match=message):
        digits(tmp_path, images)
    assert not (tmp_path / "q.onnx").exists()


def test_the_cheaper_of_two_equally_noisy_layers_is_widened(tmp_path):
    """Each branch reads its own input, of which one has 64 times the features."""
    x = np.random.default_rng(0).uniform(-1, 1, (200, 520)).astype(np.float32)
    body = """
        few, many = Split<axis=1>(x, parts)
        [cheap] a = MatMul(few, v) [dear] b = MatMul(many, w) [sum] y = Sub(a, b)
    """
    weights = {
        "parts": ints(8, 512),
        "v": np.sign(normal(8, 64)) * 8,
        "w": np.sign(normal(512, 64)),
    }
    result, _ = quantized(tmp_path, body, x, weights)
    for widened in ({"sum"}, {"sum", "cheap"}):
        goal = result.snr_db["y"] + 1
        result, _ = quantized(tmp_path, body, x, weights, min_snr=goal, profile="mips")
        assert {layer.name for layer in result.widened} == widened


def test_costs_are_shown_without_a_profile(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(quantizing, "costs_of", costs_of)
    model = model_of("a = MatMul(x, v) y = MatMul(a, w)", {"x": normal(1, 6)}, v=normal(6, 4), w=W)
    saved(model, tmp_path / "m.onnx")
    np.save("d.npy", normal(100, 6))
    text = cli("quantize", "m.onnx", "--dataset", "d.npy", "-o", "q.onnx", "--min-snr", "38").out
    rows = {line.split("  ")[1]: line for line in text.splitlines() if line.startswith("  ")}
    assert "before" in text and "all int8" in text
    assert rows["time on this machine"].count(" ms") == rows["RAM for activations"].count("KB") == 3
