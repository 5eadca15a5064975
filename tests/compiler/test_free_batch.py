"""Quantized layers give each sample of a free batch what a fixed batch gives it."""

import numpy as np
import pytest
from aot import outputs_ahead_of_time
from helpers import model_of, normal

from deploykit.profile.lookup import load_profile

# The convolution's rows fill no whole number of tiles. The products' are left over, one by one.
BODY = """
    y_conv = QLinearConv<pads = [1, 1, 1, 1]>(x, s, z, filters, ws, zero, t, z)
    y_short = QLinearMatMul(short, s, z, few, ws, zero, t, z)
    y_long = QLinearMatMul(long, s, z, many, ws, zero, t, z)
"""


def signed_bytes(*shape):
    return (normal(*shape) * 40).clip(-127, 127).astype(np.int8)


@pytest.mark.parametrize("name", ["aarch64-dotprod", "mips"])
def test_a_free_batch_changes_no_bit(name):
    shapes = {"x": (11, 3, 13, 11), "short": (11, 150), "long": (11, 710)}
    inputs = {key: signed_bytes(*shape) for key, shape in shapes.items()}
    weights = {"filters": (9, 3, 3, 3), "few": (150, 21), "many": (710, 21)}
    stored = {key: signed_bytes(*shape) for key, shape in weights.items()}
    stored |= {"s": np.float32(0.02), "ws": np.float32(0.001), "t": np.float32(0.02)}
    stored |= {"z": np.int8(-9), "zero": np.int8(0)}
    free = model_of(BODY, inputs, 21, [(key, 0, "n") for key in inputs], **stored)
    profile = load_profile(name)
    actual = outputs_ahead_of_time(profile, free, inputs, max_shapes=shapes)
    expected = outputs_ahead_of_time(profile, model_of(BODY, inputs, 21, **stored), inputs)
    for key, wanted in expected.items():
        assert len(np.unique(wanted)) > 20
        np.testing.assert_array_equal(actual[key], wanted, key, strict=True)
