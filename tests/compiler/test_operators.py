"""Operators against ONNX Runtime, in the forms that ONNX's own cases leave out."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from helpers import DIGITS, ROOT, assert_computes, assert_matches, model_of, normal, run_model

import deploykit

X = {"x": normal(2, 3, 5, 6)}


@pytest.mark.parametrize(
    "options",
    [
        'mode="linear"',
        'mode="linear", antialias=1',
        'mode="cubic", exclude_outside=1',
        'mode="linear", coordinate_transformation_mode="asymmetric"',
        'mode="nearest", nearest_mode="ceil"',
    ],
)
def test_resize_by_fractions(options):
    assert_computes("host", f'y = Resize<{options}>(x, "", s)', X, s=np.float32([1, 1, 1.7, 0.6]))


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pad(mode):
    pads = [0, 0, 2, 1, 0, 0, 3, 0]
    assert_computes("host", f'y = Pad<mode="{mode}">(x, p)', X, 19, [("x", 2, "n")], p=pads)


def test_center_crop_pad_by_odd_amounts_of_any_size():
    body = "y = CenterCropPad<axes=[-1, 2]>(x, s)"
    model = model_of(body, X, 18, [("x", 2, "n")], s=[3, 4])
    assert_matches("host", model, *({"x": normal(2, 3, rows, 6)} for rows in (1, 2, 4, 7)))


@pytest.mark.parametrize(
    ("operator", "gates"),
    [("RNN<", 1), ("GRU<", 3), ("GRU<linear_before_reset=1, ", 3), ("LSTM<", 4)],
)
def test_recurrent_layers_both_ways_with_short_sequences(profile, operator, gates):
    inputs = {"x": normal(4, 3, 5), "n": np.int32([4, 2, 1]), "h": normal(2, 3, 6)}
    weights = {
        "w": normal(2, gates * 6, 5),
        "r": normal(2, gates * 6, 6) / 3,
        "b": normal(2, gates * 12),
    }
    body = f'y, y_last = {operator}hidden_size=6, direction="bidirectional">(x, w, r, b, n, h)'
    assert_computes(
        profile, body, inputs, symbolic=[("x", 1, "b"), ("n", 0, "b"), ("h", 1, "b")], **weights
    )


def test_an_operator_that_onnx_defines_by_others(profile):
    inputs = {name: normal(2, 3, 5, 8, seed=i) for i, name in enumerate("qkv")}
    assert_computes(profile, "y = Attention<is_causal=1>(q, k, v)", inputs, opset=23)


def test_the_largest_of_minus_infinities():
    inputs = {"x": np.full((2, 20), -np.inf, np.float32)}
    ((outputs, _),) = run_model(
        "host", model_of("y = ReduceMax(x) y2 = ReduceLogSumExp(x)", inputs), inputs
    )
    assert outputs["y"] == outputs["y2"] == -np.inf


@pytest.mark.parametrize("operator", ["Gather", "GatherElements", "GatherND"])
def test_an_index_out_of_range_is_an_error_and_a_negative_one_is_not(profile, operator):
    good = {"x": normal(4, 2), "i": np.array([[-1, 0]])}
    model = model_of(f"j = Add(i, i) y = {operator}(x, j)", good)
    ((outputs, expected),) = run_model(profile, model, good)
    np.testing.assert_array_equal(outputs["y"], expected["y"])
    with pytest.raises(deploykit.DeviceError, match=f"an index of {operator} is out of range"):
        run_model(profile, model, good, good | {"i": np.array([[2, 0]])})


def test_an_operator_with_no_converter_is_refused():
    with pytest.raises(deploykit.InputError, match="unsupported operators:\n  vendor\\.Magic"):
        run_model("host", model_of("y = vendor.Magic(x)", X), X)


@pytest.mark.parametrize("least", [0.3, 99])
def test_detection_post_processing(profile, least):
    body = """
        found = NonMaxSuppression(boxes, scores, most, overlap, least)
        which = Gather<axis=1>(found, two) y_boxes = Gather<axis=1>(boxes, which)
        best = Gather<axis=2>(scores, which) count = Shape(which) k = Min(count, five)
        y_scores, y_order = TopK(best, k) y_ones = ConstantOfShape(count)
    """
    limits = {"most": [2**62], "overlap": np.float32([0.3]), "least": np.float32([least])}
    sets = [{"boxes": normal(1, n, 4), "scores": normal(1, 3, n)} for n in (200, 7)]
    symbolic = [("boxes", 1, "n"), ("scores", 2, "n")]
    assert_matches(profile, model_of(body, sets[0], 18, symbolic, two=2, five=[5], **limits), *sets)


@pytest.mark.parametrize(("largest", "k"), [(1, 1), (0, 9), (1, 50)])
def test_top_k_keeps_ties_in_order(largest, k):
    inputs = {"x": normal(3, 50, 2).round(), "k": np.array([k])}
    assert_computes("host", f"y, y_at = TopK<axis=1, largest={largest}>(x, k)", inputs)


def test_an_lstm_of_any_length_with_peepholes(profile):
    weights = {"w": normal(1, 148, 5), "r": normal(1, 148, 37) / 6, "p": normal(1, 111)}
    body = 'y, y_h, y_c = LSTM<hidden_size=37, clip=2.0>(x, w, r, "", "", "", "", p)'
    sets = [{"x": normal(steps, 2, 5)} for steps in (1, 1500)]
    assert_matches(profile, model_of(body, sets[0], 18, [("x", 0, "t")], **weights), *sets)


def test_a_seeded_sample_of_onnx_s_own_cases():
    script = [sys.executable, ROOT / "scripts/conformance.py", "--sample", "30"]
    counts = json.loads(subprocess.run(script, check=True, stdout=subprocess.PIPE).stdout)
    assert counts["passed"] >= 24
    assert counts["refused_by_aot"] <= 2


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_a_statically_quantized_model_is_within_one_step(profile, tmp_path, form):
    from onnxruntime import quantization

    class Calibration(quantization.CalibrationDataReader):
        sets = iter([{"image": normal(8, 1, 8, 8)}])

        def get_next(self):
            return next(self.sets, None)

    options = {"quant_format": quantization.QuantFormat[form], "per_channel": True}
    options |= {"op_types_to_quantize": ["Conv", "Gemm", "Relu"]}
    options |= {"activation_type": quantization.QuantType.QUInt8}
    quantization.quantize_static(DIGITS, tmp_path / "q.onnx", Calibration(), **options)
    model = onnx.load(tmp_path / "q.onnx")
    scores = model.graph.node.pop().input[0]
    model.graph.output[0].name = scores
    ((outputs, expected),) = run_model(profile, model, {"image": normal(8, 1, 8, 8)})
    step = np.diff(np.unique(expected[scores])).min()
    np.testing.assert_allclose(outputs[scores], expected[scores], atol=1.01 * step)
    assert (outputs[scores] == expected[scores]).mean() > 0.9


def test_masks_and_rounding_inside_fused_chains(profile):
    body = """
        c = Less(x, zero) m = Cast<to=1>(c) p = Mul(m, x) e = Exp(p) r = Round(e)
        j = Concat<axis=3>(r, x) y = Tanh(j) s = Sigmoid(x) y2 = Where(c, s, e)
    """
    assert_computes(profile, body, {"x": normal(2, 3, 4, 37)}, zero=np.float32(0))


def test_dynamic_quantization_of_zeros():
    inputs = {"x": np.zeros(6, np.float32)}
    assert_computes("host", "y, y_scale, y_zero = DynamicQuantizeLinear(x)", inputs)
