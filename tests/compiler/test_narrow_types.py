"""Integers of 2 and 4 bits and floats of 4 and 8, against ml_dtypes."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from helpers import model_of, normal, outputs_of, saved

import deploykit
from deploykit.data.tensors import NARROW_BITS
from deploykit.frontend.constants import STAY_PACKED
from deploykit.frontend.graphs import element_type
from deploykit.reference.onnx_runtimes import Reference

FLOAT8 = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]


def every_value(dtype):
    return np.arange(2 ** NARROW_BITS[dtype], dtype=np.uint8).view(dtype)


def test_every_value_of_every_type_is_unpacked(profile):
    # Rows of an odd length end in the middle of a byte.
    stored = {dtype: np.resize(every_value(dtype), (53, 5)) for dtype in NARROW_BITS}
    weights = {f"w_{dtype}": array for dtype, array in stored.items()}
    body = " ".join(f"y_{dtype} = Cast<to=1>(w_{dtype})" for dtype in stored)
    outputs = outputs_of(profile, body, {}, 25, **weights)
    for dtype, array in stored.items():
        np.testing.assert_array_equal(outputs[f"y_{dtype}"], array.astype(np.float32), strict=True)


def test_rounding_to_each_float_at_every_tie():
    floats = [*FLOAT8, "float4_e2m1fn"]
    exact = np.concatenate([every_value(dtype).astype(np.float32) for dtype in floats])
    ordered = [np.unique(every_value(dtype).astype(np.float32)) for dtype in floats]
    with np.errstate(invalid="ignore"):
        ties = np.concatenate([(values[:-1] + values[1:]) / 2 for values in ordered])
    near = [np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf)]
    x = np.concatenate([exact, ties, *near, np.float32([464, 465, 248, 61440, 1e30, -1e-30])])
    body = " ".join(
        f"n{number}_{saturates} = Cast<to={element_type(dtype)}, saturate={saturates}>(x) "
        f"y{number}_{saturates} = Cast<to=1>(n{number}_{saturates})"
        for number, dtype in enumerate(floats)
        for saturates in (0, 1)
    )
    outputs = outputs_of("host", body, {"x": x}, 25)
    for number, dtype in enumerate(floats):
        largest = float(ml_dtypes.finfo(dtype).max)
        # This type has no NaN, and ONNX does not say what that becomes.
        defined = ~np.isnan(x) if dtype == "float4_e2m1fn" else slice(None)
        for saturates, given in enumerate([x, x.clip(-largest, largest)]):
            with np.errstate(all="ignore"):
                expected = given.astype(dtype).astype(np.float32)
            np.testing.assert_array_equal(
                outputs[f"y{number}_{saturates}"][defined], expected[defined]
            )


@pytest.mark.parametrize("reader", ["MatMul", "Gemm"])
def test_four_bit_weights_stay_packed(reader, tmp_path):
    codes = np.random.default_rng(0).integers(-8, 8, (256, 96)).astype("int4")
    body = f"w = DequantizeLinear<axis=0, block_size=32>(q, s) y = {reader}(x, w)"
    path = saved(
        model_of(body, {"x": normal(3, 256)}, 21, q=codes, s=normal(8, 96)), tmp_path / "m.onnx"
    )
    built = deploykit.build(path, profile="armeb", output=tmp_path / "b")
    assert (built.bundle / "model.params").stat().st_size < 0.75 * codes.size
    assert deploykit.verify(path, profile="armeb").passed


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("y = Cast<to=17>(x)", "output 'y' has the unsupported type float8_e4m3fn"),
        ("y = Transpose(q)", "output 'y' has the unsupported type int4"),
        ("a = Add(q, q) y = Cast<to=1>(a)", "cannot take int4"),
        ("a = Cast<to=22>(x) y = Cast<to=1>(a)", "converting to int4 is not supported"),
    ],
)
def test_a_narrow_value_is_never_silently_a_wide_one(body, cause):
    with pytest.raises(deploykit.InputError, match=cause):
        outputs_of("host", body, {"x": normal(2)}, 25, q=np.ones((2, 2), "int4"))


def test_gguf_blocks_are_unpacked_on_a_big_endian_device(tmp_path):
    sizes = dict(zip(STAY_PACKED, (18, 20, 22, 24, 34, 18, 17), strict=True))
    random, body, weights = np.random.default_rng(0), "", {}
    for number, (name, size) in enumerate(sizes.items()):
        blocks = random.integers(0, 256, (60, size), np.uint8)
        # These bytes hold the exponents of the scales, which must not make NaN or infinity.
        blocks[:, [1, 3]] &= 0xBF
        blocks[:, 0] = blocks[:, 0].clip(100, 150)
        weights[f"w{number}"] = blocks.ravel()
        body += f' y{number} = DequantizePacked<format="{name}", shape=[30, 64]>(w{number})'
    opset = onnx.defs.get_schema("DequantizePacked").since_version
    outputs = outputs_of("armeb", body, {}, opset, **weights)
    model = model_of(body, {}, opset, **weights)
    for name, expected in Reference(model, list(outputs)).run({}).items():
        np.testing.assert_allclose(outputs[name], expected, 1e-6, err_msg=name, strict=True)
    built = deploykit.build(
        saved(model, tmp_path / "m.onnx"), profile="host", output=tmp_path / "b"
    )
    assert (built.bundle / "model.params").stat().st_size < 1.2 * 60 * sum(sizes.values())
