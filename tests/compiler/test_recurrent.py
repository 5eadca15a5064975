"""The tiles of recurrent layers. `test_operators.py` has their lengths and their options."""

import numpy as np
from helpers import assert_matches, model_of, normal, saved

import deploykit

# No tile fits the batch or the gates. The GRU's weights are an input, and are packed on the device.
BODY = """
    y_bytes, y_hidden = vendor.DynamicQuantizeLSTM<hidden_size=11>(
        x, wq, rq, "", "", "", "", "", scales, zeros, scales, zeros
    )
    y, y_h, y_c = LSTM<hidden_size=19, direction="bidirectional">(x, w, r, b, "", h)
    y_gru, y_last = GRU<hidden_size=11>(x, v, q, c)
"""
INPUTS = {"x": normal(2, 7, 5), "h": normal(2, 7, 19), "q": normal(1, 33, 11) / 3}


def three_layers():
    random = np.random.default_rng(0)
    weights = {"w": normal(2, 76, 5), "r": normal(2, 76, 19) / 4, "b": normal(2, 152)}
    weights |= {"v": normal(1, 33, 5), "c": normal(1, 66)}
    weights["wq"], weights["rq"] = (random.integers(0, 256, (1, n, 44), np.uint8) for n in (5, 11))
    weights["rq"][0, :, :2] = 0, 255
    weights["scales"] = random.uniform(0.002, 0.01, (1, 44)).astype(np.float32)
    weights["zeros"] = np.full((1, 44), 120, np.uint8)
    model = model_of(BODY, INPUTS, **weights)
    model.opset_import[1].domain = model.graph.node[0].domain = "com.microsoft"
    return model


def test_tiles_of_floats_and_of_bytes(profile):
    assert_matches(profile, three_layers(), INPUTS)


def test_they_compile_for_a_gpu(tmp_path):
    path = saved(three_layers(), tmp_path / "model.onnx")
    built = deploykit.build(path, profile="x86-64-cuda", output=tmp_path / "bundle")
    assert {"lstm", "gru"} <= {kernel.name for kernel in built.kernels}


def test_a_step_takes_two_kernels(tmp_path):
    """Nothing is made up for the operands that it lacks."""
    inputs = {"x": normal(1, 1, 5), "h": normal(1, 1, 8)}
    body = 'y, y_h = GRU<hidden_size=8>(x, w, r, "", "", h)'
    model = model_of(body, inputs, w=normal(1, 24, 5), r=normal(1, 24, 8))
    path = saved(model, tmp_path / "model.onnx")
    built = deploykit.build(path, profile="host", output=tmp_path / "bundle")
    assert [kernel.schedule for kernel in built.kernels] == ["tiled", "recurrent"]
