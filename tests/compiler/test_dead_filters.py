"""Filters that are all zero take no work, and the results stay the same for any weights."""

import numpy as np
import pytest
from aot import outputs_ahead_of_time
from helpers import model_of, saved
from integer_layers import Layers

import deploykit
from deploykit.profile.lookup import load_profile


def keep_filters(layers, live):
    """Of the last layer, all but so many become their zero point."""
    n = len(layers.inputs) - 1
    weights = layers.stored[f"w{n}"]
    filters = weights if weights.ndim > 2 else weights.T
    filters[layers.random.permutation(len(filters))[live:]] = layers.stored[f"wz{n}"]


def pointwise(live):
    layers = Layers(0)
    layers.add_tflite("Conv", [(1, 128, 6, 6), (128, 128, 1, 1)])
    keep_filters(layers, live)
    return layers


@pytest.mark.parametrize("name", ["armeb", "host"])
def test_sparse_layers_are_exact(name):
    layers = Layers(5)
    # As many as may be skipped, with rows and columns that fill no whole tiles.
    layers.add_tflite("Conv", [(3, 9, 5, 3), (131, 9, 3, 3)], "<pads=[1, 1, 1, 1]>")
    keep_filters(layers, 65)
    # Few rows, whose columns several threads would share.
    shapes = [(1, 70, 3, 1), (400, 70, 1, 1)]
    layers.add_onnx("Conv", shapes, ("uint8", "uint8"), weight_zero=131, has_ties=True)
    keep_filters(layers, 13)
    layers.add_tflite("MatMul", [(2, 64), (64, 128)], rounding="away")
    keep_filters(layers, 0)
    actual = outputs_ahead_of_time(load_profile(name), layers.model, layers.inputs, name != "host")
    for output, expected in layers.expected().items():
        assert len(np.unique(expected)) > 8
        np.testing.assert_array_equal(actual[output], expected, output, strict=True)


def test_the_same_code_takes_dense_weights_and_skips_sparse_ones(tmp_path):
    dense, sparse = pointwise(65), pointwise(16)
    bundles = [tmp_path / "dense", tmp_path / "sparse"]
    deploykit.build(saved(dense.model, tmp_path / "a.onnx"), profile="armeb", output=bundles[0])
    deploykit.build(bundles[0], params=saved(sparse.model, tmp_path / "b.onnx"), output=bundles[1])
    counts = []
    for bundle, layers in zip(bundles, (dense, sparse), strict=True):
        actual = deploykit.run(bundle, inputs=layers.inputs).outputs["y0"]
        np.testing.assert_array_equal(actual, layers.expected()["y0"])
        counts.append(deploykit.bench(bundle, inputs=layers.inputs, threads=1).instructions)
    assert counts[1] < 0.4 * counts[0]


def test_tables_adds_and_real_biases_follow_a_sparse_layer():
    """Dead filters have tiny scales, at which a bias outgrows its 32 bits."""
    random, is_live = np.random.default_rng(0), np.arange(130) % 7 == 0
    x = random.integers(0, 256, (1, 130, 3, 7), np.uint8)
    stored = {
        "f": (random.integers(-127, 128, (130, 130)) * is_live[:, None]).astype(np.int8),
        "fs": np.where(is_live, 3e-4, 1e-12).astype(np.float32),
        "bias": random.normal(size=130).astype(np.float32),
        "s": np.float32(0.031),
        "z": np.uint8(120),
    }
    stored["f"] = stored["f"][..., None, None]
    body = """
        a = DequantizeLinear(x, s, z)  w = DequantizeLinear<axis=0>(f, fs)
        c = Conv(a, w, bias)  cq = QuantizeLinear(c, s, z)  cd = DequantizeLinear(cq, s, z)
        t = Tanh(cd)  tq = QuantizeLinear(t, s, z)  td = DequantizeLinear(tq, s, z)
        e = Add(td, a)  y = QuantizeLinear(e, s, z)
    """
    model, host = model_of(body, {"x": x}, 21, **stored), load_profile("host")
    skipping, plain = (
        outputs_ahead_of_time(host, model, {"x": x}, False, disabled_passes=passes)["y"]
        for passes in ([], ["PackIntegers"])
    )
    np.testing.assert_array_equal(skipping, plain)
    assert len(np.unique(plain)) > 100
