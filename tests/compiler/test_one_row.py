"""A product whose number of rows is free has loops of its own for one row."""

import numpy as np
import pytest
from helpers import model_of, normal, run_model

# The columns fill no whole number of joined panels, and the long sum is cut into slices.
BODY = """
    product = MatMul(x, w)  y_float = Add(product, bias)
    codes, scale, zero = DynamicQuantizeLinear(x)  y_sums = MatMulInteger(codes, bytes, zero)
    y_bytes = QLinearMatMul(codes, s, c, bytes, s, signed_zero, t, c)
"""


@pytest.mark.parametrize("profile", ["host", "pi-3"])
def test_a_row_alone_gives_the_bits_that_it_gives_among_others(profile):
    # Every row has the same range, and so the same dynamic scale.
    x = normal(1, 9, 410).clip(-2, 2)
    stored = {"w": normal(410, 75), "bias": normal(75)}
    stored |= {"bytes": (normal(410, 75) * 40).clip(-128, 127).astype(np.int8)}
    # Filters of zeros, which the layer from bytes to bytes skips.
    stored["bytes"][:, 1::2] = 0
    stored |= {"s": np.float32(1), "t": np.float32(2048)}
    stored |= {"c": np.uint8(121), "signed_zero": np.int8(0)}
    model = model_of(BODY, {"x": x}, 21, [("x", 0, "batch"), ("x", 1, "length")], **stored)
    (many, expected), (one, _) = run_model(profile, model, {"x": x}, {"x": x[:, 4:5]}, threads=2)
    for name, wanted in expected.items():
        np.testing.assert_allclose(many[name], wanted, 0, 1e-4, err_msg=name)
        np.testing.assert_array_equal(one[name], many[name][:, 4:5], name, strict=True)
