"""Arithmetic in every dtype on the device. NumPy is the judge, so no reference is trusted."""

import os

import ml_dtypes
import numpy as np
import pytest
from helpers import model_of, normal, open_session, saved

import deploykit
from deploykit.frontend.graphs import element_type

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "float32", "float64"]


@pytest.fixture(params=os.environ.get("DEPLOYKIT_TEST_PROFILES", "host armeb s390x").split())
def profile(request):
    return request.param


def run(profile, folder, body, inputs, threads=None, **initializers):
    path = saved(model_of(body, inputs, **initializers), folder / "model.onnx")
    bundle = deploykit.build(path, profile=profile, output=folder / "bundle", inputs=inputs).bundle
    return deploykit.run(bundle, inputs, threads=threads).outputs


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_use_every_byte(profile, tmp_path, dtype):
    limits, random = np.iinfo(dtype), np.random.default_rng(0)
    x, weight = random.integers(limits.min // 8, limits.max // 8, (2, 101), dtype=dtype)
    two, three = np.array([2, 3], dtype)
    body = """
        six = Mul(two, three)
        scaled = Mul(x, six)
        y = Add(scaled, weight)
        y_quotient = Div(x, six)
        y_less = Less(x, weight)
    """
    outputs = run(profile, tmp_path, body, {"x": x}, weight=weight, two=two, three=three)
    np.testing.assert_array_equal(outputs["y"], x * 6 + weight, strict=True)
    np.testing.assert_array_equal(outputs["y_quotient"], np.sign(x) * (abs(x) // 6), strict=True)
    np.testing.assert_array_equal(outputs["y_less"], x < weight, strict=True)


def test_bool(profile, tmp_path):
    x, weight = np.random.default_rng(0).random((2, 101)) < 0.5
    body = "flipped = Not(weight) y = Xor(x, flipped) y_and = And(x, few) y_int = Cast<to=6>(y)"
    outputs = run(profile, tmp_path, body, {"x": x}, weight=weight, few=np.array([True]))
    np.testing.assert_array_equal(outputs["y"], x == weight, strict=True)
    np.testing.assert_array_equal(outputs["y_and"], x, strict=True)
    np.testing.assert_array_equal(outputs["y_int"], (x == weight).astype("int32"), strict=True)


@pytest.mark.parametrize("dtype", FLOATS)
def test_floats_with_folded_constants_and_libm(profile, tmp_path, dtype):
    x, weight = normal(101, dtype=dtype), normal(101, seed=1, dtype=dtype)
    body = """
        root = Sqrt(two)
        scaled = Mul(x, root)
        y = Add(scaled, weight)
        y_sin = Sin(x)
        y_exp = Exp(x)
    """
    outputs = run(profile, tmp_path, body, {"x": x}, weight=weight, two=np.array(2, dtype))
    exact, ulp = x.astype(np.float64), np.finfo(dtype).eps
    expected = {"y": exact * 2**0.5 + weight, "y_sin": np.sin(exact), "y_exp": np.exp(exact)}
    for name, wanted in expected.items():
        assert outputs[name].dtype == dtype
        np.testing.assert_allclose(outputs[name], wanted, rtol=2 * ulp, atol=2 * ulp)


def test_every_float16_survives_widening_and_narrowing(profile, tmp_path):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    singles = normal(4096) * np.exp(normal(4096, seed=1) * 6)
    inputs = {"half": halves, "single": singles, "double": singles.astype(np.float64) * 1.0000001}
    body = "y_wide = Cast<to=1>(half) y_narrow = Cast<to=10>(single) y_far = Cast<to=10>(double)"
    outputs = run(profile, tmp_path, body, inputs)
    np.testing.assert_array_equal(outputs["y_wide"], halves.astype(np.float32), strict=True)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(outputs["y_narrow"], singles.astype("float16"), strict=True)
        np.testing.assert_array_equal(outputs["y_far"], inputs["double"].astype("float16"))


def test_casts_between_all_types(profile, tmp_path):
    types, values = [*INTEGERS, *FLOATS, "bool"], np.array([0, 1, 2, 77, 127])
    inputs = {f"x_{name}": values.astype(name) for name in types}
    # One output for each target type, since every output costs a kernel.
    casts = [f"{s}_{t} = Cast<to={element_type(t)}>(x_{s})" for s in types for t in types]
    joins = [f"y_{t} = Concat<axis=0>({', '.join(f'{s}_{t}' for s in types)})" for t in types]
    outputs = run(profile, tmp_path, " ".join(casts + joins), inputs)
    for target in types:
        wanted = np.concatenate([array.astype(target) for array in inputs.values()])
        np.testing.assert_array_equal(outputs[f"y_{target}"], wanted, strict=True)


def test_a_float_narrowed_in_two_steps(profile, tmp_path):
    x = normal(9) * 1000
    outputs = run(profile, tmp_path, "wide = Cast<to=7>(x) y = Cast<to=6>(wide)", {"x": x})
    np.testing.assert_array_equal(outputs["y"], x.astype(np.int32), strict=True)


def test_bfloat16(profile, tmp_path):
    x, weight = (normal(101, seed=seed, dtype=ml_dtypes.bfloat16) for seed in (0, 1))
    outputs = run(profile, tmp_path, "y = Mul(x, weight)", {"x": x}, weight=weight)
    np.testing.assert_array_equal(outputs["y"].view(np.uint16), (x * weight).view(np.uint16))


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_threads_share_a_kernel(profile, tmp_path, threads):
    x, weight = normal(97, 64), normal(64, 100)
    outputs = run(profile, tmp_path, "y = MatMul(x, weight)", {"x": x}, threads, weight=weight)
    np.testing.assert_allclose(outputs["y"], x @ weight, atol=2e-5)
    assert b"TVMBackendParallelLaunch" in (tmp_path / "bundle/model.so").read_bytes()
    with open_session(profile) as session:
        assert session.use_threads(threads) == threads
