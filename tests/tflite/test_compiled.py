"""TFLite models on the device, against LiteRT's reference kernels."""

import math
import os
from fractions import Fraction

import numpy as np
import onnx
import pytest
from helpers import model_of, run_model
from tflite_files import assert_on_device
from tflite_recipes import RECIPES, built

# With a profile in this variable, every recipe is compiled for it, which takes minutes.
PROFILE = os.environ.get("DEPLOYKIT_TEST_TFLITE_PROFILE")
USUAL = ["ties", "fully_connected-int16", "integer_svdf", "detections-uint8", "loops"]


@pytest.mark.parametrize("name", RECIPES if PROFILE else USUAL)
def test_the_device_computes_what_litert_does(name, tmp_path):
    assert_on_device(built(name), PROFILE or "armeb", tmp_path)


def ties_up(number):
    return math.floor(number + Fraction(1, 2))


def ties_away(number):
    return ties_up(number) if number >= 0 else -ties_up(-number)


ROUNDINGS = {
    "up": lambda product, shift: ties_up(Fraction(product, 2**shift)),
    "away": lambda product, shift: ties_away(Fraction(product, 2**shift)),
    "twice": lambda p, shift: ties_away(Fraction(ties_up(Fraction(p, 2**31)), 2 ** (shift - 31))),
}


def test_requantize_is_exact_at_the_limits_of_its_operands(profile):
    extremes = [-(2**31), -(2**31) + 1, -(2**30), -3, -1, 0, 1, 2, 3, 2**30, 2**31 - 1]
    x, m, s = (
        a.ravel().astype(np.int32) for a in np.meshgrid(extremes, extremes, [31, 32, 33, 61, 62])
    )
    low, high = -(2**31), 2**31 - 2
    settings = f"zero_point = 5, low = {low}, high = {high}, to = {onnx.TensorProto.INT32}"
    body = f"""
        y_up = deploykit.Requantize<rounding = "up", {settings}>(x, m, t)
        y_away = deploykit.Requantize<rounding = "away", {settings}>(x, m, t)
        y_twice = deploykit.Requantize<rounding = "twice", {settings}>(x, m, s)
    """
    model = model_of(body, {"x": x}, m=m, s=s, t=s - 31)
    model.opset_import[1].domain = "deploykit"
    ((on_device, by_definition),) = run_model(profile, model, {"x": x})
    for name, rounded in ROUNDINGS.items():
        shifts = s if name == "twice" else s - 31
        exact = [rounded(int(a) * int(b), int(n)) + 5 for a, b, n in zip(x, m, shifts, strict=True)]
        expected = [min(max(number, low), high) for number in exact]
        assert on_device[f"y_{name}"].tolist() == by_definition[f"y_{name}"].tolist() == expected
