"""Products whose sums stay int32, or whose right side is an activation, on each kind of tile."""

import numpy as np
import pytest
from aot import outputs_ahead_of_time
from helpers import model_of, run_model

from deploykit.profile.lookup import load_profile
from deploykit.reference.onnx_runtimes import Reference

# Zero points named z are inputs, as after DynamicQuantizeLinear. Those named c are stored.
BODY = """
    sums = MatMulInteger(rows, w, z, c_columns)  real = Cast<to = 1>(sums)
    scaled = Mul(real, powers)  y_dynamic = Add(scaled, by_sample)
    y_heads = MatMulInteger(queries, keys, z, z_signed)
    y_bytes = QLinearMatMul(queries, s, c, fixed_keys, s, c, t, c)
    y_conv = ConvInteger<pads = [1, 1, 1, 1]>(image, filters, z)
    y_depthwise = ConvInteger<pads = [1, 0, 1, 0], group = 17>(image, taps, c, c_signed)
"""
FREE = [("rows", 0, "batch"), ("rows", 1, "length"), ("by_sample", 0, "batch"), ("keys", 3, "n")]


def extreme(random, dtype, *shape):
    limits = np.iinfo(dtype)
    values = random.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    ends = random.choice([limits.min, limits.max], shape)
    return np.where(random.random(shape) < 0.3, ends, values).astype(dtype)


def inputs_of(random, batch, length, keys):
    return {
        "rows": extreme(random, "uint8", batch, length, 45),
        "by_sample": np.float32(random.integers(0, 99, (batch, 1, 37))),
        "queries": extreme(random, "uint8", 2, 3, 9, 30),
        "keys": extreme(random, "int8", 1, 3, 30, keys),
        "fixed_keys": extreme(random, "uint8", 3, 30, 21),
        "image": extreme(random, "uint8", 2, 17, 5, 6),
        "z": np.array(random.integers(0, 256), "uint8"),
        "z_signed": np.array(random.integers(-128, 128), "int8"),
    }


def model_for(random, inputs):
    stored = {
        "w": extreme(random, "int8", 45, 37),
        "c_columns": extreme(random, "int8", 37),
        "powers": np.float32(2.0 ** random.integers(-3, 3, 37)),
        "filters": extreme(random, "int8", 10, 17, 3, 3),
        "taps": extreme(random, "int8", 17, 1, 3, 3),
    }
    stored |= {"c": np.uint8(121), "c_signed": np.int8(-7)}
    stored |= {"s": np.float32(1), "t": np.float32(2048)}
    return model_of(BODY, inputs, 21, FREE, **stored)


def assert_equal(actual, expected):
    for name, wanted in expected.items():
        np.testing.assert_array_equal(actual[name], wanted, name, strict=True)


@pytest.mark.parametrize("name", ["armeb", "mips"])
def test_they_are_exact_on_a_board(name):
    random = np.random.default_rng(0)
    inputs = inputs_of(random, batch=2, length=7, keys=83)
    model, shapes = model_for(random, inputs), {key: inputs[key].shape for key, *_ in FREE}
    actual = outputs_ahead_of_time(load_profile(name), model, inputs, max_shapes=shapes)
    assert_equal(actual, Reference(model, list(actual)).run(inputs))


def test_they_are_exact_at_any_size():
    random = np.random.default_rng(1)
    cases = [inputs_of(random, *sizes) for sizes in [(3, 50, 130), (1, 1, 1), (1, 5, 64)]]
    for actual, expected in run_model("host", model_for(random, cases[0]), *cases, threads=2):
        assert_equal(actual, expected)


def test_floats_are_quantized_to_even_and_saturate(profile):
    ties = np.arange(-300, 300) + 0.5
    x = np.float32([*ties, np.nan, np.inf, -np.inf, 1e30, -1e30, 2**22 + 1, 40000.5, -40001.5])
    zero_points = {"y_byte": np.uint8(121), "y_signed": np.int8(-7), "y_wide": np.uint16(40001)}
    body = " ".join(f"{name} = QuantizeLinear(x, one, of_{name})" for name in zero_points)
    stored = {f"of_{name}": zero for name, zero in zero_points.items()}
    model = model_of(body, {"x": x}, 21, one=np.float32(1), **stored)
    ((actual, _),) = run_model(profile, model, {"x": x})
    for name, zero in zero_points.items():
        limits = np.iinfo(zero.dtype)
        codes = np.rint(np.nan_to_num(x, nan=-1e30)) + int(zero)
        np.testing.assert_array_equal(actual[name], codes.clip(limits.min, limits.max), name)
